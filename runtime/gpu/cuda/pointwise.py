"""Pointwise steps, copies and moves."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from opgraph.sizes import ceil_div
from opgraph.steps import Concat, Operand, Pad, Reshape, Slice, Step, Tile, Transpose
from runtime.gpu.cuda import shuffle
from runtime.gpu.cuda.resampling import resample
from runtime.gpu.cuda.runs import coalesced_run, move_bytes, with_spare
from runtime.gpu.cuda.source import KernelSource, run_of
from runtime.gpu.problem.candidates import Launch, Offer, Problem
from runtime.gpu.problem.layout import sliced, tiled
from runtime.gpu.problem.moves import Shuffle
from runtime.gpu.problem.varying import magnitude, upper, varies
from runtime.gpu.problem.views import View, allocate, common_shape, merged_axes, row_major

WARP, SECTOR = 32, 32  # threads, and bytes
ENOUGH_THREADS = 1 << 17  # to fill a GPU, so that each may as well take several rows
REPEATS = 2
THREAD_BYTES = 64  # that a thread loads of one operand, at most


def pointwise(problem: Problem, longest_run: int = 16) -> list[Launch]:
    """Walks the result in the order of its memory, over as few axes as will do."""
    if not problem.result.size:
        return []
    problem = _on_fewest_axes(problem)
    for index, view in enumerate(problem.operands):
        has_runs = view.strides[-1] == 1 and upper(view.shape[-1]) * view.itemsize >= 4
        is_scattered = view.itemsize <= 2 and all(view.strides) and not has_runs
        if is_scattered and (launch := shuffle.of_strides(problem, index)):
            return [launch]
    return [_walk(problem, _column_axis(problem.result, problem.operands), longest_run)]


def _on_fewest_axes(problem: Problem) -> Problem:
    """In the order of the result's memory, and at least two. The result keeps the room after its channels."""
    order = problem.result.order
    views = [view.permuted(order) for view in (problem.result, *problem.operands)]
    axes = merged_axes(views)
    axes = [(1, (0,) * len(views))] * (2 - len(axes)) + axes
    shape = [size for size, _ in axes]
    result, *operands = (view.strided(shape, [s[i] for _, s in axes]) for i, view in enumerate(views))
    if views[0].margins and views[0].shape[-1] == shape[-1] and views[0].strides[-1] == result.strides[-1]:
        margins = (*[(0, 0)] * (len(shape) - 1), views[0].margins[-1])
        result = replace(result, margins=margins, fill=views[0].fill)
    return replace(problem, result=result, operands=tuple(operands))


def _column_axis(result: View, operands: Sequence[View]) -> int:
    """The axis along which runs take the fewest instructions to move."""

    def instructions(axis: int) -> float:
        views = [with_spare(result, axis, written=True), *(with_spare(view, axis) for view in whole)]
        return sum(view.itemsize / move_bytes(view, axis) for view in views)

    whole = [view for view in operands if _is_whole(view)]
    return min([result.rank - 1, *(v.strides.index(1) for v in whole if 1 in v.strides)], key=instructions)


def _is_whole(view: View) -> bool:
    return view.unbroadcast().shape == view.shape


def _walk(problem: Problem, column: int, longest_run: int) -> Launch:
    result, shape = problem.result, problem.result.shape
    whole = [view for view in (result, *problem.operands) if _is_whole(view)]
    others = [axis for axis in range(result.rank) if axis != column]
    crossing = [v.strides.index(1) for v in whole if 1 in v.strides and v.strides[column] != 1]
    row = crossing[0] if crossing else others[-1]
    # Axes on which some tensor stays within its sectors are walked before the rows, while L1 has them.
    least = {
        a: min(magnitude(v.strides[a]) * v.itemsize or SECTOR for v in whole) for a in others if a != row
    }
    near, far = [a for a in least if least[a] < SECTOR], [a for a in least if least[a] >= SECTOR]
    order = [*far, row, *near, column]
    result = with_spare(result.permuted(order), written=True)
    operands = [with_spare(view.permuted(order)) for view in problem.operands]
    run = min(_run(result, [view for view in operands if not view.is_constant], shape[row]), longest_run)
    crossed = whole if crossing else []
    lanes, runs = _warp_shape(shape[row], ceil_div(shape[column], run), run, crossed, column)
    is_large = upper(result.size) >= ENOUGH_THREADS * run * REPEATS and upper(shape[row]) > lanes
    has_registers = REPEATS * run * max(view.itemsize for view in whole) <= THREAD_BYTES
    repeats = REPEATS if is_large and has_registers else 1
    tiles, groups = ceil_div(shape[row], lanes * repeats), ceil_div(shape[column], run * runs)
    work = (*(shape[a] for a in far), tiles, *(shape[a] for a in near), groups, lanes, runs)
    is_copy = bool(operands) and shuffle.is_copy(problem, operands[0])
    source = KernelSource("pointwise")
    source.define(RUN=run, RUNS=runs, LANES=lanes, REPEATS=repeats, ROW=len(far), COPY=is_copy)
    source.sizes(Work=work, Rows=shape[row], Columns=shape[column])
    source.tensor("X", operands[0] if is_copy else result)
    outputs = replace(problem, result=result, operands=tuple(operands))
    source.formula(outputs, is_fixed=lambda view: view.strides[len(far)] == 0)
    return source.launch_threads(math.prod(work))


def _run(result: View, loaded: Sequence[View], rows: int) -> int:
    """How many columns a thread takes."""
    if result.strides[-1] != 1:  # one load of the tensor that is adjacent along them
        widest = max(max(move_bytes(view), 4) // view.itemsize for view in (result, *loaded))
        return min(run_of(result, *loaded), widest)
    if rows == 1 and move_bytes(result) < 16:  # a short run would be all that the thread has
        return run_of(result, *loaded)
    return coalesced_run(result, *loaded)


def _warp_shape(rows: int, runs: int, run: int, crossed: Sequence[View], column: int) -> tuple[int, int]:
    """How many rows a warp covers, and how many runs of each. In a transpose, that is a sector's worth."""
    if crossed:
        adjacent = [view.itemsize for view in crossed if view.strides[column] == 1]
        across = min(max(SECTOR // (run * min(adjacent, default=SECTOR)), 1), upper(runs))
        lanes = min(WARP // across, upper(rows))
        return lanes, min(WARP // lanes, upper(runs))
    if varies(runs) or runs >= WARP:
        return 1, 1
    return min(WARP // runs, upper(rows)), runs


def copying(source: View, result: View) -> Problem:
    wide = source.dtype == "i64"
    step = Step("", operands=(Operand(""),), integer=wide or source.dtype == "i32", wide=wide)
    return Problem(step, (), (source,), result)


def copy(source: View, result: View) -> list[Launch]:
    """Nothing, if the two are the same memory."""
    same_place = (source.buffer, source.offset) == (result.buffer, result.offset)
    if same_place and all(a == b for _, (a, b) in merged_axes([source, result])):
        return []
    return pointwise(copying(source, result))


def move(problem: Problem) -> list[Launch]:
    if isinstance(problem.step.head, Shuffle):
        return shuffle.of_channels(problem) if problem.sources else []
    head, source, result = problem.step.head, problem.sources[0], problem.result
    if isinstance(head, Transpose):
        return copy(source.permuted(head.order), result)
    if isinstance(head, Slice):
        return copy(sliced(source, head, result.shape), result)
    if isinstance(head, Tile):
        return copy(*tiled(source, result))
    if isinstance(head, Pad):
        return resample(problem)
    if isinstance(head, Concat):
        launches, start = [], 0
        for part in problem.sources:
            launches += copy(part, result.sliced(head.axis, start, part.shape[head.axis]))
            start += part.shape[head.axis]
        return launches
    for shape in (result.shape, common_shape(result.shape, source.shape)):
        if (read := source.reshaped(shape)) and (written := result.reshaped(shape)):
            return copy(read, written)
    flat = allocate("reshape", source.dtype, source.shape, row_major(source.rank))
    return copy(source, flat) + move(replace(problem, sources=(flat,)))


def offers(problems: Sequence[Problem]) -> Iterator[Offer]:
    """A pointwise step in the kernel of the reshape or shuffle before it, whose result only it reads."""
    if len(problems) != 2 or problems[0].uses != 1 or problems[1].step.head:
        return
    first, second = problems
    places = [index for index, o in enumerate(second.step.operands) if o.tensor == first.step.result]
    if len(places) != 1 or second.operands[places[0]] != first.result:
        return
    if isinstance(head := first.step.head, Shuffle):
        joined = shuffle.reading_as_head(second, places[0])
        joined = replace(joined, step=replace(joined.step, head=head), sources=first.sources)
        yield Offer("cuda", "shuffle + pointwise", partial(shuffle.of_channels, joined))
    elif isinstance(head, Reshape):
        views = [second.result, *second.operands]
        views[1 + places[0]] = first.sources[0]
        shape = common_shape(second.result.shape, first.sources[0].shape)
        if len(reshaped := [each for view in views if (each := view.reshaped(shape))]) == len(views):
            joined = replace(second, result=reshaped[0], operands=tuple(reshaped[1:]))
            yield Offer("cuda", "copy + pointwise", partial(pointwise, joined))
