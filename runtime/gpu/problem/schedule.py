"""Orders a plan's steps so that those which one kernel could run are adjacent."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from opgraph.plan import Plan
from opgraph.steps import Product, Reshape, Slice, Step, Tile, Transpose
from runtime.gpu.problem.upsampling import is_nearest


def scheduled(plan: Plan, steps: Sequence[Step], uses: Mapping[str, int]) -> list[Step]:
    """`uses` counts the steps and outputs that read each tensor."""
    return _upsamplings_early(_residuals_last(_epilogues_early(plan, steps, uses), uses))


def _epilogues_early(plan: Plan, steps: Sequence[Step], uses: Mapping[str, int]) -> list[Step]:
    """Brings a pointwise step up to the product whose result is all that it reads, and that only it reads."""
    products = {step.result for step in steps if isinstance(step.head, Product) and uses[step.result] == 1}
    epilogues: dict[str, Step] = {}
    for step in steps:
        read = {name for name in step.reads if name not in plan.constants}
        if step.head is None and len(read) == 1 and read <= products:
            epilogues[read.pop()] = step
    return _after(epilogues, steps)


def _upsamplings_early(steps: Sequence[Step]) -> list[Step]:
    """Brings a nearest resize up to the product or pointwise step that makes its source."""
    made = {step.result for step in steps if isinstance(step.head, Product | None)}
    return _after(
        {step.sources[0]: step for step in steps if is_nearest(step) and step.sources[0] in made}, steps
    )


def _after(followers: Mapping[str, Step], steps: Sequence[Step]) -> list[Step]:
    """The steps, with each of `followers` moved to just after the one whose result it is filed under."""
    moved = {step.result for step in followers.values()}
    pairs = ((step, followers.get(step.result)) for step in steps if step.result not in moved)
    return [step for pair in pairs for step in pair if step]


def _residuals_last(steps: Sequence[Step], uses: Mapping[str, int]) -> list[Step]:
    """Delays a product that only serves as another's residual until just before it, so that they can fuse."""
    residuals = {o.tensor for step in steps if isinstance(step.head, Product) for o in step.operands}
    roots: dict[str, str] = {}  # the tensor whose memory a move's result may share
    for step in steps:
        if isinstance(step.head, Reshape | Transpose | Slice | Tile):
            roots[step.result] = roots.get(step.sources[0], step.sources[0])
    overwritable = {name for step in steps if step.head is None for name in step.reads}
    overwritable |= {name for name, root in roots.items() if root in overwritable}
    ordered: list[Step] = []
    delayed: dict[str, Step] = {}
    for step in steps:
        due = [delayed.pop(name) for name in dict.fromkeys(step.reads) if name in delayed]
        is_residual = step.result in residuals and uses[step.result] == 1 and isinstance(step.head, Product)
        # A pointwise step may overwrite what it reads last, so no reader of that may move past it.
        if is_residual and not due and not overwritable.intersection(step.reads):
            delayed[step.result] = step
        elif due and ordered and _is_prologue(ordered[-1], step, uses):
            ordered[-1:] = [*due, ordered[-1], step]
        else:
            ordered += [*due, step]
    return ordered


def _is_prologue(pointwise: Step, step: Step, uses: Mapping[str, int]) -> bool:
    """Whether `step` alone reads it, so that a kernel may apply it to what it loads."""
    return pointwise.head is None and uses[pointwise.result] == 1 and step.sources[:1] == (pointwise.result,)
