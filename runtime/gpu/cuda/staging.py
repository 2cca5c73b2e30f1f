"""Brings an operand into the layout that a kernel needs: packed once if it is constant, or else copied."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opgraph.steps import Instruction
from opgraph.types import INTEGERS
from runtime.gpu.cuda.pointwise import copy, copying, pointwise
from runtime.gpu.problem.candidates import Launch
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import Margins, Order, View, allocate, inverse, is_long, repacked


def is_arranged(view: View, order: Order, align: int = 16) -> bool:
    """Whether the axes lie in `order`, the last of them adjacent and each of its runs aligned."""
    long = [axis for axis in order if is_long(view.shape[axis])]
    strides = [upper(view.strides[axis]) for axis in long]
    adjacent = view.shape[order[-1]] == 1 or view.strides[order[-1]] == 1
    return (
        adjacent
        and all(strides)
        and strides == sorted(strides, reverse=True)
        and view.alignment(order[-1]) >= align
    )


def arranged(
    view: View,
    order: Order,
    launches: list[Launch],
    margins: Margins | None = None,
    fill: int = 0,
    align: int = 16,
    dense: bool = False,
    signed: bool = False,
) -> View:
    """`view` grown by `margins`, in `order`. Adds to `launches` whatever that takes.

    Margins hold `fill`, but on the fastest axis of run-time integers, where the other operand must be zero.
    `dense` forbids gaps. `signed` turns u8 into i8, less 128.
    """
    margins = margins or ((0, 0),) * view.rank
    flip = signed and view.dtype == "u8"
    bordered = any(any(margins[axis]) for axis in order[:-1])
    if not flip and view.can_read(margins) and (not bordered or view.fill == fill):
        grown = view.grown(margins)
        if is_arranged(grown, order, align) and (not dense or grown.is_dense(order)):
            return grown
    dtype, fill = ("i8", fill - 128) if flip else (view.dtype, fill)
    if view.is_constant:

        def pack(values: np.ndarray) -> np.ndarray:
            values = (values ^ 0x80).view(np.int8) if flip else values
            return np.pad(values, margins, constant_values=fill if bordered else 0).transpose(order)

        shape = [view.shape[axis] + sum(margins[axis]) for axis in order]
        packed = repacked(view, f"{order} {margins} {fill} {dtype}", shape, pack)
        return replace(packed, dtype=dtype).permuted(inverse(order))
    filled = bordered or (any(margins[order[-1]]) and dtype not in INTEGERS)
    scratch = allocate("staged", dtype, view.shape, order, margins, fill if filled else None)
    if flip:
        problem = copying(view, scratch)
        step = replace(problem.step, formula=(Instruction("sub", ("a0", 128)),), integer=True)
        launches += pointwise(replace(problem, step=step))
    else:
        launches += copy(view, scratch)
    return scratch.grown(margins)


def zero_padded(
    view: View, order: Order, launches: list[Launch], margins: Margins, signed: bool = False
) -> View:
    """As `arranged`, dense, with zero in every margin: the operand that cancels another's loose margins."""
    if view.is_constant or not any(map(any, margins)):
        return arranged(
            view, order, launches, margins, 128 * (signed and view.dtype == "u8"), 1, True, signed
        )
    flipped = arranged(view, order, launches, signed=True) if signed and view.dtype == "u8" else view
    scratch = allocate("staged", flipped.dtype, view.shape, order, margins, 0)
    launches += copy(flipped, scratch)
    return scratch.grown(margins)
