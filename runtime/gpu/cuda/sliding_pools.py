"""Pools with small windows, for `kernels/sliding_pool.cu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import Pool
from opgraph.types import DTYPES, LIMITS
from runtime.gpu.cuda.runs import with_spare
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.varying import upper, varies
from runtime.gpu.problem.views import channels_last, in_3d

_MAX_LOADS = 210  # of a thread, all of which are unrolled
_BUSY_THREADS = 512  # to a multiprocessor
_DTYPES = ("i8", "u8", "f16", "bf16", "f32")


def offers(problem: Problem, target: Target) -> Iterator[Offer]:
    head = problem.step.head
    if not isinstance(head, Pool) or not head.window or not head.slide or varies(*head.window):
        return
    x = problem.sources[0]
    low, high = LIMITS.get(x.dtype, (0, 0))
    if x.dtype not in _DTYPES or not x.size or varies(x.shape[1]) or not low <= head.offset <= high:
        return
    (depth, taps, across), stride, dilation = (
        _per_axis(v, 1) for v in (head.window, head.slide.stride, head.slide.dilation)
    )
    *outer, height, width, channels = problem.tuned.each(in_3d(problem.result).shape)
    columns = math.prod(outer) * width * ceil_div(channels * x.itemsize, 16)

    def loads(rows: int) -> int:
        lines = {row * stride[1] + tap * dilation[1] for row in range(rows) for tap in range(taps)}
        return depth * across * len(lines)

    def cost(rows: int) -> float:
        """Loads and stores, and more where the GPU would not be full."""
        threads = max(columns * ceil_div(height, rows), target.multiprocessors * _BUSY_THREADS)
        return (loads(rows) + 2 * rows + 3) * threads

    choices = {ceil_div(height, ceil_div(height, most)) for most in (1, 2, 4)}
    for rows in sorted((rows for rows in sorted(choices) if loads(rows) <= _MAX_LOADS), key=cost)[:2]:
        yield Offer("cuda", f"sliding_pool {rows}", partial(_launches, problem, head, rows))


def _per_axis(values: tuple[int, ...], default: int) -> tuple[int, ...]:
    return (default, default, *values)[-3:]


def _nothing(head: Pool, dtype: str) -> int:
    """A word of the elements that change no result."""
    lowest = LIMITS[dtype][0] if dtype in ("i8", "u8") else -math.inf
    value = np.full(4, lowest if head.kind == "max" else head.offset, DTYPES[dtype])
    return int(value.view(np.int32)[0])


def _launches(problem: Problem, head: Pool, rows: int) -> list[Launch]:
    assert head.window
    assert head.slide
    x, launches = problem.sources[0], list[Launch]()
    x = with_spare(in_3d(arranged(x, channels_last(x.rank), launches, align=1)))
    before, after = (_per_axis(side, 0) for side in zip(*problem.pads(), strict=True))
    window, stride, dilation = (
        _per_axis(v, 1) for v in (head.window, head.slide.stride, head.slide.dilation)
    )
    outputs = problem.reshape_outputs(in_3d)
    batch, depth, height, width, channels = outputs.result.shape
    outputs = replace(outputs, result=with_spare(outputs.result, written=True))
    run = min(16 // x.itemsize, max(1 << (channels - 1).bit_length(), 4))
    work = (batch, depth, ceil_div(height, rows), width, ceil_div(channels, run))
    sizes = zip((depth, work[2] * rows, width), stride, window, dilation, before, x.shape[1:4], strict=True)
    leaves = [
        upper(pad) > 0 or upper((n - 1) * s + (w - 1) * d - size) >= 0 for n, s, w, d, pad, size in sizes
    ]

    source = KernelSource("sliding_pool")
    source.tensor("X", x)
    source.sizes(Work=work, Image=x.shape[1:4], Before=before, After=after, OutH=height)
    source.sizes(Channels=channels, ReadChannels=x.shape[4], StoredChannels=outputs.result.shape[4])
    source.define(Window=window, Stride=stride, Dilation=dilation, Leaves=leaves, ROWS=rows, RUN=run)
    source.define(IS_MAX=head.kind == "max", COUNT_PAD=head.count_pad, OFFSET=head.offset)
    is_copy = head.kind == "max" and not problem.step.formula and x.dtype == problem.result.dtype
    source.define(IS_COPY=is_copy, NOTHING=_nothing(head, x.dtype))
    source.formula(outputs)
    return [*launches, source.launch_threads(math.prod(work), threads=128)]
