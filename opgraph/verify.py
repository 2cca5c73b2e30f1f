"""Holds what a plan's steps stored to the real-number results of the same operands.

A stored value is right if it is the rounding of a number within the step's error bound of the real result.
For an exact step that bound is f32's own error, so only a tie can go either way. docs/arithmetic.md states
the tolerances.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opgraph.ir import Graph, Node
from opgraph.ops import OPS
from opgraph.plan import Plan
from opgraph.reference import real_result, wrapped_result
from opgraph.steps import Step
from opgraph.types import FLOATS, INTEGERS, Arrays, grid, saturate, to_real, to_stored

TIE = 1e-3  # of a grid step
POINTWISE = 2.0**-21  # of each operand, and of the result
TRANSCENDENTAL = 2.0**-20  # of the larger of 1 and the operand
SUM = 2.0**-18  # of the sum of the terms' magnitudes
SHORT_SUM = 2.0**-10  # the same, for f8 and TF32
UNDERFLOW = 2.0**-126


@dataclass(frozen=True)
class StepReport:
    """`differing` elements are not the nearest to the real result; the bound fails to cover `unexplained`.

    `grid_steps` is the largest such difference for an integer or f8 result, and `largest_error` is the same
    in real units. `tolerance` is the widest that the bound gets, in real units.
    """

    result: str
    dtype: str
    exact: bool
    elements: int
    differing: int = 0
    unexplained: int = 0
    grid_steps: int | None = None
    largest_error: float = 0.0
    tolerance: float = 0.0

    @property
    def ok(self) -> bool:
        return not self.unexplained


@dataclass(frozen=True)
class OutputReport:
    """How one output differs between two devices. It is `exact` if every step that leads to it is."""

    name: str
    exact: bool
    elements: int
    differing: int
    largest_difference: float

    @property
    def ok(self) -> bool:
        return not (self.exact and self.differing)


def judge_steps(
    plan: Plan, inputs: Arrays, results: Arrays, allow_tf32: bool = False
) -> Iterator[StepReport]:
    """A report for each step, given the `results` of `exposed(plan)` on `inputs`."""
    dims = plan.read_dims({name: array.shape for name, array in inputs.items()})
    logical = {
        p.tensor: np.moveaxis(inputs[p.name], -1, 1) if p.nhwc else inputs[p.name] for p in plan.inputs
    }
    stored = {**plan.graph.arrays(), **logical, **results}
    reference = _Reference(plan.graph, stored, dims, allow_tf32)
    for step in plan.steps:
        got = stored[step.result]
        report = StepReport(step.result, plan.tensors[step.result].dtype, plan.is_exact(step), got.size)
        if step.nodes:
            with np.errstate(all="ignore"):
                report = _judged(report, plan.graph, stored, *reference.of_step(step))
        else:  # a copy that the compiler made for an output
            wrong = int(_unlike_bytes(got, stored[step.sources[0]]).sum())
            report = replace(report, differing=wrong, unexplained=wrong)
        yield report


def compare_outputs(plan: Plan, first: Arrays, second: Arrays) -> list[OutputReport]:
    inexact: set[str] = set()
    for step in plan.steps:
        if not plan.is_exact(step) or not inexact.isdisjoint(step.reads):
            inexact.add(step.result)
    reports = []
    for port in plan.outputs:
        a, b = first[port.name], second[port.name]
        unlike = _unlike_bytes(a, b)
        largest = float(np.abs(a[unlike].astype(np.float64) - b[unlike].astype(np.float64)).max(initial=0))
        reports.append(
            OutputReport(port.name, port.tensor not in inexact, a.size, int(unlike.sum()), largest)
        )
    return reports


def _unlike_bytes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A NaN's sign and payload are not promised."""
    bits = f"u{a.itemsize}"
    return (a.view(bits) != b.view(bits)) & ~((a != a) & (b != b))


def _judged(
    report: StepReport, graph: Graph, stored: Arrays, real: np.ndarray, bound: np.ndarray
) -> StepReport:
    type, got = graph.types[report.result], stored[report.result].astype(np.float64)
    scale = grid(type, stored)[0]
    if type.dtype in INTEGERS and type.scale is not None:
        bound = bound + TIE * scale
    bound = np.where(np.isnan(bound), np.inf, bound)
    nearest, low, high = (
        to_stored(x, type, stored).astype(np.float64) for x in (real, real - bound, real + bound)
    )
    differs = (got != nearest) & ~(np.isnan(got) & np.isnan(nearest))
    steps = None
    if type.dtype not in FLOATS:
        apart = _f8_order(got) - _f8_order(nearest) if type.dtype == "f8" else got - nearest
        steps = int(np.abs(apart).max(initial=0))
    return replace(
        report,
        differing=int(differs.sum()),
        unexplained=int((differs & ~((low <= got) & (got <= high))).sum()),
        grid_steps=steps,
        largest_error=float(np.abs((got - nearest) * scale).max(initial=0, where=differs)),
        tolerance=float(bound.max(initial=0, where=np.isfinite(bound))),
    )


def _f8_order(values: np.ndarray) -> np.ndarray:
    """Each value's place among the f8 numbers, counted from zero."""
    return np.sign(np.nan_to_num(values)) * saturate(np.abs(values), "f8").view(np.uint8)


class _Reference:
    """Follows a step's nodes in float64, carrying with each value a bound on its error in f32."""

    def __init__(self, graph: Graph, stored: Arrays, dims: Mapping[str, int], allow_tf32: bool) -> None:
        self.graph, self.stored, self.dims, self.allow_tf32 = graph, stored, dims, allow_tf32
        self.nodes = {node.name: node for node in graph.nodes}

    def of_step(self, step: Step) -> tuple[np.ndarray, np.ndarray]:
        reals: dict[str, np.ndarray] = {}
        bounds: dict[str, np.ndarray] = {}
        for node in (self.nodes[name] for name in step.nodes):
            for name in node.reads:
                if name not in reals:
                    reals[name] = to_real(self.stored[name], self.graph.types[name], self.stored)
            meaning = wrapped_result if step.integer else real_result
            reals[node.name] = meaning(self.graph, node, reals, self.dims)
            if step.integer or OPS[node.op].fusion == "moves":
                bounds[node.name] = np.zeros(())
            elif OPS[node.op].fusion == "head":
                bounds[node.name] = self._head_bound(node, reals) + UNDERFLOW
            else:
                bounds[node.name] = self._pointwise_bound(node, reals, bounds) + UNDERFLOW
        return reals[step.result], bounds[step.result]

    def _meaning(self, node: Node, reals: Arrays) -> np.ndarray:
        return real_result(self.graph, node, reals, self.dims)

    def _offset(self, name: str) -> np.ndarray:
        """The real size of a value's zero point, which a formula folds into its constants."""
        scale, zero_point = grid(self.graph.types[name], self.stored)
        return np.abs(scale * zero_point)

    def _head_bound(self, node: Node, reals: Arrays) -> np.ndarray:
        real, x, type = np.abs(reals[node.name]), reals[node.reads[0]], self.graph.types[node.reads[0]]
        if node.op == "softmax":
            axis = self.graph.settings[node.name]["axis"]
            largest = np.abs(x).max(axis, keepdims=True, initial=0, where=np.isfinite(x))
            return (SUM + 2 * POINTWISE * largest) * real
        if node.op == "max_pool" or (type.dtype in INTEGERS and len(node.reads) == 1):
            return POINTWISE * (real + self._offset(node.reads[0]).max(initial=0))
        if type.dtype in INTEGERS:  # the sum is exact, but the zero point's share comes off in f32
            w = reals[node.reads[1]]
            if node.op == "conv":
                totals = w.sum(tuple(range(1, w.ndim)))
            else:
                shape = reals[node.name].shape
                totals = OPS[node.op].meaning(self.graph.settings[node.name], shape, np.ones_like(x), w)
            reach = 128 * grid(type, self.stored)[0].max(initial=0)
            return POINTWISE * (real + reach * np.abs(totals).max(initial=0))
        short = len(node.reads) == 2 and (type.dtype == "f8" or (type.dtype == "f32" and self.allow_tf32))
        magnitude = self._meaning(node, {name: np.abs(reals[name]) for name in node.reads})
        return (SUM + short * SHORT_SUM * (1 if type.dtype == "f8" else 2)) * magnitude

    def _pointwise_bound(self, node: Node, reals: Arrays, bounds: Arrays) -> np.ndarray:
        real = reals[node.name]
        bound = POINTWISE * (np.abs(real) + self._offset(node.name))
        if node.op in ("sigmoid", "tanh", "silu", "gelu"):
            bound = bound + TRANSCENDENTAL * np.maximum(np.abs(reals[node.reads[0]]), 1)
        for name in dict.fromkeys(node.reads):
            doubt = bounds.get(name, 0) + POINTWISE * (np.abs(reals[name]) + self._offset(name))
            doubt = np.where(np.isfinite(reals[name]), doubt, 0)
            up, down = (self._meaning(node, {**reals, name: reals[name] + d}) - real for d in (doubt, -doubt))
            bound = bound + np.maximum(np.abs(up), np.abs(down))
        return bound
