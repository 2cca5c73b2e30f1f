"""Graphs whose tensors share buffers, and the kernels that copy, give the CPU's bytes."""

import pytest
from move_graphs import CASES, plan_of, random_plan
from networks import assert_as_on_cpu, inputs_for

import runtime


def assert_right(plan):
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"])
    assert not [why for placement in engine.explain() for _, why in placement.passed_over if "wrong" in why]
    for seed in range(2):  # the second call finds the borders as the first left them
        inputs = inputs_for(plan, seed)
        assert_as_on_cpu(plan, inputs, engine(inputs))


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_move(name):
    """It is large enough for a thread to take several rows, and no size is a multiple of those."""
    assert_right(plan_of(CASES[name][0], N=9, H=101, W=131))


@pytest.mark.parametrize("seed", range(4))
def test_random_networks(seed):
    assert_right(random_plan(seed, 6))
