"""How candidates are built, checked, chosen and cached."""

import json
import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from networks import BLOCK, CONV, assert_as_on_cpu, assert_like_the_cpu, compiled, inputs_for

import opgraph
import runtime
from opgraph import resources
from runtime.gpu.cudnn.plans import Handle

FLOAT = """opgraph 1
graph f() {
  input x: f32[4, 64, 14, 14](layout=nhwc)
  param w: f32[64, 64, 3, 3]
  output y = conv(x, w, pad=1) |> relu
}"""

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def builds(monkeypatch):
    """The cuDNN graphs that get built, all in this process."""
    monkeypatch.setenv("OPGRAPH_JOBS", "1")
    seen, build = [], Handle.build
    monkeypatch.setattr(
        Handle, "build", lambda self, request: seen.append(request.spec) or build(self, request)
    )
    return seen


def engines_of(placement):
    return [name for name in (placement.kernel, *dict(placement.passed_over)) if " eng" in name]


@pytest.mark.parametrize("name", ["cudnn", "cuda"])
def test_backends_says_who_runs_the_products(name):
    plan = compiled(BLOCK)
    engine = runtime.Engine(plan, "cuda", tune=False, backends=[name])
    by_step = {step: placement.backend for placement in engine.explain() for step in placement.steps}
    assert [by_step[step] for step in ("a", "b", "c", "logits", "p")] == [name] * 4 + ["cuda"]
    assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))


def test_a_step_that_cudnn_cannot_run_is_named():
    plan = compiled(CONV.replace("scale=0.002", "scale=0.002, zero_point=100").replace("param w", "input w"))
    with pytest.raises(
        opgraph.Error, match="no allowed back end can run y: it takes no zero point on weights"
    ):
        runtime.Engine(plan, "cuda", backends=["cudnn"])


def test_tuning_keeps_the_fastest_of_a_limited_number_of_plans(monkeypatch, caplog):
    monkeypatch.setenv("OPGRAPH_JOBS", "3")
    plan = compiled(CONV)
    with caplog.at_level(logging.DEBUG, "opgraph"):
        engine = runtime.Engine(plan, "cuda", backends=["cudnn"], max_plans=3)
    (placement,) = engine.explain()
    others = [float(reason.split()[2]) for _, reason in placement.passed_over if reason.startswith("it took")]
    assert len(others) == 2
    assert round(placement.microseconds, 1) <= min(others)
    assert placement.kernel in caplog.text
    assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))


FUSIBLE = """opgraph 1
graph g() {
  input x: i8[2, 16, 16, 16](scale=0.05, layout=nhwc)
  param w: i8[32, 16, 3, 3](scale=0.002)
  y = conv(x, w, pad=1) |> relu |> requantize(scale=0.2)
  output z = max_pool(y, window=2)
}"""


def test_a_tuned_build_leaves_nothing_untried_that_it_runs_and_is_then_recalled():
    plan, rounds = compiled(FUSIBLE), []
    first = runtime.Engine(plan, "cuda", backends=["cuda"])
    assert not [why for each in first.explain() for _, why in each.passed_over if "not tried" in why]
    again = runtime.Engine(compiled(FUSIBLE), "cuda", backends=["cuda"], progress=lambda *_: rounds.append(1))
    assert (again.explain(), rounds) == (first.explain(), [])
    assert_as_on_cpu(plan, inputs := inputs_for(plan), again(inputs))


def test_a_candidate_with_wrong_results_is_passed_over(monkeypatch):
    from runtime.gpu.cudnn import lowering

    chain = lowering.chain
    monkeypatch.setattr(lowering, "chain", lambda *args: [link for link in chain(*args) if link.op != "relu"])
    plan = compiled(CONV)
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])
    (placement,) = engine.explain()
    assert placement.kernel.startswith("product, then pointwise")
    assert "its result is wrong" in dict(placement.passed_over).values()
    assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))


def test_one_of_our_own_kernels_that_is_wrong_is_a_warning_each_time(monkeypatch, defects):
    from runtime.gpu.cuda import compiler

    texts = compiler.sources()
    broken = texts | {"depthwise.cu": texts["depthwise.cu"].replace("sum[c] = start[c]", "sum[c] = 999")}
    assert broken != texts
    monkeypatch.setattr(compiler, "sources", lambda: broken)
    plan = compiled(CONV.replace("[32, 32, 3, 3]", "[32, 1, 3, 3]").replace("pad=1", "pad=1, groups=32"))
    for _ in range(2):  # the second finds the verdict in the cache
        engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"])
        assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))
        assert "depthwise" in defects[0] and "its result is wrong" in defects[0]
        defects.clear()


@pytest.mark.parametrize("crashes", [False, True])
def test_a_worker_that_dies_is_a_warning_and_is_not_cached(
    crashes, tmp_path, monkeypatch, caplog, empty_cache
):
    """One that cannot start, as on a GPU in exclusive-process mode, and one that cuDNN crashes."""
    ready = "import os, pickle, sys; os.write(1, pickle.dumps(True)); sys.stdin.buffer.read(1); os.abort()"
    (script := tmp_path / "worker.py").write_text(ready if crashes else "raise SystemExit(1)")
    start = subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda _, **pipes: start([sys.executable, script], **pipes))
    monkeypatch.setenv("OPGRAPH_JOBS", "2")
    plan = compiled(CONV.replace("i8", "f16").replace("scale=0.05, ", "").replace("(scale=0.002)", ""))
    engine = runtime.Engine(plan, "cuda", max_plans=2)
    assert "a process that builds cuDNN plans ended with status" in caplog.text
    assert any(name.startswith("cudnn") for name in timed_by(engine)) != crashes
    assert bool(list(empty_cache.glob("choice-*"))) != crashes


def test_the_blocklist_bars_an_engine(tmp_path, monkeypatch):
    plan = compiled(CONV)
    first = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"]).explain()[0].kernel
    entry = {"engine": first.split()[-1], "cudnn": "9", "reason": "on trial"}
    (tmp_path / "blocks.json").write_text(json.dumps([entry]))
    monkeypatch.setenv("OPGRAPH_BLOCKLIST", str(tmp_path / "blocks.json"))
    (placement,) = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"]).explain()
    assert placement.kernel != first
    assert dict(placement.passed_over)[f"cudnn {first}"] == "it is on the blocklist: on trial"


SHORTCUT = """opgraph 1
graph g() {
  input x: f16[8, 512, 56, 56](layout=nhwc)
  input y: f16[8, 512, 7, 7](layout=nhwc)
  param w: f16[512, 512, 3, 3]
  late = max_pool(x, window=8)
  output z = conv(y, w, pad=1) |> add(late) |> relu
}"""


def test_no_cudnn_engine_reads_a_residual_before_it_is_written(tmp_path, monkeypatch, cupy):
    monkeypatch.setenv("OPGRAPH_JOBS", "1")
    plan, blocks = compiled(SHORTCUT), []
    batches = [inputs_for(plan, seed) for seed in range(2)]
    expected = [runtime.execute(plan, batch, "cpu")["z"].astype(np.float32) for batch in batches]
    arrays = {name: cupy.asarray(array) for name, array in batches[0].items()}
    for _ in range(10):
        engine = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])
        out, last = engine(arrays), engine.explain()[-1]
        assert last.backend == "cudnn"
        for call in range(8):  # the first ones are launched directly, and the later ones replay one graph
            for name, array in batches[call % 2].items():
                arrays[name].set(array)
            error = engine(arrays, out)["z"].get() - expected[call % 2]
            assert np.abs(error).max() < 0.01 * expected[0].max(), last.kernel
        blocks.append({"engine": last.kernel.split()[-1]})
        (path := tmp_path / f"{len(blocks)}.json").write_text(json.dumps(blocks))
        monkeypatch.setenv("OPGRAPH_BLOCKLIST", str(path))


def test_a_fence_stays_before_a_plan_that_touches_the_callers_arrays():
    from runtime.gpu.device.libcuda import BoundFence

    plan = compiled(SHORTCUT)
    programs = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])._executor.programs
    (binding,) = programs.find(programs.home).bindings.values()
    assert isinstance(binding.calls((1 << 20, 2 << 20, 3 << 20))[-2], BoundFence)


@pytest.mark.parametrize("tune", [False, True])
def test_a_fused_float_conv_reserves_no_large_stack(tune, cupy):
    """Each byte of it is kept for every thread that the GPU can hold."""
    plan = compiled("""opgraph 1
    graph g() {
      input x: f32[2, 256, 14, 14](layout=nhwc)
      param w: f32[256, 256, 3, 3]
      output y = conv(x, w, pad=1) |> silu
    }""")
    cuda, inputs = cupy.cuda.runtime, inputs_for(plan)
    before = cuda.deviceGetLimit(cuda.cudaLimitStackSize)
    assert_like_the_cpu(plan, inputs, runtime.execute(plan, inputs, "cuda", tune=tune, backends=["cudnn"]))
    assert cuda.deviceGetLimit(cuda.cudaLimitStackSize) <= max(before, 4096)


def test_tf32_only_when_allowed():
    plan = compiled(FLOAT)
    expected = runtime.execute(plan, inputs := inputs_for(plan), device="cpu")["y"]
    errors = {}
    for allowed in (False, True):
        y = runtime.execute(plan, inputs, "cuda", tune=False, backends=["cudnn"], allow_tf32=allowed)["y"]
        errors[allowed] = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    assert errors[False] < 2e-6
    assert 2e-5 < errors[True] < 2e-3


@pytest.mark.parametrize("allowed", [False, True])
@pytest.mark.parametrize("dtype", ["f32", "f16"])
def test_no_matmul_engine_that_is_tried_hides_tf32_or_overruns(dtype, allowed):
    plan = compiled(f"""opgraph 1
    graph g() {{
      input a: f32[8, 64, 32]
      input b: f32[8, 32, 16]
      output y = matmul(a, b) |> cast({dtype})
    }}""")
    engine = runtime.Engine(plan, "cuda", allow_tf32=allowed)
    assert not [
        why for _, why in engine.explain()[0].passed_over if "is wrong" in why or "past the end" in why
    ]
    inputs = inputs_for(plan)
    expected = inputs["a"].astype(np.float64) @ inputs["b"]
    error = np.linalg.norm(engine(inputs)["y"] - expected) / np.linalg.norm(expected)
    assert error < (2e-3 if allowed or dtype == "f16" else 2e-6)


GRADIENT = """opgraph 1
graph g() {
  input dy: f32[32, 16, 28, 28](layout=nhwc)
  input x: f32[32, 16, 28, 28](layout=nhwc)
  output dw = conv_weight_grad(dy, x, shape=[16, 16, 3, 3], pad=1)
}"""


def timed_by(engine):
    (placement,) = engine.explain()
    slower = {name for name, why in placement.passed_over if why.startswith("it took")}
    return {f"{placement.backend} {placement.kernel}", *slower}


@pytest.mark.parametrize("jobs", [1, 2, 5])
def test_deterministic_bars_engines_and_repeats_its_bytes(jobs, monkeypatch):
    monkeypatch.setenv("OPGRAPH_JOBS", str(jobs))
    plan = compiled(GRADIENT)
    free, strict = (
        runtime.Engine(plan, "cuda", backends=["cudnn"], max_plans=0, deterministic=d) for d in (False, True)
    )
    barred = timed_by(free) - timed_by(strict)
    assert timed_by(strict) < timed_by(free)
    assert all("NONDETERMINISTIC" in dict(strict.explain()[0].passed_over)[name] for name in barred)
    inputs = inputs_for(plan)
    assert len({strict(inputs)["dw"].tobytes() for _ in range(10)}) == 1


def test_the_workspace_limit():
    plan = compiled(GRADIENT)
    engine = runtime.Engine(plan, "cuda", max_workspace=0, allow_tf32=True)
    assert "it needs more workspace than 0 bytes" in dict(engine.explain()[0].passed_over).values()
    expected = runtime.execute(plan, inputs := inputs_for(plan), device="cpu")["dw"]
    assert np.linalg.norm(engine(inputs)["dw"] - expected) < 2e-3 * np.linalg.norm(expected)


def test_with_little_memory_plans_with_no_workspace_are_taken(monkeypatch):
    from runtime.gpu.device import driver

    plan = compiled(GRADIENT)
    reserve = driver.reserve

    def scarce(nbytes):
        if nbytes > 4 * 32 * 16 * 28 * 28 + 8192:  # anything larger than an input
            raise driver.OutOfMemory(nbytes, 0)
        return reserve(nbytes)

    monkeypatch.setattr(driver, "reserve", scarce)
    engine = runtime.Engine(plan, "cuda", backends=["cudnn"], allow_tf32=True, max_plans=0)
    assert "there is too little free memory for it" in dict(engine.explain()[0].passed_over).values()
    expected = runtime.execute(plan, inputs := inputs_for(plan), device="cpu")["dw"]
    assert np.linalg.norm(engine(inputs)["dw"] - expected) < 2e-3 * np.linalg.norm(expected)


def test_identical_steps_share_a_plan_and_the_disk_keeps_it(builds, empty_cache):
    from runtime.gpu.device import driver

    text = CONV.replace("output y =", "param v: i8[32, 32, 3, 3](scale=0.003)\n  output y =")
    text = text.replace(
        "\n}", "\n  output z = conv(x, v, pad=1) |> bias(b) |> relu |> requantize(scale=0.3)\n}"
    )
    runtime.Engine(compiled(text), "cuda", tune=False, backends=["cudnn"])
    assert len(builds) == 1
    kinds = sorted(path.name.split("-")[0] for path in empty_cache.iterdir())
    (choice,) = (json.loads(path.read_bytes()[32:]) for path in empty_cache.glob("choice-*"))
    fenced = choice["workspace"] > 0 and driver.current_target().capability >= 90
    assert kinds == ["choice", *["cubin"] * fenced, "cudnn"]
    plan = compiled(text)
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])
    assert len(builds) == 1
    assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))


def test_a_plan_file_carries_its_plans_but_not_to_another_gpu(builds, tmp_path, monkeypatch):
    from runtime.gpu.device import driver

    plan = compiled(CONV)
    runtime.Engine(plan, "cuda", tune=False, backends=["cudnn"])
    plan.save(tmp_path / "one.ogp")
    monkeypatch.setenv("OPGRAPH_CACHE", str(tmp_path / "second"))
    engine = runtime.Engine(tmp_path / "one.ogp", "cuda", tune=False, backends=["cudnn"])
    assert len(builds) == 1
    assert_as_on_cpu(plan, inputs := inputs_for(plan), engine(inputs))
    other = replace(driver.current_target(), name="another GPU")
    monkeypatch.setattr(driver, "current_target", lambda: other)
    engine = runtime.Engine(tmp_path / "one.ogp", "cuda", tune=False, backends=["cudnn"])
    assert len(builds) == 2
    assert_as_on_cpu(plan, inputs, engine(inputs))


def test_compile_finalizes_a_json_graph_and_execute_runs_it(tmp_path, cupy):
    source, saved = resources.path("graphs/conv_pool.json"), tmp_path / "g.ogp"
    subprocess.run(
        [sys.executable, "-m", "opgraph", "compile", source, "-o", saved, "--backend", "cudnn"], check=True
    )
    plan = opgraph.load(saved)
    assert any(key.startswith("cudnn-") for key in plan.cache)
    inputs = inputs_for(plan)
    on_gpu = {name: cupy.asarray(array) for name, array in inputs.items()}
    assert_as_on_cpu(plan, inputs, runtime.execute(saved, on_gpu, "cuda", tune=False, backends=["cudnn"]))
