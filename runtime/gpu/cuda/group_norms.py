"""A group norm of bytes: one pass that adds them and their squares, and one that is pointwise."""

from __future__ import annotations

import math
from dataclasses import replace

from opgraph.steps import Instruction, Norm, Operand, Pool
from runtime.gpu.cuda import global_pools
from runtime.gpu.cuda.norms import float_bits
from runtime.gpu.cuda.pointwise import pointwise
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Launch, Problem, Target
from runtime.gpu.problem.views import View, allocate, row_major


def launches(problem: Problem, head: Norm, target: Target) -> list[Launch]:
    x = problem.sources[0]
    images, channels = x.shape[:2]
    pixels = [axis for axis in x.order if axis > 1]
    pool = global_pools.of_pixels(problem, Pool("mean"), x.strided(x.shape[:2], x.strides[:2]), x, pixels)
    summing, chunks = global_pools.in_chunks(replace(pool, squares=True), target)
    statistics = allocate(
        "statistics", "f32", (images, 3, channels), row_major(3), ((0, 0), (0, 0), (0, -channels % 4))
    )

    def by_group(view: View) -> View:
        return view.split(2, head.groups).permuted((0, 2, 1, 3))

    source = KernelSource("group_moments")
    source.tensor("Totals", totals := by_group(chunks.x))
    source.tensor("Statistics", by_group(statistics))
    source.sizes(Groups=totals.shape[:2], Terms=totals.shape[2:], Length=pool.count * totals.shape[3])
    source.define(EPS_BITS=float_bits(head.eps))
    measuring = source.launch_threads(32 * math.prod(totals.shape[:2]), threads=64)
    return [summing, measuring, *pointwise(_with_statistics(problem, statistics))]


def _with_statistics(problem: Problem, statistics: View) -> Problem:
    """As a step with no head, which reads each image's mean, rest and gain by channel."""
    step, x, first = problem.step, problem.sources[0], len(problem.operands)
    strides = (statistics.strides[0], 1, *[0] * (x.rank - 2))
    more = (x, *(statistics.strided(x.shape, strides, row * statistics.strides[1]) for row in range(3)))
    value, mean, rest, gain = (f"a{first + index}" for index in range(len(more)))
    start = (
        Instruction("sub", (value, mean)),
        Instruction("sub", ("v0", rest)),
        Instruction("mul", ("v1", gain)),
    )
    names = {"s": "v2", **{f"v{index}": f"v{len(start) + index}" for index in range(len(step.formula))}}
    formula = (*start, *(line.renamed(names) for line in step.formula))
    step = replace(
        step, head=None, sources=(), operands=(*step.operands, *[Operand("")] * len(more)), formula=formula
    )
    return replace(problem, step=step, sources=(), operands=(*problem.operands, *more))
