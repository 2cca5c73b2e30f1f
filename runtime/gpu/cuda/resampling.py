"""Pads and resizes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from opgraph.ir.sampling import BEYOND, Line, resized_line
from opgraph.sizes import ceil_div
from opgraph.steps import Pad, Resize
from opgraph.types import saturate
from runtime.gpu.cuda.runs import coalesced_run, with_spare
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Launch, Problem
from runtime.gpu.problem.varying import magnitude, upper, variable, varies
from runtime.gpu.problem.views import View

MOST_ROWS = 16  # that a thread walks down in a linear resize, reusing the two rows that it blends
ENOUGH_THREADS = 1 << 16


def resample(problem: Problem) -> list[Launch]:
    head, x, shape = problem.step.head, problem.sources[0], problem.result.shape
    if isinstance(head, Pad):
        lines = [Line(x.shape[axis], shape[axis], -before) for axis, (before, _) in enumerate(head.pad)]
        beyond, blended = head.mode, []
        fill_bits = saturate(np.array([head.fill], np.float64), x.dtype).view(f"i{x.itemsize}").item()
    else:
        assert isinstance(head, Resize)
        lines = [*(Line(size, size) for size in shape[:2]), *_resized(head, x.shape[2:], shape[2:])]
        beyond, fill_bits = "edge", 0
        blended = [axis for axis, line in enumerate(lines) if line.parts != 1 and not head.rounding]

    # An axis of size 1 in front gives even a scalar a last axis.
    order = [0, *(axis + 1 for axis in problem.result.order)]
    lines = [[Line(1, 1), *lines][axis] for axis in order]

    def ordered(view: View) -> View:
        return view.expanded(0).permuted(order)

    x, problem = ordered(x), problem.reshape_outputs(ordered)
    work, run = list(problem.result.shape), 1
    if lines[-1].is_identity:
        x, result = with_spare(x), with_spare(problem.result, written=True)
        problem = replace(problem, result=result, operands=tuple(map(with_spare, problem.operands)))
        run = coalesced_run(result, x)
    work[-1], rows = ceil_div(work[-1], run), 1
    if blended and (walked := order.index(blended[0] + 1)) < len(work) - 1:
        rows = max(min(MOST_ROWS, upper(math.prod(work)) // ENOUGH_THREADS, upper(work[walked])), 1)
        work[walked] = ceil_div(work[walked], rows)
    keeps_bytes = not (blended or problem.step.formula) and x.dtype == problem.result.dtype in ("i8", "u8")
    source = KernelSource("resample")
    source.sizes(Counts=[line.count for line in lines])
    source.define(RUN=run, ROWS=rows, Moved=[int(not line.is_identity) for line in lines])
    source.sizes(Work=work, Columns=lines[-1].count, Shape=x.shape, Start=[line.start for line in lines])
    source.sizes(Slope=[line.slope for line in lines], Parts=[line.parts for line in lines])
    source.define(Blended=[order.index(axis + 1) for axis in blended], BEYOND=BEYOND.index(beyond))
    source.define(COPY=isinstance(head, Pad) or keeps_bytes, FILL_BITS=fill_bits)
    source.tensor("X", x)
    source.formula(problem)
    farthest = max(upper(n.slope * n.count + 2 * n.parts * n.size) + magnitude(n.start) for n in lines)
    return [source.launch_threads(math.prod(work), largest=farthest)]


def _resized(head: Resize, sizes: tuple[int, ...], counts: tuple[int, ...]) -> list[Line]:
    each = zip(sizes, counts, head.scale or (None,) * len(sizes), strict=True)
    return [_line(head, *axis) for axis in each]


def _line(head: Resize, size: int, count: int, scale: tuple[int, int] | None) -> Line:
    """Where the line depends on sizes that vary, each of its numbers is found again at each call's sizes."""

    def at(size_of: Callable[[int], int]) -> Line:
        return resized_line(size_of(size), size_of(count), scale, head.coordinates, head.rounding)

    if not varies(size, count) or (scale and head.coordinates in ("half_pixel", "asymmetric")):
        return replace(at(upper), size=size, count=count)
    most = 2 * max(upper(size), upper(count), *(scale or ()))

    def found(field: str, low: int, high: int) -> int:
        label = f"{field}({size}, {count}, {scale}, {head.coordinates}, {head.rounding})"
        return variable(label, low, high, lambda point: getattr(at(point), field))

    return Line(
        size, count, found("start", -most, 2 * most), found("slope", 0, most), found("parts", 1, most)
    )
