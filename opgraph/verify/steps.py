"""Holds what a plan's steps stored to the real-number results of the same operands.

A stored value is right if it is the rounding of a number within the step's error bound of the real result.
For an exact step that bound is f32's own error, so only a tie can go either way. docs/arithmetic.md states
the tolerances.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from opgraph.ir import Graph
from opgraph.plan import Plan
from opgraph.steps import Step
from opgraph.types import FLOATS, INTEGERS, Arrays, TensorType, grid, saturate, to_stored
from opgraph.verify.bounds import Reference

TIE = 1e-3  # of a grid step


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


def judge_steps(
    plan: Plan, inputs: Arrays, results: Arrays, allow_tf32: bool = False, unfused: Graph | None = None
) -> Iterator[StepReport]:
    """A report for each step, given the `results` of `exposed(plan)` on `inputs`.

    `unfused` allows for the arithmetic of a runtime that runs each node of that graph by itself, in floats.
    """
    yield from map(step_judge(plan, inputs, results, allow_tf32, unfused), plan.steps)


def step_judge(
    plan: Plan, inputs: Arrays, results: Arrays, allow_tf32: bool = False, unfused: Graph | None = None
) -> Callable[[Step], StepReport]:
    """As `judge_steps`, for a step at a time: its real-number result is computed only when it is judged."""
    dims = plan.read_dims({name: array.shape for name, array in inputs.items()})
    logical = {
        p.tensor: np.moveaxis(inputs[p.name], -1, 1) if p.nhwc else inputs[p.name] for p in plan.inputs
    }
    stored = {**plan.graph.arrays(), **logical, **results}
    reference = Reference(plan.graph, stored, dims, allow_tf32, unfused)

    def judge(step: Step) -> StepReport:
        got = stored[step.result]
        report = StepReport(step.result, plan.tensors[step.result].dtype, plan.is_exact(step), got.size)
        if step.nodes:
            with np.errstate(all="ignore"):
                return _judged(report, plan.graph, stored, *reference.of_step(step))
        # A copy that the compiler made for an output.
        wrong = int(unlike_bytes(got, stored[step.sources[0]]).sum())
        return replace(report, differing=wrong, unexplained=wrong)

    return judge


def unlike_bytes(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A NaN's sign and payload are not promised."""
    bits = f"u{a.itemsize}"
    return (a.view(bits) != b.view(bits)) & ~((a != a) & (b != b))


def distance(type: TensorType, arrays: Arrays, a: np.ndarray, b: np.ndarray) -> tuple[int, int | None, float]:
    """How many stored values differ, and by how much at most: in grid steps, and in real units."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    differs, steps = _differs(a, b), None
    with np.errstate(all="ignore"):
        if type.dtype not in FLOATS:
            steps = int(np.abs(_f8_order(a) - _f8_order(b) if type.dtype == "f8" else a - b).max(initial=0))
        largest = np.abs((a - b) * grid(type, arrays)[0]).max(initial=0, where=differs)
    return int(differs.sum()), steps, float(largest)


def beyond(type: TensorType, arrays: Arrays, got: np.ndarray, real: np.ndarray, bound: np.ndarray) -> int:
    """How many of `got` are the rounding of no number within `bound` of `real`."""
    got = got.astype(np.float64)
    nearest, low, high = (
        to_stored(x, type, arrays).astype(np.float64) for x in (real, real - bound, real + bound)
    )
    return int((_differs(got, nearest) & ~((low <= got) & (got <= high))).sum())


def _judged(
    report: StepReport, graph: Graph, stored: Arrays, real: np.ndarray, bound: np.ndarray
) -> StepReport:
    type, got = graph.types[report.result], stored[report.result]
    if type.dtype in INTEGERS and type.scale is not None:
        bound = bound + TIE * grid(type, stored)[0]
    bound = np.where(np.isnan(bound), np.inf, bound)
    differing, steps, largest = distance(type, stored, got, to_stored(real, type, stored))
    return replace(
        report,
        differing=differing,
        unexplained=differing and beyond(type, stored, got, real, bound),
        grid_steps=steps,
        largest_error=largest,
        tolerance=float(bound.max(initial=0, where=np.isfinite(bound))),
    )


def _differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != b) & ~(np.isnan(a) & np.isnan(b))


def _f8_order(values: np.ndarray) -> np.ndarray:
    """Each value's place among the f8 numbers, counted from zero."""
    return np.sign(np.nan_to_num(values)) * saturate(np.abs(values), "f8").view(np.uint8)
