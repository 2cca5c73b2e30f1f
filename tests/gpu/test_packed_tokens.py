"""With its tokens packed, an encoder gives the CPU's bytes, which has computed the padding."""

import numpy as np
import pytest
from networks import require_hopper
from packed_cases import batch, encoder

import opgraph
import runtime
from runtime.gpu.cuda import attention
from runtime.gpu.problem import packing
from runtime.padding import padding_note, plan_as_run


@pytest.fixture(autouse=True)
def packing_small_batches(monkeypatch):
    monkeypatch.setattr(packing, "FEWEST_TOKENS", 0)


def engines(outputs, dtype="i8", dims=None, **options):
    from runtime.gpu.device import driver

    plan = opgraph.compile(encoder(outputs, dtype), dims=dims)
    if packing.packed(plan, driver.current_target(), ["cuda"]).reasons:
        pytest.skip("this GPU's matmuls skip no rows")
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"], **options)
    assert "packing" in [placement.kernel for placement in engine.explain()]
    steps = {step.result for step in plan_as_run(engine).steps}
    assert all(steps.issuperset(placement.steps) for placement in engine.explain())
    assert padding_note(engine) == "padded tokens are skipped: the real ones are packed"
    return engine, runtime.Engine(plan, "cpu")


def assert_same_bytes(gpu, cpu, inputs):
    found, expected = gpu(inputs), cpu(inputs)
    assert all(found[name].tobytes() == expected[name].tobytes() for name in expected), inputs["mask"].shape


def test_any_batch_in_the_ranges():
    gpu, cpu = engines("mean second shown", sizes={"N": (1, 40), "T": (2, 140)})
    for seed, sizes in enumerate([(7, 140), (1, 9), (40, 2), (6, 65), (1, 32), (6, 65)]):
        assert_same_bytes(gpu, cpu, batch(*sizes, seed))
    assert_same_bytes(gpu, cpu, (inputs := batch(6, 65)) | {"mask": 0 * inputs["mask"]})


TILINGS = {
    "kept scores": [attention.Tiling(2, 2, 96, 2, True)],
    "chunks": [attention.Tiling(2, 2, 32, 2)],
    "kept on wgmma": [attention.Tiling(4, 2, 96, 2, True, on_wgmma=True, ahead=2)],
    "two sweeps on wgmma": [attention.Tiling(4, 1, 96, 2, on_wgmma=True, ahead=2)],
    "baseline": [],
}


@pytest.mark.parametrize("name", TILINGS)
def test_a_class_token_under_each_attention(name, monkeypatch):
    if "wgmma" in name:
        require_hopper()
    monkeypatch.setattr(attention, "_tilings", lambda *_: TILINGS[name])
    gpu, cpu = engines("logits", dims={"N": 6, "T": 90})
    for seed in range(2):
        assert_same_bytes(gpu, cpu, batch(6, 90, seed))


def test_halves():
    gpu, cpu = engines("weighted", "f16", dims={"N": 6, "T": 50})
    inputs = batch(6, 50)
    np.testing.assert_allclose(gpu(inputs)["weighted"], cpu(inputs)["weighted"], atol=0.1, rtol=0.01)
