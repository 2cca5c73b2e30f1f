"""On Hopper, each layer of a default int8 encoder is seven fused kernels, at fixed sizes and in ranges."""

from dataclasses import replace

import pytest
from shipped import ENCODERS, int8_encoder

import opgraph
from opgraph.syntax import to_text
from opgraph.weights import random_weights
from runtime.gpu.build.choices import Choice
from runtime.gpu.build.program import cover, tasks_of
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out
from runtime.gpu.problem.ranges import Ranges

PRODUCT, NORM = "hopper_matmul", "rows"
LAYER = [PRODUCT, "attention", PRODUCT, NORM, PRODUCT, PRODUCT, NORM]


@pytest.mark.parametrize("varies", [False, True])
@pytest.mark.parametrize("name", ENCODERS)
def test_a_layer_is_seven_kernels(name, varies):
    plan = opgraph.compile(int8_encoder(name), dims={"N": 16})
    assert all(map(plan.is_exact, plan.steps))
    ranges = Ranges(plan, dict.fromkeys(plan.dims, (1, 100)))
    problems = lay_out(plan, ranges.dims if varies else plan.dims, {})[1]
    if varies:
        problems = [replace(problem, tuned=ranges.points[-1]) for problem in problems]
    tasks = tasks_of(problems, Target(), ("cuda",))
    firsts = {span: task.candidates[0] for span, task in tasks.items() if task.candidates}
    pieces = cover(tasks, {span: Choice(c.backend, c.name) for span, c in firsts.items()}, Target())
    kernels = [launch.kernel.name for piece in pieces for launch in piece.launches]
    kernels = ["attention" if name in ("attention_i8", "hopper_attention") else name for name in kernels]
    start = kernels.index("attention") - 1
    assert kernels[start - 1 : start + 14] == [NORM, *LAYER, *LAYER]


@pytest.mark.parametrize("name", ENCODERS)
def test_random_weights_give_the_steps_that_the_real_ones_do(name):
    """So a graph can be profiled without its weights."""
    bare = opgraph.parse(to_text(graph := int8_encoder(name)))
    real, drawn = opgraph.compile(graph), opgraph.compile(bare, random_weights(bare))
    assert [step.nodes for step in drawn.steps] == [step.nodes for step in real.steps]
