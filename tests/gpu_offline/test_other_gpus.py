"""The kernels for GPUs other than Hopper compile for each, and the switch that bars Hopper holds."""

import re

import pytest
from hopper_cases import UNIT, bottleneck
from mma_cases import CASES
from networks import compiled

from runtime.gpu.ahead import CARDS
from runtime.gpu.build.program import tasks_of
from runtime.gpu.cuda.compiler import compile_kernel, cubin_key
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out

BARRED = Target().without_hopper()


def candidates(plan, target):
    tasks = tasks_of(lay_out(plan, plan.dims, {})[1], target, ["cuda"]).values()
    return [candidate for task in tasks for candidate in task.candidates]


def plan_of(name):
    return compiled(f"{UNIT}graph g() {{\n{CASES[name][1]}\n}}")


def last_launch(plan, target, kernel):
    return next(c.launches[-1] for c in candidates(plan, target) if c.name.startswith(kernel))


@pytest.mark.parametrize("name", [name for name in CARDS if name != "sm_90"])
def test_the_family_compiles_for_each_gpu(name):
    pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")
    card, multiprocessors, shared = CARDS[name]
    target = Target(card, int(name.removeprefix("sm_")), multiprocessors, shared)
    wanted = {"mma_conv": "short blocks", "mma_split": "window, deep", "mma_halo": "groups of 4"}
    launches = [last_launch(plan_of(case), target, kernel) for kernel, case in wanted.items()]
    block = compiled(f"{UNIT}graph g() {{\n{bottleneck(8, 56, 56, 64, 64, 32)}\n}}")
    launches.append(last_launch(block, target, "mma_chain"))
    for dtype, kernel in (("i8", "attention_i8"), ("f16", "attention_float")):
        x = f"input x: {dtype}[1, 16, 32]" + "(scale=0.02)" * (dtype == "i8")
        plan = compiled(f"opgraph 1\ngraph g() {{\n{x}\noutput y = attention(x, x, x, heads=1)\n}}")
        launches.append(last_launch(plan, target, kernel))
    for launch in launches:
        assert launch.shared <= shared
        assert compile_kernel(launch.kernel, target).startswith(b"\x7fELF")


@pytest.mark.parametrize("name", CASES)
def test_without_hopper_products_go_to_the_family_within_99_kb(name):
    found = candidates(plan_of(name), BARRED)
    assert not [candidate.name for candidate in found if "hopper" in candidate.name]
    assert "mma_" in next(c.name for c in found if re.search("mma_|tiled|direct", c.name))
    assert max(launch.shared for candidate in found for launch in candidate.launches) <= 99 * 1024


def test_without_hopper_a_kernel_is_compiled_as_for_ampere_and_kept_apart():
    pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")
    kernel = last_launch(plan_of("groups of 4"), BARRED, "mma_halo").kernel
    assert len({cubin_key(kernel, target) for target in (Target(), BARRED, Target(capability=80))}) == 3
    future = Target("NVIDIA X", 990)  # which gets PTX
    assert b"griddepcontrol" in compile_kernel(kernel, future)
    assert b"griddepcontrol" not in compile_kernel(kernel, future.without_hopper())
