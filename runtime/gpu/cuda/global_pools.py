"""Pools over whole images, for `kernels/global_pool.cu` and for the kernels that begin as it does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from opgraph.sizes import ceil_div
from opgraph.steps import Pool
from opgraph.types import INTEGERS
from runtime.gpu.cuda.runs import with_spare
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import View, allocate, is_long, merged_axes, round_up, row_major

_THREADS, _MAX_SPLIT, _LOADS_AT_ONCE = 256, 64, 8
_BUSY_THREADS = 1024  # to a multiprocessor
_ROW_BYTES = 512  # that a block reads of each pixel, at most
_LONGEST_WALK = 32  # of a thread, in pixels, before a second launch costs less
_LONGEST_CHUNK = 1 << 15  # pixels, whose squares must add up to less than 2^31
_FEWEST_PIXELS, _FEWEST_PLANAR_PIXELS = 16, 2048  # below which the baseline does as well


@dataclass(frozen=True)
class GlobalPool:
    """The step with its result as [image, 1, channel], and `x` as [image, pixel…, channel].

    `x` may instead hold the totals of parts of each image, which has `count` pixels of `dtype` in all. With
    `squares`, a total is as `Moments` in `kernels/totals.cuh` has it.
    """

    problem: Problem
    head: Pool
    x: View
    count: int
    dtype: str
    squares: bool = False

    @property
    def pixels(self) -> int:
        return math.prod(self.x.shape[1:-1])

    @property
    def is_planar(self) -> bool:
        """Whether threads should go along the pixels, as no channels are adjacent."""
        return self.x.strides[-1] != 1 or not is_long(self.x.shape[-1])

    @property
    def total_dtype(self) -> str:
        if self.dtype not in INTEGERS:
            return "f32"
        if self.squares:
            return "i64"
        return (
            "i64"
            if self.head.kind == "mean" and (self.dtype == "i32" or upper(self.count) > 1 << 23)
            else "i32"
        )


@dataclass(frozen=True)
class Sharing:
    """A block takes `lanes` runs of `run` channels in `images` images. `split` threads share each run."""

    images: int
    lanes: int
    run: int
    split: int


def as_global(problem: Problem) -> GlobalPool | None:
    """A pool whose one window is the whole image, or a mean that leaves at most two axes."""
    head = problem.step.head
    if not isinstance(head, Pool) or not (x := problem.sources[0]).size:
        return None
    if head.window and not (head.window == x.shape[2:] and _has_one_plain_window(problem, head)):
        return None
    axes = head.axes or tuple(range(2, x.rank))
    kept = [axis for axis in x.order if axis not in axes and is_long(x.shape[axis])]
    if len(kept) > 2:
        return None

    def in_rows(view: View) -> View:
        for axis in axes if view.rank < x.rank else ():
            view = view.expanded(axis)
        shape, strides = (
            [1, 1, *(values[axis] for axis in kept)][-2:] for values in (view.shape, view.strides)
        )
        return view.strided((shape[0], 1, shape[1]), (strides[0] * is_long(shape[0]), 0, strides[1]))

    order = [axis for axis in x.order if axis in axes]
    return of_pixels(problem.reshape_outputs(in_rows), head, in_rows(x), x, order)


def of_pixels(problem: Problem, head: Pool, rows: View, x: View, axes: Sequence[int]) -> GlobalPool:
    """The pool over `axes` of `x`, whose images and channels are the first and last axes of `rows`."""
    spatial = x.strided([x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])
    pixels = merged_axes([spatial]) or [(1, (0,))]
    shape = (rows.shape[0], *(size for size, _ in pixels), rows.shape[-1])
    image = x.strided(shape, (rows.strides[0], *(stride for _, (stride,) in pixels), rows.strides[-1]))
    return GlobalPool(problem, head, image, spatial.size, x.dtype)


def _has_one_plain_window(problem: Problem, head: Pool) -> bool:
    assert head.slide
    return set(problem.result.shape[2:]) == set(head.slide.dilation) == {1} and not any(
        map(any, problem.pads())
    )


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    pool = as_global(problem)
    if pool and problem.tuned(pool.count) >= (_FEWEST_PLANAR_PIXELS if pool.is_planar else _FEWEST_PIXELS):
        yield Offer("cuda", "global_pool", partial(_launches, pool, target))


def _launches(pool: GlobalPool, target: Target) -> list[Launch]:
    walk = ceil_div(pool.problem.tuned(pool.pixels), _sharing(pool, target).split)
    if walk <= _LONGEST_WALK or _chunks(pool, target) == 1:
        return finished(pool, target)
    launch, totals = in_chunks(pool, target)
    return [launch, *finished(totals, target)]


def _chunks(pool: GlobalPool, target: Target) -> int:
    """How many blocks should share an image, to fill the GPU."""
    tuned, sharing = pool.problem.tuned, _sharing(pool, target)
    threads = tuned(math.prod(_blocks(pool, sharing, 1))) * _THREADS
    most = ceil_div(tuned(pool.pixels), sharing.split * _LOADS_AT_ONCE)
    return max(min(target.multiprocessors * _BUSY_THREADS // threads, most), 1)


def in_chunks(pool: GlobalPool, target: Target) -> tuple[Launch, GlobalPool]:
    """A launch that totals chunks of each image, and the pool of those totals."""
    sharing = _sharing(pool, target)
    chunk = min(
        round_up(ceil_div(pool.problem.tuned(pool.pixels), _chunks(pool, target)), sharing.split),
        _LONGEST_CHUNK,
    )
    images, channels = pool.x.shape[0], pool.x.shape[-1]
    shape, room = (images, ceil_div(pool.pixels, chunk), channels), ((0, 0), (0, 0), (0, -channels % 4))
    totals = allocate("totals", pool.total_dtype, shape, row_major(3), room)
    first = replace(pool, problem=replace(pool.problem.without_formula(), result=totals))
    return _launch(first, sharing, chunk, is_partial=True), replace(pool, x=totals)


def finished(pool: GlobalPool, target: Target) -> list[Launch]:
    return [_launch(pool, _sharing(pool, target), pool.pixels, is_partial=False)]


def _sharing(pool: GlobalPool, target: Target) -> Sharing:
    """As many channels to a block as leave enough blocks, and then as many images as it has threads for."""
    x, tuned = pool.x, pool.problem.tuned
    if pool.is_planar:
        return Sharing(1, 1, 1, min(ceil_div(tuned(pool.pixels), _LOADS_AT_ONCE), _THREADS))
    run, images = 16 // x.itemsize, tuned(x.shape[0])
    runs, most = ceil_div(tuned(x.shape[-1]), run), _ROW_BYTES // 16
    wanted = min(ceil_div(tuned(pool.pixels), _LOADS_AT_ONCE), _MAX_SPLIT)
    while (
        most > 4 and most * wanted > _THREADS and images * ceil_div(runs, most) < 4 * target.multiprocessors
    ):
        most //= 2
    lanes = ceil_div(runs, ceil_div(runs, most))
    split = min(_THREADS // lanes, wanted)
    return Sharing(
        max(min(_THREADS // (lanes * split), images // target.multiprocessors), 1), lanes, run, split
    )


def _blocks(pool: GlobalPool, sharing: Sharing, chunks: int) -> tuple[int, int, int]:
    return (
        ceil_div(pool.x.shape[0], sharing.images),
        chunks,
        ceil_div(pool.x.shape[-1], sharing.lanes * sharing.run),
    )


def declare(source: KernelSource, pool: GlobalPool, sharing: Sharing, chunk: int) -> None:
    """All that `kernels/image_totals.cuh` needs, for blocks that each see `chunk` pixels."""
    source.tensor("X", x := with_spare(pool.x))
    source.sizes(Images=x.shape[0], Pixels=x.shape[1:-1], ReadChannels=x.shape[-1], Count=pool.count)
    source.define(IMAGES=sharing.images, LANES=sharing.lanes, RUN=sharing.run, SPLIT=sharing.split)
    source.define(IS_MAX=pool.head.kind == "max", IS_WIDE=pool.total_dtype == "i64", OFFSET=pool.head.offset)
    source.define(SQUARES=pool.squares, MOST_STEPS=upper(ceil_div(chunk, sharing.split)))


def _launch(pool: GlobalPool, sharing: Sharing, chunk: int, *, is_partial: bool) -> Launch:
    blocks = _blocks(pool, sharing, ceil_div(pool.pixels, chunk) if is_partial else 1)
    source = KernelSource("global_pool")
    declare(source, pool, sharing, chunk)
    source.sizes(Blocks=blocks, Chunk=chunk, Channels=pool.x.shape[-1])
    source.define(IS_PARTIAL=is_partial)
    source.formula(pool.problem)
    return source.launch(math.prod(blocks), _THREADS)
