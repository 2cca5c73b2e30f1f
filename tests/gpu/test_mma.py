"""The mma.sync kernels give the CPU's result on ragged shapes, with Hopper's instructions barred."""

import random
from dataclasses import replace

import conv_cases
import numpy as np
import pytest
from hopper_cases import UNIT, bottleneck, rounded_before_each_sum, separable, stem
from mma_cases import CASES
from networks import assert_as_on_cpu, assert_like_the_cpu, compiled, inputs_for

import runtime


@pytest.mark.parametrize(
    ("name", "kernel"), [(name, k) for name, (kernels, _) in CASES.items() for k in kernels]
)
def test_a_tiling_gives_the_cpus_result(name, kernel, monkeypatch):
    from runtime.gpu.cuda import mma_family
    from runtime.gpu.device import driver

    if kernel != "mma_split":  # with few multiprocessors to fill, each block goes round its loops many times
        target = replace(driver.current_target(), multiprocessors=1)
        monkeypatch.setattr(driver, "current_target", lambda: target)
    module = mma_family.KERNELS[kernel]
    monkeypatch.setattr(mma_family, "KERNELS", {kernel: module})
    monkeypatch.setattr(
        module, "cycles", lambda _, tiling, __: 1 + random.Random(f"{name} {tiling}").random()
    )
    plan = compiled(f"{UNIT}graph g() {{\n{CASES[name][1]}\n}}")
    inputs, engine = inputs_for(plan), runtime.Engine(plan, "cuda", tune=False, hopper=False)
    placement = next(each for each in engine.explain() if kernel in each.kernel)
    assert all("tuning is off" in why for other, why in placement.passed_over if "mma" in other)
    assert len(placement.steps) == {"quantized": 3, "patches": 2, "joined": 2, "upsampled": 2}.get(
        name.split()[0], 1
    )
    outputs = engine(inputs)
    assert len(np.unique(outputs["y"])) > 30
    assert_like_the_cpu(plan, inputs, outputs)


@pytest.mark.parametrize(
    ("kernel", "body"),
    [
        ("separable", separable(3, 24, 13, 31, 139, 24)),
        ("separable", separable(1, 75, 9, 11, None, 40, stride=2)),
        ("stem", stem(2, 3, 36, 43, 64, 7)),
    ],
    ids=["separable", "separable, of two", "stem"],
)
def test_kernels_that_span_layers_need_nothing_of_hoppers(kernel, body):
    plan = compiled(f"{UNIT}graph g() {{\n{body}\n}}")
    inputs, engine = inputs_for(plan), runtime.Engine(plan, "cuda", tune=False, hopper=False)
    assert [placement.kernel.split()[0] for placement in engine.explain()] == [kernel]
    assert_as_on_cpu(plan, inputs, engine(inputs))


def test_a_transposed_conv_of_many_phases_gives_the_cpus_bytes():
    plan = compiled(f"{UNIT}graph g() {{\n{conv_cases.CASES['transposed, depthwise'][1]}\n}}")
    inputs, engine = inputs_for(plan), runtime.Engine(plan, "cuda", tune=False, hopper=False)
    assert engine.explain()[-1].kernel.startswith("phases")
    assert_as_on_cpu(plan, inputs, engine(inputs))


@pytest.mark.parametrize(
    ("body", "slabs"),
    [
        (bottleneck(2, 15, 17, 64, 256, 64), 2),
        (rounded_before_each_sum(bottleneck(3, 13, 11, 112, 192, 40, stride=2)), 1),
    ],
    ids=["whole", "ragged"],
)
def test_a_chain_gives_the_cpus_bytes(body, slabs, monkeypatch):
    from runtime.gpu.cuda import mma_chain
    from runtime.gpu.device import driver

    target = replace(driver.current_target(), multiprocessors=1)
    monkeypatch.setattr(driver, "current_target", lambda: target)
    monkeypatch.setattr(mma_chain, "SLABS", [slabs])
    plan = compiled(f"{UNIT}graph g() {{\n{body}\n}}")
    inputs, engine = inputs_for(plan), runtime.Engine(plan, "cuda", tune=False, hopper=False)
    assert any("mma_chain" in each.kernel and len(each.steps) == 3 for each in engine.explain())
    assert_as_on_cpu(plan, inputs, engine(inputs))
