"""Each way of tiling a matmul on Hopper gives the CPU's result, on ragged shapes."""

import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from judge import F8_SUM
from matmul_cases import CASES, STASHING, block_scales, floats, quantizing, residual
from networks import assert_like_the_cpu, compiled, inputs_for, require_hopper

import opgraph
import runtime
from opgraph.types import saturate

KINDS = {
    "alone": lambda tiling: tiling.consumers == 1,
    "in turns": lambda tiling: tiling.teams > 1 and tiling.resident,
    "in clusters": lambda tiling: tiling.abreast * tiling.stacked > 1 and not tiling.resident,
}
TRIALS = {name: (CASES[name], KINDS[kind]) for name, kind in zip(CASES, itertools.cycle(KINDS))} | {
    "staggered groups": (
        block_scales("3, 431", 1000, 250, block=256),
        lambda tiling: (tiling.groups, tiling.slabs, tiling.parts) == (3, 1, 1) and tiling.stages > 3,
    ),
    "quantized across a pair": (
        quantizing("3, 431", 200, 512, "block=256"),
        lambda tiling: tiling.width == 128 and tiling.teams > 1,
    ),
    "quantized across a cluster": (quantizing("100", 96, 512, ""), lambda tiling: tiling.abreast == 8),
    "a residual in halves": (
        residual("3, 431", 300, 500, "f32"),
        lambda tiling: tiling.slabs * tiling.width == 256,
    ),
    "f8 in many turns": (floats("700", 2000, 96, "f8", "|> cast(f16)"), lambda tiling: tiling.parts == 2),
    "f8 in a relay, with teams that overlap": (
        floats("2500", 768, 96, "f8", "|> cast(f16)"),
        lambda tiling: (tiling.relay, tiling.teams, tiling.slabs, tiling.parts) == (3, 2, 1, 2),
    ),
    "a residual in a relay": (residual("3, 831", 200, 180), lambda tiling: tiling.relay and tiling.teams > 1),
}


def engine_with(choose, body, monkeypatch, *, fills_the_gpu=False):
    """Its matmul has the tiling that `choose` takes from the ranked ones."""
    from runtime.gpu.cuda import matmul_tilings
    from runtime.gpu.device import driver

    require_hopper()
    # With few multiprocessors to fill, each block goes round its loops many times.
    target, ranked = driver.current_target(), matmul_tilings.ranked
    target = target if fills_the_gpu else replace(target, multiprocessors=4)
    monkeypatch.setattr(driver, "current_target", lambda: target)
    monkeypatch.setattr(matmul_tilings, "ranked", lambda matmul, target: [choose(ranked(matmul, target))])
    plan = compiled(f"opgraph 1\ngraph g() {{\n{body}\n}}")
    return runtime.Engine(plan, "cuda", tune=False, backends=["cuda"])


@pytest.mark.parametrize("name", TRIALS)
def test_a_tiling_gives_the_cpus_result(name, monkeypatch):
    from runtime.gpu.cuda import source

    body, is_of_the_kind = TRIALS[name]

    def one_of_the_kind(tilings):
        return random.Random(name).choice(list(filter(is_of_the_kind, tilings)) or tilings)

    monkeypatch.setattr(source, "STREAMED_BYTES", 1 << 19)
    engine = engine_with(one_of_the_kind, body, monkeypatch, fills_the_gpu=name.endswith("a cluster"))
    inputs, first = inputs_for(engine.plan), engine.explain()[0]
    assert "hopper_matmul" in first.kernel
    assert len(first.steps) == {"quantized": 3, "patches": 2}.get(name.split()[0], 1)
    outputs = engine(inputs)
    assert len(np.unique(outputs["y"])) > 30
    assert_like_the_cpu(engine.plan, inputs, outputs, 2e-2 if name == "f8" else 1e-3)


@pytest.mark.parametrize("name", STASHING)
def test_a_stashed_residual_gives_the_cpus_result(name, monkeypatch):
    body, is_of_the_kind = STASHING[name]

    def first_of_the_kind(tilings):
        return next(each for each in tilings if each.stashed and is_of_the_kind(each))

    engine = engine_with(first_of_the_kind, body, monkeypatch)
    inputs = inputs_for(engine.plan)
    assert "stashed" in engine.explain()[0].kernel
    assert_like_the_cpu(engine.plan, inputs, engine(inputs), 1e-3)


def test_a_long_f8_sum_of_one_sign_stays_within_its_tolerance():
    """Hopper's tensor cores cut each term off below the sum so far, so these errors do not cancel."""
    graph = opgraph.parse("""opgraph 1
    graph g() {
      input x: f8[2, 64, 3072](scale=1)
      param w: f8[128, 3072](scale=1)
      output y = linear(x, w)
    }""")
    draw = np.random.default_rng(0).standard_normal
    x, w = (saturate(30 * np.abs(draw(shape)), "f8") for shape in ((2, 64, 3072), (128, 3072)))
    engine = runtime.Engine(opgraph.compile(graph, {"w": w}), "cuda", tune=False, backends=["cuda"])
    np.testing.assert_allclose(engine({"x": x})["y"], x.astype(float) @ w.astype(float).T, rtol=F8_SUM)


@pytest.mark.parametrize(("dtype", "rounding"), [("f16", 2.0**-11), ("bf16", 2.0**-8)])
def test_a_gelu_in_16_bits_stays_within_its_tolerance(dtype, rounding):
    graph = opgraph.parse(f"""opgraph 1
    graph g() {{
      input x: {dtype}[2, 128, 64]
      param w: {dtype}[64, 64]
      output y = linear(x, w) |> gelu |> cast({dtype})
    }}""")
    x = saturate(np.linspace(-9, 9, 2 * 128 * 64).reshape(2, 128, 64), dtype)
    plan = opgraph.compile(graph, {"w": saturate(np.eye(64), dtype)})
    found = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"])({"x": x})["y"].astype(float)
    x = x.astype(float)
    real = x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2
    assert (abs(found - real) <= 2.0**-20 * np.maximum(1, abs(x)) + rounding * abs(real)).all()
