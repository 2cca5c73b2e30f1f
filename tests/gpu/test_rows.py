"""The kernel `rows`, and the baselines of its steps, give the CPU's bytes. cuDNN's norms come close."""

import judge
import numpy as np
import pytest
from networks import assert_as_on_cpu, compiled, inputs_for, plan_of
from packed_cases import batch, encoder
from row_cases import FUSED, PLAIN, after_floats, awkward_inputs, post_norm

import opgraph
import runtime
from runtime.gpu.problem import packing, residuals


@pytest.mark.parametrize("name", [*FUSED, *PLAIN])
def test_every_candidate_gives_the_cpus_bytes(name, monkeypatch):
    from runtime.gpu.build import program

    plan = plan_of((FUSED | PLAIN)[name])
    inputs, offers = awkward_inputs(plan), program.offers
    expected = runtime.execute(plan, inputs, "cpu")
    for fused in (False, True) if name in FUSED else (False,):

        def chosen(problems, target, backends, fused=fused):
            found = offers(problems, target, backends)
            return (
                found[:1] if fused and len(problems) == len(plan.steps) else found[-1:] * (len(problems) == 1)
            )

        monkeypatch.setattr(program, "offers", chosen)
        engine = runtime.Engine(plan, "cuda", tune=False)
        assert not fused or [p.kernel.split()[0] for p in engine.explain()] == ["rows"]
        for output, array in engine(inputs).items():
            judge.assert_same_bytes(array, expected[output], f"{output}, by {engine.explain()[0].kernel}")


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        (post_norm("N, 71", 200), None),
        (post_norm("N, 71", 96, "rms_norm(g)", "bf16"), None),
        (post_norm("N, 71", 128, dtype="f32"), {"N": (3, 4)}),
    ],
    ids=["layer_norm", "rms_norm", "a range"],
)
def test_a_recomputed_residual_has_the_cpus_bytes(body, sizes, monkeypatch):
    monkeypatch.setattr(residuals, "FEWEST_ELEMENTS", 0)
    plan = compiled(f"opgraph 1\ngraph g(N=3) {{\n{body}\n}}")
    inputs = inputs_for(plan)
    inputs["r"][0, :3] += np.array([[1000], [np.inf], [np.nan]], inputs["r"].dtype)
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"], sizes=sizes)
    judge.assert_same_bytes(engine(inputs)["y"], runtime.execute(plan, inputs, "cpu")["y"], "y")


@pytest.mark.parametrize(
    ("norm", "dtype", "error"),
    [
        ("layer_norm(g, b, eps=0.1)", "f16", 2**-10),
        ("rms_norm(g)", "bf16", 2**-7),
        ("layer_norm(g, b)", "f32", 2**-18),
    ],
)
def test_cudnns_norms(norm, dtype, error):
    plan = plan_of(after_floats("3, 71", 200, norm, dtype))
    engine, inputs = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"]), inputs_for(plan)
    assert (engine.explain()[-1].backend, engine.explain()[-1].kernel.split()[0]) == ("cudnn", "norm")
    found, expected = (
        each["y"].astype(float) for each in (engine(inputs), runtime.execute(plan, inputs, "cpu"))
    )
    assert np.linalg.norm(found - expected) <= error * np.linalg.norm(expected)


@pytest.mark.parametrize("sizes", [None, {"N": (5, 6)}], ids=["fixed", "a range"])
def test_a_pooled_norm_has_the_cpus_bytes(sizes, monkeypatch):
    from runtime.gpu.device import driver

    monkeypatch.setattr(residuals, "FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(packing, "FEWEST_TOKENS", 0)
    plan, inputs = opgraph.compile(encoder("mean"), dims={"N": 6, "T": 40}), batch(6, 40)
    if packing.packed(plan, driver.current_target(), ["cuda"]).reasons:
        pytest.skip("this GPU's matmuls skip no rows")
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"], sizes=sizes)
    assert "statistics + reduce" in [placement.kernel for placement in engine.explain()]
    assert_as_on_cpu(plan, inputs, engine(inputs))
