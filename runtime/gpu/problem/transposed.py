"""Rewrites a transposed conv as ordinary convs, which write strided views of its result.

Along an axis, the outputs `first, first + stride, …` are a *phase*. They all meet the same taps, so they are
a conv of stride 1 with those taps, reversed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from opgraph.ir.windows import Slide
from opgraph.sizes import ceil_div
from opgraph.steps import Instruction, Operand, Product
from runtime.gpu.problem.candidates import Problem
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import lower, upper
from runtime.gpu.problem.views import View, channels_last, in_3d, inverse, repacked, round_up

MOST_PHASES = 16


@dataclass(frozen=True)
class _Phase:
    """Along one axis."""

    first: int
    count: int
    taps: tuple[int, ...]  # in the order of the pixels that they meet
    dilation: int
    start: int  # the first output's first pixel, which may lie before the image

    @property
    def length(self) -> int:
        """How many pixels its windows cover."""
        return self.count + (max(len(self.taps), 1) - 1) * self.dilation


def is_transposed(problem: Problem) -> bool:
    """A transposed conv of 8-bit integers with constant, signed weights."""
    head = problem.step.head
    if not isinstance(head, Product) or head.form != "conv_transpose" or any(head.w_offset):
        return False
    x, w = problem.sources
    return bool(w.is_constant and w.dtype == "i8" and x.size)


def is_one_product(problem: Problem) -> bool:
    """Whether each output meets one pixel, and each pixel makes a whole window of outputs."""
    head, (x, w) = problem.product, problem.sources
    assert head.slide
    sizes = tuple(size * step for size, step in zip(x.shape[2:], head.slide.stride, strict=True))
    is_tiled = w.shape[2:] == head.slide.stride and sizes == problem.result.shape[2:]
    is_dense = max(head.slide.dilation) == head.groups == 1 and not any(map(any, problem.pads()))
    operands = map(in_3d, problem.operands)
    return is_tiled and is_dense and all(view.is_constant or view.varies_by_row for view in operands)


def as_one_product(problem: Problem) -> tuple[Problem, Problem]:
    """A 1×1 conv with a set of filters for each tap, and its outputs as [N, D, H, W, the 3 axes of taps, K].

    Each set is padded to 16 filters. The operands that vary by filter alone are rows with all the sets.
    """
    if not is_transposed(problem) or not is_one_product(problem):
        raise Unfit("it takes a transposed conv of 8-bit integers whose window is its stride")
    x, w = problem.sources
    channels, filters = w.shape[:2]
    window, pitch, ones = (1, 1, *w.shape[2:])[-3:], round_up(filters, 16), (1,) * (x.rank - 2)
    columns = math.prod(window) * pitch

    def pack(weights: np.ndarray) -> np.ndarray:
        return np.pad(weights.reshape(channels, filters, -1).T, ((0, 0), (0, pitch - filters), (0, 0)))

    def repeated(values: np.ndarray) -> np.ndarray:
        return np.tile(np.pad(values, (0, pitch - filters)), math.prod(window))

    def by_tap(view: View) -> View:
        view = in_3d(view)
        if not view.varies_by_row and view.is_constant:
            row = repacked(view.strided([filters], view.strides[4:]), f"sets of {pitch}", [columns], repeated)
            return row.expanded(0, 7)
        across = (stride * taps for stride, taps in zip(view.strides[1:4], window, strict=True))
        split = view.strided(
            (*in_3d(x).shape[:4], *window, filters), (view.strides[0], *across, *view.strides[1:])
        )
        return replace(split, margins=view.margins and (*[(0, 0)] * 7, view.margins[4]))

    weights = repacked(w, "sets of filters", (columns, channels, *ones), pack)
    conv = _as_conv(problem, x, weights, Slide(ones, ones, ((0, 0),) * len(ones)))
    outputs = problem.reshape_outputs(by_tap)
    sums = _zero_point_sums(problem, weights)
    return replace(conv, operands=()), _with_offset_sums(outputs, sums and sums.expanded(0, 7))


def border(problem: Problem) -> tuple[tuple[int, int], ...]:
    """How far the phases' windows reach outside the image, if they meet anything but zeros there."""
    x, ends = problem.sources[0], []
    if x.dtype == "i8" and not problem.product.x_fill:
        return ((0, 0),) * (x.rank - 2)
    for phases, size in zip(_phases(problem), x.shape[2:], strict=True):
        beyond = (upper(phase.start + phase.length - size) for phase in phases)
        ends.append((max(0, *(-phase.start for phase in phases)), max(0, *beyond)))
    return tuple(ends)


def as_phases(problem: Problem, image: View) -> list[Problem]:
    """A conv for each phase. `image` is the source with its `border`."""
    axes = _phases(problem)
    if math.prod(map(len, axes)) > MOST_PHASES:
        raise Unfit(f"it has more than {MOST_PHASES} phases")
    origin = [before for before, _ in border(problem)]
    return [_phase(problem, image, origin, phases) for phases in itertools.product(*axes)]


def _phases(problem: Problem) -> list[list[_Phase]]:
    slide, axes = problem.product.slide, []
    assert slide
    for axis, (before, _) in enumerate(problem.pads()):
        stride, dilation, size = slide.stride[axis], slide.dilation[axis], problem.result.shape[2 + axis]
        if lower(size) < min(stride, upper(size)):
            raise Unfit("a phase would be empty at some sizes")
        phases = []
        for first in range(min(stride, upper(size))):
            window, place = range(problem.sources[1].shape[2 + axis]), first + before.__index__()
            taps = tuple(tap for tap in reversed(window) if (place - tap * dilation) % stride == 0)
            start = (place - taps[0] * dilation) // stride if taps else 0
            spacing = dilation // math.gcd(stride, dilation)
            phases.append(_Phase(first, ceil_div(size - first, stride), taps, spacing, start))
        axes.append(phases)
    return axes


def _phase(problem: Problem, image: View, origin: Sequence[int], phases: Sequence[_Phase]) -> Problem:
    head, w, rank = problem.product, problem.sources[1], image.rank
    assert head.slide
    stride, window = head.slide.stride, [max(len(phase.taps), 1) for phase in phases]
    channels, filters = w.shape[0] // head.groups, w.shape[1] * head.groups

    def pack(weights: np.ndarray) -> np.ndarray:
        if not all(phase.taps for phase in phases):
            return np.zeros((filters, *window, channels), weights.dtype)
        chosen = weights[np.ix_(*map(range, weights.shape[:2]), *(phase.taps for phase in phases))]
        return np.moveaxis(chosen.reshape(head.groups, channels, -1, *window), 1, -1)

    def outputs(view: View) -> View:
        shift = sum(phase.first * s for phase, s in zip(phases, view.strides[2:], strict=True))
        strides = (s * step for s, step in zip(view.strides[2:], stride, strict=True))
        part = view.strided(
            (*view.shape[:2], *(p.count for p in phases)), (*view.strides[:2], *strides), shift
        )
        return replace(part, margins=view.margins and ((0, 0), view.margins[1], *[(0, 0)] * len(phases)))

    pads = []
    for axis, phase in enumerate(phases, 2):
        start = origin[axis - 2] + phase.start
        before, after = max(-start, 0), max(start + phase.length - image.shape[axis], 0)
        if lower(length := phase.length - before - after) < 1:
            raise Unfit("a phase meets no pixel")
        image = image.sliced(axis, start + before, length)
        pads.append((before, after))
    how = f"phase {head.groups} {[phase.taps for phase in phases]}"
    weights = repacked(w, how, (filters, *window, channels), pack).permuted(inverse(channels_last(rank)))
    slide = Slide((1,) * len(phases), tuple(phase.dilation for phase in phases), tuple(pads))
    x = image.strided((image.shape[0], w.shape[0], *image.shape[2:]), image.strides)
    conv = _as_conv(problem.reshape_outputs(outputs), x, weights, slide)
    sums = _zero_point_sums(problem, weights)
    return _with_offset_sums(conv, sums and sums.expanded(1, rank - 2).broadcast(conv.result.shape))


def _as_conv(problem: Problem, x: View, weights: View, slide: Slide) -> Problem:
    centre = 128 * (x.dtype == "u8")
    head = Product("conv", slide, problem.product.groups, x_fill=centre, x_offset=centre)
    return replace(problem, step=replace(problem.step, head=head), sources=(x, weights))


def _zero_point_sums(problem: Problem, weights: View) -> View | None:
    """What x's zero point takes off each filter's sum, which kernels leave in."""
    if not (zero_point := problem.product.x_offset - 128 * (problem.sources[0].dtype == "u8")):
        return None

    def pack(values: np.ndarray) -> np.ndarray:
        return (-zero_point * values.reshape(len(values), -1).sum(1, np.int64)).astype(np.int32)

    return repacked(weights, f"sums times {zero_point}", weights.shape[:1], pack, "i32")


def _with_offset_sums(problem: Problem, offsets: View | None) -> Problem:
    """With `offsets` added to the sums, in integers, before the formula."""
    if not offsets:
        return problem
    step = problem.step
    names = {"s": "v0"} | {f"v{index}": f"v{index + 1}" for index in range(len(step.formula))}
    first = Instruction("offset_sum", (f"a{len(step.operands)}",))
    formula = (first, *(line.renamed(names) for line in step.formula))
    step = replace(step, operands=(*step.operands, Operand("")), formula=formula)
    return replace(problem, step=step, operands=(*problem.operands, offsets))
