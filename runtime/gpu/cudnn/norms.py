"""From a norm's step to cuDNN's layer norm or RMS norm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from opgraph.steps import Norm
from runtime.gpu.cuda.pointwise import copy
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.cudnn.graphs import GraphSpec, Operation, TensorSpec
from runtime.gpu.cudnn.launch import CudnnLaunch
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal
from runtime.gpu.problem.views import View, allocate, constant, row_major

DTYPES = ("f16", "bf16", "f32")


def offers(problem: Problem) -> Iterator[Offer | Refusal]:
    head, x = problem.step.head, problem.sources[0]
    assert isinstance(head, Norm)
    reasons = {
        "this step promises the CPU's bytes, and cuDNN sums in another order": problem.exact,
        "it is given only norms along the last axis": head.groups or head.axis != x.rank - 1,
        "it takes and gives floats of one dtype": x.dtype not in DTYPES or problem.result.dtype != x.dtype,
        "it fuses only a constant weight and bias": _affine(problem) is None or problem.statistics,
        "its plans have fixed sizes": problem.varies,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        yield Refusal("cudnn", "norm", reason)
    else:
        yield Offer("cudnn", "norm", partial(_launches, problem, head))


def _affine(problem: Problem) -> tuple[str | float, str | float] | None:
    """The formula's arguments that are the weight and the bias, if it has nothing else."""
    if not all(view.is_constant_row for view in problem.operands):
        return None
    match [(line.op, *line.args) for line in problem.step.formula]:
        case []:
            return 1.0, 0.0
        case [("fma", "s", weight, bias)] if "s" not in (weight, bias):
            return weight, bias
        case [("mul", "s", weight)] if weight != "s":
            return weight, 0.0
    return None


def _row(problem: Problem, argument: str | float) -> View:
    """A weight or a bias, as a row of f32."""
    width = problem.result.shape[-1]
    if not isinstance(argument, str):
        return constant(
            f"{width} of {argument}", "f32", [1, width], partial(np.full, width, argument, np.float32)
        )
    view = problem.operands[int(argument[1:])]
    row = view.strided((1, width), (0, view.strides[-1]))
    return constant(
        f"{view.buffer.name!r} {row} as f32", "f32", [1, width], lambda: row.array().astype(np.float32)
    )


def _launches(problem: Problem, head: Norm) -> list[Launch]:
    launches, result = list[Launch](), problem.result
    order, width = row_major(result.rank), result.shape[-1]
    is_dense = result.is_dense(order) and result.alignment(-1) == 16
    written = result if is_dense else allocate("result", result.dtype, result.shape, order)
    weight, bias = (_row(problem, argument) for argument in _affine(problem) or ())
    named = {
        "x": arranged(problem.sources[0], order, launches, dense=True),
        "scale": weight,
        "bias": bias,
        "y": written,
    }
    views = tuple(
        view.strided((math.prod(view.shape[:-1]), width, 1, 1), (width, 1, width, width))
        for view in named.values()
    )
    tensors = tuple(TensorSpec(n, v.dtype, v.shape, v.strides) for n, v in zip(named, views, strict=True))
    operation = Operation("layernorm" if head.centred else "rmsnorm", ("x", "scale", "bias", "epsilon"))
    spec = GraphSpec(tensors, (operation,), scalars=(("epsilon", head.eps),))
    return [*launches, CudnnLaunch(spec, views), *(() if is_dense else copy(written, result))]
