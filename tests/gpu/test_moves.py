"""Graphs whose tensors share buffers, and the kernels that copy, give the CPU's bytes."""

from dataclasses import replace

import pytest
from move_graphs import CASES, conv_of, plan_of, random_plan, start
from networks import assert_as_on_cpu, inputs_for

import runtime
from runtime.gpu.build.offers import offers
from runtime.gpu.cuda.pointwise import pointwise
from runtime.gpu.problem.candidates import Candidate


def assert_right(plan, cupy):
    """On the first offers. Later calls replay one graph, and find the borders as earlier ones left them."""
    from runtime.gpu.ahead import compile_for
    from runtime.gpu.device.driver import current_target

    compile_for(plan, current_target(), {})
    engine, samples = runtime.Engine(plan, "cuda"), [inputs_for(plan, seed) for seed in range(2)]
    arrays = {name: cupy.asarray(array) for name, array in samples[0].items()}
    out = engine(arrays)
    for inputs in samples * 3:
        for name, array in inputs.items():
            arrays[name].set(array)
        assert_as_on_cpu(plan, inputs, engine(arrays, out))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_move(name, cupy, monkeypatch):
    """As in a large problem, a thread takes several rows. No size is a multiple of those."""
    for setting in ("pointwise.ENOUGH_THREADS", "resampling.ENOUGH_THREADS", "shuffle.ENOUGH_BLOCKS"):
        monkeypatch.setattr(f"runtime.gpu.cuda.{setting}", 1)
    assert_right(plan_of(CASES[name][0], N=2, H=37, W=35), cupy)


@pytest.mark.parametrize("seed", range(3))
def test_random_networks(seed, cupy):
    assert_right(random_plan(seed, 6), cupy)


def test_a_kernel_that_spills_into_the_next_part_of_a_concat_is_refused(monkeypatch, defects):
    from runtime.gpu.build import program

    def spilling(problems, target, backends):
        found = offers(problems, target, backends)
        if [problem.step.result for problem in problems] != ["b"]:
            return found
        result = replace(problems[0].result, margins=((0, 0), (0, 8), (0, 0), (0, 0)))
        return [Candidate("cuda", "spill", tuple(pointwise(replace(problems[0], result=result)))), *found]

    monkeypatch.setattr(program, "offers", spilling)
    plan = plan_of(f"""{start(24)}c = max_pool(a, window=3, stride=1, pad=1)
        b = norm(a, 24)
        output y = {conv_of("concat(b, c)", 48, 16)}""")
    engine, inputs = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"]), inputs_for(plan)
    assert "spill is not used: its result is wrong" in defects.pop()
    assert_as_on_cpu(plan, inputs, engine(inputs))
