"""Pools and softmax."""

from __future__ import annotations

import math
import struct

from opgraph.steps import Pool, Softmax
from runtime.cuda.source import Source, run_of
from runtime.cuda.staging import arranged
from runtime.gpu.buffers import View, channels_last
from runtime.gpu.candidates import Launch, Problem, Target


def pool(problem: Problem, target: Target) -> list[Launch]:
    head, launches = problem.step.head, list[Launch]()
    assert isinstance(head, Pool)
    x = arranged(problem.sources[0], channels_last(problem.result.rank), launches, align=1)
    missing = 5 - x.rank

    def in_3d(view: View) -> View:
        return view.expanded(2, missing).permuted(channels_last(5))

    def per_axis(values: tuple[int, ...] | None, default: int) -> tuple[int, ...]:
        return (default,) * 3 if values is None else (default,) * missing + values

    before, after = zip(*problem.pads(), strict=True)
    window = per_axis(head.window or x.shape[2:], 1)
    x, problem = in_3d(x), problem.reshape_outputs(in_3d)
    run = run_of(x)
    work = (*problem.result.shape[:-1], -(-x.shape[-1] // run))
    split = 1  # share a window among lanes while that gives idle multiprocessors something to do
    while (
        split < 32
        and math.prod(window) >= 12 * split
        and math.prod(work) * split < target.multiprocessors * 1024
    ):
        split *= 2
    source = Source("pool")
    source.define(Work=work, RUN=run, SPLIT=split, CHANNELS=x.shape[-1], Image=x.shape[1:4], Window=window)
    source.define(Stride=per_axis(head.slide.stride if head.slide else None, 1), Before=per_axis(before, 0))
    source.define(Dilation=per_axis(head.slide.dilation if head.slide else None, 1), After=per_axis(after, 0))
    source.define(IS_MAX=head.kind == "max", COUNT_PAD=head.count_pad, OFFSET=head.offset)
    source.tensor("X", x)
    source.formula(problem)
    return [*launches, source.launch_threads(-(-math.prod(work) * split // 32) * 32, threads=128)]


def softmax(problem: Problem) -> list[Launch]:
    head, x = problem.step.head, problem.sources[0]
    assert isinstance(head, Softmax)
    order = [*(axis for axis in x.order if axis != head.axis), head.axis]
    x, problem = x.permuted(order), problem.reshape_outputs(lambda view: view.permuted(order))
    rows, columns = x.shape[:-1], x.shape[-1]
    shared = x.strides[-1] == 1 or math.prod(rows) < 4096
    lanes = min(32, 1 << (columns - 1).bit_length()) if shared else 1
    (scale_bits,) = struct.unpack("<i", struct.pack("<f", head.scale))
    source = Source("softmax")
    source.define(Rows=rows, COLUMNS=columns, LANES=lanes, SCALE_BITS=scale_bits)
    source.tensor("X", x)
    source.formula(problem)
    return [source.launch_threads(math.prod(rows) * lanes)]
