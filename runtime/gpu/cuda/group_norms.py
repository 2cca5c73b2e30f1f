"""A group norm of bytes: one pass adds them and their squares, and a second one normalizes."""

from __future__ import annotations

import math
from dataclasses import replace

from opgraph.sizes import ceil_div
from opgraph.steps import Norm, Pool
from runtime.gpu.cuda import global_pools
from runtime.gpu.cuda.norms import float_bits
from runtime.gpu.cuda.runs import on_merged_pixels, with_spare
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Problem, Target
from runtime.gpu.problem.views import View, allocate, channels_last, row_major

_RUN, _MAX_STEPS, _THREADS = 8, 8, 128
_BUSY_THREADS = 512  # to a multiprocessor


def launches(problem: Problem, head: Norm, target: Target) -> list[Launch]:
    staging, order = list[Launch](), channels_last(problem.result.rank)
    x = arranged(problem.sources[0], order, staging, align=1)
    images, channels = x.shape[:2]
    pool = global_pools.of_pixels(
        problem, Pool("mean"), x.strided(x.shape[:2], x.strides[:2]), x, order[1:-1]
    )
    summing, chunks = global_pools.in_chunks(replace(pool, squares=True), target)
    room = ((0, 0), (0, 0), (0, -channels % _RUN))
    statistics = allocate("statistics", "f32", (images, 3, channels), row_major(3), room)

    def by_group(view: View) -> View:
        return view.split(2, head.groups).permuted((0, 2, 1, 3))

    source = KernelSource("group_moments")
    source.tensor("Totals", totals := by_group(chunks.x))
    source.tensor("Statistics", by_group(statistics))
    source.sizes(Groups=totals.shape[:2], Terms=totals.shape[2:], Length=pool.count * totals.shape[3])
    source.define(EPS_BITS=float_bits(head.eps))
    measuring = source.launch_threads(32 * math.prod(totals.shape[:2]), threads=64)
    outputs = problem.reshape_outputs(lambda view: view.permuted(order))
    return [
        *staging,
        summing,
        measuring,
        _normalizing(outputs, x.permuted(order), statistics.grown(room), target),
    ]


def _normalizing(problem: Problem, x: View, statistics: View, target: Target) -> Launch:
    """The views are [image, pixel…, channel]."""
    channels, tuned = x.shape[-1], problem.tuned
    x, problem = with_spare(x), replace(problem, result=with_spare(problem.result, written=True))
    merged = on_merged_pixels([x, problem.result, *problem.operands])
    pixels, runs = merged[x].shape[1:-1], ceil_div(channels, _RUN)
    split = ceil_div(32, tuned(runs))
    turns = ceil_div(tuned(math.prod(pixels)), split)
    spare = tuned(x.shape[0] * runs) * split * turns // (target.multiprocessors * _BUSY_THREADS)
    steps = ceil_div(turns, ceil_div(turns, min(max(spare, 1), _MAX_STEPS)))
    work = (x.shape[0], ceil_div(math.prod(pixels), steps * split), split, runs)
    source = KernelSource("group_norm")
    source.tensor("X", merged[x])
    source.tensor("Statistics", statistics)
    source.sizes(Work=work, Pixels=pixels)
    source.sizes(Channels=channels, ReadChannels=x.shape[-1], StoredChannels=problem.result.shape[-1])
    source.define(RUN=_RUN, STEPS=steps, SPLIT=split)
    source.formula(problem.reshape_outputs(merged.__getitem__))
    return source.launch_threads(math.prod(work), _THREADS)
