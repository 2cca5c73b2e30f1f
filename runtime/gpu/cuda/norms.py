"""The baselines of norms, and of scales that are found at run time."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import BlockScales, Norm, Rescale
from opgraph.steps.rows import RUN, SLOTS
from runtime.gpu.cuda.source import THREADS, KernelSource
from runtime.gpu.problem.candidates import Launch, Problem
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import View

_MAX_LANES, _SLOTS_EACH = 512, 4


def power_of_two_from(count: int) -> int:
    return 1 << max(upper(count) - 1, 0).bit_length()


def float_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def norm(problem: Problem) -> list[Launch]:
    head, x = problem.step.head, problem.sources[0]
    assert isinstance(head, Norm)

    def in_rows(view: View) -> View:
        if head.groups:
            return view.split(1, head.groups).permuted((0, 1, *range(3, view.rank + 1), 2))
        return view.permuted([*(axis for axis in x.order if axis != head.axis), head.axis])

    count = 2 if head.groups else x.rank - 1
    problem = replace(problem.reshape_outputs(in_rows), sources=(in_rows(x),))
    rows, elements = problem.result.shape[:count], problem.result.shape[count:]
    slots = min(power_of_two_from(ceil_div(math.prod(elements), RUN)), SLOTS)
    lanes = min(max(slots // _SLOTS_EACH, min(slots, 32)), _MAX_LANES)
    source = KernelSource("normalize")
    source.sizes(Rows=rows, Elements=elements)
    source.define(LANES=lanes, SLOTS=slots // lanes, CENTRED=head.centred, EPS_BITS=float_bits(head.eps))
    source.define(WHOLE_RUNS=len(elements) == 1 or elements[-1] % RUN == 0)
    source.tensor("X", problem.sources[0])
    source.define(KEEPS_STATISTICS=bool(problem.statistics))
    if problem.statistics:
        source.tensor("Statistics", in_rows(problem.statistics))
    else:
        source.lines.append("using Statistics = Tensor<f32, 0, 4, 0>;")
    source.formula(problem)
    return [source.launch_threads(math.prod(rows) * lanes, max(lanes, THREADS))]


def blockwise(problem: Problem) -> list[Launch]:
    head, x = problem.step.head, problem.sources[0]
    assert isinstance(head, BlockScales | Rescale)
    scales = problem.sources[1] if isinstance(head, Rescale) else problem.result
    block, each = min(head.block, upper(x.shape[-1])) or x.shape[-1], 1 if head.block % RUN else RUN
    lanes = min(power_of_two_from(ceil_div(block, each)), 32)
    source = KernelSource("blockwise")
    source.sizes(Work=scales.shape, Columns=x.shape[-1], Block=block)
    source.define(LANES=lanes, EACH=each, FINDS=isinstance(head, BlockScales))
    source.define(DIVIDES=isinstance(head, Rescale) and head.divides)
    source.tensor("X", x)
    source.tensor("Scales", scales)
    source.formula(problem)
    return [source.launch_threads(scales.size * lanes)]
