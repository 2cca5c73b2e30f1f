"""The commands, as a user calls them."""

import json
import logging
import os
import signal
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner
from commands import call, child_environment, report
from PIL import Image
from safetensors import safe_open

import opgraph
import runtime
from opgraph.cli import main, terminal
from opgraph.weights import random_weights, read_arrays, write_arrays
from runtime.options import Placement

AFFINE = """opgraph 1
graph affine(N=2) {
  input x: f32[N, 2]
  param w: f32[3, 2]
  output y = linear(x, w) |> relu
}
"""
W = np.float32([[1, 0], [0, 1], [1, -1]])
X = np.float32([[1, 2], [4, 3], [-1, 5]])
Y = [[1, 2, 0], [4, 3, 1], [0, 5, 0]]
# The best class is the photo's strongest colour.
COLOURS = """opgraph 1
graph colours(N=2) {
  input image: u8[N, 3, 8, 8](layout=nhwc)
  param w: f32[3, 3, 1, 1] = [1, 0, 0, 0, 1, 0, 0, 0, 1]
  param v: f32[3, 3] = [1, 0, 0, 0, 1, 0, 0, 0, 1]
  output scores = image |> div(255) |> conv(w) |> relu |> global_avg_pool |> flatten |> linear(v)
}
"""
STRONGEST = [0, 2, 1, 1, 0]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("affine.og").write_text(AFFINE)
    Path("colours.og").write_text(COLOURS)
    np.savez("w.npz", w=W)
    np.save("x.npy", X)
    Path("photos").mkdir()
    for index, channel in enumerate(STRONGEST):
        colour = tuple(255 if c == channel else 51 for c in range(3))
        Image.new("RGB", (8 + 3 * index, 8), colour).save(f"photos/{index}.png")


def process(line, **options):
    environment = child_environment(**options.pop("env", {}))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": environment} | options
    return subprocess.Popen([sys.executable, "-m", "opgraph", *line.split()], **pipes)


def test_check_reports_every_error_of_every_file():
    Path("bad.og").write_text(AFFINE.replace("linear(x, w) |> relu", "linear(x, ww) |> rellu"))
    result = call("check bad.og affine.og gone.og", 1)
    assert result.stdout == "affine.og: ok, 2 ops and 1 param\n"
    assert "bad.og:5:24: unknown value ww" in result.stderr and "did you mean relu?" in result.stderr
    assert "gone.og: cannot read" in result.stderr
    bad, good = report("check bad.og affine.og", 1)["files"]
    assert [(e["line"], e["hint"]) for e in bad["errors"]] == [
        (5, "did you mean w?"),
        (5, "did you mean relu?"),
    ]
    assert good == {"file": "affine.og", "ok": True, "errors": []}


def test_check_reads_weights_that_are_given_or_named():
    np.savez("turned.npz", w=W.T)
    Path("named.og").write_text(AFFINE.replace("(N=2)", '(N=2) weights "turned.npz"'))
    call("check affine.og --weights w.npz")
    for line in ("check affine.og --weights turned.npz", "check named.og"):
        assert "declared as [3, 2] but its weights are [2, 3]" in call(line, 1).stderr


def test_fmt_prints_converts_and_rewrites():
    tidy = call("fmt affine.og").stdout
    Path("affine.json").write_text(call("fmt affine.og --to json").stdout)
    assert opgraph.parse(call("fmt affine.json --to og").stdout) == opgraph.parse(AFFINE)
    Path("messy.og").write_text(AFFINE.replace("  ", "\t").replace(" |> ", "|>"))
    assert call("fmt -w messy.og").stdout == ""
    assert Path("messy.og").read_text() == tidy
    call("fmt -w messy.og --to json", 2)
    call("fmt -w graphs/mlp.og", 1)  # a shipped example is not the user's to rewrite


@pytest.mark.parametrize(
    "command", ["fmt named.ogp", "fmt named.ogp --to json", "compile named.og --emit ir"]
)
def test_a_graph_after_the_passes_does_not_name_the_weights_from_before_them(command):
    Path("named.og").write_text(AFFINE.replace("(N=2)", '(N=2) weights "w.npz"'))
    call("compile named.og -o named.ogp --device cpu")
    result = call(command)
    assert opgraph.parse(result.stdout).weights is None and "need not fit" in result.stderr


@pytest.mark.parametrize("command", ["check", "compile", "run --random --device cpu"])
def test_a_weights_file_that_the_graph_names_is_missed_by_name(command):
    Path("named.og").write_text(AFFINE.replace("(N=2)", '(N=2) weights "gone.npz"'))
    assert "gone.npz, which the graph names" in call(f"{command} named.og").stderr
    assert "gone.npz" not in call(f"{command} named.og --weights w.npz").stderr


def test_compile_with_no_weights_prints_but_does_not_save():
    result = call("compile affine.og")
    assert result.stdout.splitlines() == ["y: f32[N, 3] = linear + relu", "affine: 1 step"]
    assert "no weights for w: random values stand in" in result.stderr
    assert "has no weights" in call("compile affine.og -o affine.ogp", 1).stderr
    assert not Path("affine.ogp").exists()


def test_a_saved_plan_serves_every_command(device):
    compiled = report(f"compile affine.og --weights w.npz --dim N=3 -o a.ogp --device {device}")
    assert [(step["ops"], step["shape"]) for step in compiled["steps"]] == [(["linear", "relu"], [3, 3])]
    assert (compiled["gpu"] is None) == (device == "cpu")
    os.remove("w.npz")
    on = f"--device {device} --no-tune"
    assert report(f"run a.ogp -i x.npy {on}")["outputs"]["y"]["values"] == Y
    assert report(f"verify a.ogp {on}")["ok"] and report("check a.ogp")["ok"]
    assert report(f"bench a.ogp --repeats 2 {on}")["batch"] == 3
    assert report(f"explain a.ogp {on}")["steps"][0]["kernels"][0]["steps"] == ["y"]
    assert "linear(x, w)" in call("fmt a.ogp").stdout
    assert report("quantize a.ogp --data x.npy -o q.og --device cpu")["int8"] == ["y"]


@pytest.mark.parametrize(
    ("emit", "text"), [("ir", "|> relu"), ("plan", "s = linear(x, w)"), ("cudnn", "matmul")]
)
def test_compile_emits(emit, text):
    assert text in call(f"compile affine.og --emit {emit}").stdout


@pytest.mark.parametrize(
    "given", ["x=x.npy", "x.npy", "named.npz", "x=unnamed.npz", "odd.npy", "x.safetensors"]
)
def test_run_takes_arrays_as_people_save_them(given):
    np.savez_compressed("named.npz", x=X, labels=[1, 2, 3])
    np.savez("unnamed.npz", X)
    np.save("odd.npy", np.asfortranarray(X.astype(">f8")))
    write_arrays("x.safetensors", {"x": X})
    assert call(f"run affine.og --weights w.npz --input {given} -o out.npz").stdout == "y: f32[3, 3]\n"
    assert np.load("out.npz")["y"].tolist() == Y


def test_run_prints_values_and_ranks_real_ones():
    assert "[4. 3. 1.]" in call("run affine.og --weights w.npz -i x.npy").stdout
    Path("grid.og").write_text(AFFINE.replace("|> relu", "|> quantize(scale=[1, 0.125, 1], axis=1)"))
    rows = call("run grid.og --weights w.npz -i x.npy --top 2").stdout.splitlines()
    assert rows[:2] == ["0  1 (2)  0 (1)", "1  0 (4)  1 (3)"]


def test_random_fills_only_what_is_missing_and_follows_the_seed():
    assert report("run affine.og --weights w.npz -i x.npy --random")["outputs"]["y"]["values"] == Y
    first, again, other = (report(f"run affine.og --random --seed {seed}") for seed in (1, 1, 2))
    assert first == again != other
    assert report("run affine.og --random --dim N=5")["outputs"]["y"]["shape"] == [5, 3]


@pytest.mark.parametrize("size", ["N=1", "N=2", "N=5", "N=8", "fixed"])
def test_run_classifies_a_folder_at_any_batch_size(size, device):
    Path("fixed.og").write_text(COLOURS.replace("[N,", "[2,"))
    graph = "fixed.og" if size == "fixed" else f"colours.og --dim {size}"
    top = report(f"run {graph} -i photos --top 1 -o out.npz --device {device} --no-tune")["top"]
    assert [(row["sample"], *row["classes"]) for row in top] == [
        (f"{i}.png", c) for i, c in enumerate(STRONGEST)
    ]
    np.testing.assert_allclose(np.load("out.npz")["scores"], 0.2 + 0.8 * np.eye(3)[STRONGEST], rtol=1e-5)


def test_an_array_beside_photos_is_cut_into_the_same_batches():
    Path("two.og").write_text(
        COLOURS.replace("  param w", "  input gain: f32[N, 1]\n  param w").replace("(v)", "(v) |> mul(gain)")
    )
    np.save("gain.npy", np.arange(1.0, 6)[:, None])
    top = report("run two.og -i image=photos -i gain=gain.npy --top 1")["top"]
    assert [row["scores"][0] for row in top] == pytest.approx([1, 2, 3, 4, 5])
    assert (
        "has 5 samples but gain has shape [3, 2]"
        in call("run two.og -i image=photos -i gain=x.npy", 1).stderr
    )
    assert (
        report("quantize two.og --data image=photos --data gain=gain.npy --limit 3 -o q.og")["samples"] == 3
    )
    assert "say which input" in call("run two.og -i photos", 2).stderr


def test_a_shipped_example_runs_from_anywhere_unless_the_user_has_that_file():
    np.save("points.npy", [[0.25, 0.25], [1, 1]])
    assert [row["classes"] for row in report("run graphs/mlp.og -i points.npy --top 1")["top"]] == [[0], [1]]
    assert "did you mean graphs/mlp.og?" in call("run graphs/mpl.og", 1).stderr
    Path("graphs").mkdir()
    Path("graphs/mlp.og").write_text(AFFINE)
    assert report("compile graphs/mlp.og")["graph"] == "affine"


def test_json_stays_json_when_a_result_is_not_finite():
    Path("div.og").write_text(AFFINE.replace("|> relu", "|> relu |> div(0)"))
    values = report("run div.og --weights w.npz -i x.npy")["outputs"]["y"]["values"]
    assert values[0] == ["Infinity", "Infinity", "NaN"]


@pytest.mark.parametrize("target", ["q.og", "q.json"])
def test_quantize_writes_a_graph_that_runs_from_its_own_folder(target, device):
    Path("out").mkdir()
    result = call(f"quantize colours.og --data photos -o out/{target} --device {device}")
    assert "2 of 2 convs and matmuls in int8, calibrated on 5 samples" in result.stdout
    assert read_arrays("out/q.safetensors")["w"].dtype == np.int8
    os.rename("out", "moved")
    top = report(f"run moved/{target} -i photos --top 1 --device cpu")["top"]
    assert [row["classes"][0] for row in top] == STRONGEST
    assert [row["scores"][0] for row in top] == pytest.approx([1] * 5, abs=0.01)


@pytest.mark.parametrize("batch", ["N", "2"])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_quantize_reads_the_first_samples_of_an_npz_and_its_short_last_batch(save, batch):
    Path("affine.og").write_text(AFFINE.replace("[N,", f"[{batch},"))
    x = np.ones((6, 2))
    x[4], x[5] = 2.55, 1000
    save("data.npz", x=x)
    assert report("quantize affine.og --weights w.npz --data data.npz --limit 5 -o q.og")["samples"] == 5
    assert "quantize(x, scale=0.01, zero_point=-128)" in Path("q.og").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "quantize affine.og --weights w.npz --data x.npy -o affine.og",
        "quantize affine.og --weights w.safetensors --data x.npy -o w.og",
        "run affine.og --weights w.npz -i x.npy -o w.npz",
        "run affine.og --weights w.npz -i x=x.npz -o x.npz",
        "run named.og -i x.npy -o w.npz",
        "run named.og -i n=3.npz -o n=3.npz",
    ],
)
def test_no_command_writes_over_what_it_reads(line):
    write_arrays("w.safetensors", {"w": W})
    np.savez("x.npz", x=X)
    np.savez("n=3.npz", x=X)
    Path("named.og").write_text(AFFINE.replace("(N=2)", '(N=2) weights "w.npz"'))
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert "would be lost" in call(line, 1).stderr
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == before


def test_verify_passes_a_right_plan_and_fails_one_with_a_wrong_constant(device):
    graph = opgraph.parse(
        AFFINE.replace("|> relu", "|> mul(w2) |> quantize(scale=0.05)").replace(
            "  output", "  param w2: f32[3]\n  output"
        )
    )
    plan = opgraph.compile(graph, random_weights(graph), {"N": 64})
    plan.save("right.ogp")
    assert call(f"verify right.ogp --device {device} --no-tune").stdout.endswith("1 step: ok\n")
    (name,) = (operand.tensor for operand in plan.steps[0].operands)
    replace(plan, constants={**plan.constants, name: plan.constants[name] * np.float32(1.05)}).save(
        "wrong.ogp"
    )
    assert call(f"verify wrong.ogp --device {device} --no-tune", 1).stdout.endswith("WRONG, first at y\n")


def test_bench_reports_the_median_and_its_throughput(monkeypatch):
    monkeypatch.setattr("runtime.timing.latencies", lambda engine, inputs, repeats: [0.004, 0.001, 0.002])
    text = call("bench affine.og --dim N=8 --repeats 3 --device cpu").stdout
    assert "2 ms (median of 3; best 1 ms" in text and "4,000 samples/s at batch 8" in text


class Recorded(runtime.Engine):
    """Runs on the CPU, but answers as a GPU's engine would."""

    options = None
    error = 0

    def __init__(self, plan, progress, **options):
        super().__init__(plan, "cpu")
        if options["device"] != "cpu":
            Recorded.options, self.device, self.device_name = options, "cuda", "Some GPU"
            plan.cache["built"] = b"kernels"

    def __call__(self, inputs):
        outputs = super().__call__(inputs)
        if self.device == "cuda" and len(outputs) < len(self.plan.steps):
            outputs["logits"] += self.error
        return outputs

    def explain(self):
        steps = tuple(step.result for step in self.plan.steps)
        return [Placement(steps, "cuda", "fused", 12.5, (("cudnn engine 4", "slower"),))]


@pytest.fixture
def pretend_gpu(monkeypatch):
    monkeypatch.setattr(runtime, "Engine", Recorded)


def test_engine_options_reach_the_engine(pretend_gpu):
    flags = "--backend cudnn --backend cuda --no-tune --allow-tf32 --deterministic --no-hopper --max-plans 3"
    call(f"run affine.og --random --device cuda {flags} --max-workspace 1.5MiB")
    assert Recorded.options == {
        "device": "cuda",
        "backends": ["cudnn", "cuda"],
        "tune": False,
        "allow_tf32": True,
        "deterministic": True,
        "max_plans": 3,
        "max_workspace": 3 * 2**19,
        "hopper": False,
    }


@pytest.mark.parametrize(("flag", "word"), [("", "finalized"), ("--tune", "tuned")])
def test_compile_on_a_gpu_saves_what_was_built(pretend_gpu, flag, word):
    assert f"{word} for Some GPU" in call(f"compile graphs/mlp.og -o mlp.ogp {flag}").stdout
    assert Recorded.options["tune"] == bool(flag)
    assert opgraph.load("mlp.ogp").cache == {"built": b"kernels"}


@pytest.mark.parametrize("command", ["compile", "run --random", "bench", "profile", "explain", "verify"])
def test_no_gpu_code_keeps_a_plans_code_from_the_engine(command, monkeypatch):
    def engine(plan, **_):
        raise opgraph.Error(f"given {plan.cache}")

    replace(opgraph.compile("affine.og", "w.npz"), cache={"cubin": b"code"}).save("p.ogp")
    monkeypatch.setattr(runtime, "Engine", engine)
    assert call(f"{command} p.ogp", 1).stderr == "given {'cubin': b'code'}\n"
    assert call(f"{command} p.ogp --no-gpu-code", 1).stderr == "given {}\n"


def test_the_code_in_a_plan_to_verify_against_never_reaches_an_engine(monkeypatch):
    caches, engine = [], runtime.Engine
    monkeypatch.setattr(
        runtime, "Engine", lambda p, *a, **k: caches.append(dict(p.cache)) or engine(p, *a, **k)
    )
    replace(opgraph.compile("affine.og", "w.npz"), cache={"cubin": b"code"}).save("p.ogp")
    call("verify p.ogp --against p.ogp -i x.npy --no-gpu-code --device cpu")
    assert len(caches) > 1 and not any(caches)


def test_verify_on_a_gpu_holds_the_whole_plan_to_the_cpus_bytes(pretend_gpu, monkeypatch):
    assert "output logits   the CPU's bytes" in call("verify graphs/mlp.og").stdout
    monkeypatch.setattr(Recorded, "error", 0.5)
    assert "8 of 8 differ from the CPU's, by at most 0.5: WRONG" in call("verify graphs/mlp.og", 1).stdout


def test_explain_gives_cuts_kernels_and_what_was_passed_over(pretend_gpu):
    first, second, *_ = call("explain graphs/mlp.og").stdout.split("\n\n")
    assert first.splitlines() == [
        "q: i8[N, 2] = quantize",
        "  reads        points",
        "  ends because it is rounded to i8",
        "  runs on      cuda: fused, 12.5 µs, with hidden, logits, chances",
        "  rejected     cudnn engine 4: slower",
    ]
    assert second.endswith("runs in      the kernel of q")


FAULTS = [
    ("run affine.og -i x.npy", 1, "no weights are given for w"),
    ("run affine.og --weights w.npz", 1, "no values for input x: f32[N, 2]"),
    ("run affine.og --weights gone.npz --random", 1, "gone.npz: cannot read"),
    ("run affine.og --random -i xx=x.npy", 1, "did you mean x?"),
    ("run affine.og --random -i gone.npy", 1, "gone.npy: no such file"),
    ("run affine.og --random -i photos", 1, "takes no photos"),
    ("run affine.og --random -i wide.npy", 1, "input x has shape [2, 3] but must be [N, 2]"),
    ("run affine.og --random -i scalar.npy", 1, "input x has shape [] but must be [N, 2]"),
    ("run affine.og --random -i words.npy", 1, "input x is f32, but is given str"),
    ("run affine.og --random -i objects.npy", 1, "objects.npy: is not a whole .npy file of numbers"),
    ("run affine.og --random -i cut.npy", 1, "cut.npy: is not a whole .npy file"),
    ("run affine.og --random -i other.npz", 1, "has no array named x"),
    ("run affine.og --random -i colours.og", 1, "is not a .safetensors or .npz file"),
    ("run affine.og --random -i x.npy -i x=x.npy", 2, "given twice"),
    ("run colours.og -i large.npy", 1, "holds 300, which is outside u8's range"),
    ("run colours.og -i x.npy", 1, "input image is u8, but is given float32"),
    ("run graphs/conv_pool.og --random --top 1", 1, "--top needs an output of shape [samples, classes]"),
    ("run affine.og --random --dim M=2", 1, "no named size M"),
    ("run affine.og --random --dim N=two", 2, "such as N=32"),
    ("run affine.og --random --dim N=999999999999999", 1, "above the limit of 2^40 elements"),
    ("run affine.og --random --top 0", 2, "--top"),
    ("run affine.og --random --max-workspace lots", 2, "such as 4096"),
    ("run affine.og --random -o out.txt", 2, "must end in .npz"),
    ("run affine.og --random -o gone/out.npz", 1, "there is no folder gone"),
    ("run model.onnx", 1, "cannot read"),
    ("run x.npy", 1, "x.npy"),
    ("bench affine.og --weights other.npz", 1, "the weights lack w"),
    ("compile gone.ogp", 1, "gone.ogp: cannot read"),
    ("quantize affine.og --weights w.npz -o q.og", 2, "--data"),
    ("quantize affine.og --weights w.npz --data x.npy -o .", 2, "must end in .og"),
    ("quantize affine.og --weights w.npz --data wide.npy -o q.og", 1, "must be [N, 2]"),
    ("quantize affine.og --weights w.npz --data empty.npy -o q.og", 1, "the data is empty"),
    ("quantize graphs/mlp.og --data x.npy -o q.og", 1, "no float conv"),
    ("frobnicate", 2, "No such command"),
]


@pytest.mark.parametrize(("line", "status", "message"), FAULTS, ids=[line for line, *_ in FAULTS])
def test_a_fault_gets_a_message_and_its_status(line, status, message):
    arrays = {"wide": X.T, "scalar": 1.0, "words": ["a"], "objects": [None], "large": [300], "empty": X[:0]}
    for name, array in arrays.items():
        np.save(f"{name}.npy", array)
    np.savez("other.npz", a=X, b=X)
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-4])
    result = call(line, status)
    assert message in result.stderr and not result.stdout


def test_names_cannot_drive_the_terminal():
    Path("odd.og").write_text(AFFINE.replace("output y", r'output "[red]\u001b[2Jy"'))
    for command in ("compile", "explain", "verify", "run --random"):
        assert r"[red]\x1b[2Jy" in call(f"{command} odd.og --device cpu").stdout


@pytest.mark.parametrize(
    "command",
    [
        *("check", "fmt", "fmt --to json", "draw", "compile --emit ir", "compile --emit plan"),
        *("compile --emit cudnn", "compile --json", "run --random --top 1", "run", "explain", "verify"),
        *("bench --repeats 1", "profile --repeats 1", "run --random --dim M=1"),
    ],
)
def test_no_command_prints_a_control_character(command):
    text = AFFINE.replace("affine", '"g@"').replace(" x:", ' "x@":').replace(" w:", ' "w@":')
    text = text.replace("y = linear(x, w) |> relu", '"y@" = linear("x@", "w@") |> relu  # \x1b[2J\x07')
    Path("odd.og").write_text(text.replace("@", "\\u001b[2J\x9b\u202e"), encoding="utf-8")
    result = CliRunner().invoke(main, [*command.split(), "odd.og"], color=True)
    assert result.exit_code == (command in ("run", "run --random --dim M=1")), result.output
    assert result.output.replace("\n", "").isprintable()


def test_running_out_of_memory_suggests_a_smaller_batch(monkeypatch):
    monkeypatch.setattr(opgraph, "read", lambda _: bytes(2**62), raising=False)
    assert "out of memory: \nhint: a smaller batch" in call("run affine.og --random", 1).stderr


def test_an_unforeseen_fault_shows_its_traceback_only_when_verbose(monkeypatch):
    monkeypatch.setattr("opgraph.syntax.read_text", lambda path: 1 / 0)
    for line, verbose in [("fmt affine.og", False), ("-v fmt affine.og", True), ("fmt affine.og -v", True)]:
        result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
        assert result.exit_code == 1 and "ZeroDivisionError" in result.stderr
        assert ("Traceback" in result.stderr) == verbose
    assert not logging.getLogger("opgraph").isEnabledFor(logging.DEBUG)


def test_a_progress_bar_shows_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    with terminal.progress("calibrating") as advance:
        advance(3, 7)
    shown = capsys.readouterr()
    assert "calibrating" in shown.err and "3/7" in shown.err and not shown.out


def test_doctor_finds_versions_and_a_runtime_that_hides_ours():
    found = report("doctor")
    assert found["found"]["numpy"] == np.__version__ and found["problems"] == []
    Path("runtime.py").write_text("")
    assert "runtime.py hides opgraph's runtime package" in call("doctor", 1).stdout
    for line in ("doctor", "run graphs/mlp.og --random", "quantize colours.og --data photos -o q.og"):
        child = process(line, stderr=subprocess.STDOUT)
        assert b"runtime.py hides opgraph's runtime package" in child.communicate()[0]
        assert child.returncode == 1


def test_check_imports_nothing_heavy():
    child = process("check affine.og", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in child.communicate()[1].decode().splitlines()}
    assert child.returncode == 0 and "lark" in imported
    assert not imported & {"runtime", "rich", "jsonschema", "PIL", "cupy", "cudnn", "torch"}


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    child = process("compile graphs/mlp.og --emit plan", stdout=writer)
    os.close(writer)
    assert child.communicate()[1] == b""


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX pipes and signals")
def test_ctrl_c_is_quiet():
    os.mkfifo("slow.og")
    child = process("check slow.og", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    with open("slow.og", "w"):  # returns once the command is reading
        child.send_signal(signal.SIGINT)
    assert child.communicate() == (b"", b"") and child.returncode == 130


INTERRUPTED = """
import runpy, signal, sys

class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                if name != "numpy":
                    raise
            raise ImportError("what a C extension makes of Ctrl-C")

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupting())
sys.argv[1:] = ["check", "affine.og"]
"""


@pytest.mark.parametrize("module", ["opgraph.errors", "click", "numpy"])
@pytest.mark.parametrize(
    "start", ["from opgraph.cli import main; main()", "runpy.run_module('opgraph', run_name='__main__')"]
)
def test_ctrl_c_during_start_up_is_quiet(module, start):
    script = INTERRUPTED.format(module=module) + start
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, env=child_environment())
    assert (child.returncode, child.stdout, child.stderr) == (130, b"", b"")


@pytest.fixture
def spoiled():
    """Photos 1 and 4 cannot be read."""
    Path("photos/1.png").write_text("<html>")
    Path("photos/4.png").unlink()
    Path("photos/4.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))


@pytest.mark.parametrize("size", ["N=1", "N=2", "N=5", "N=8", "2", "5"])
def test_unreadable_photos_are_passed_over_and_the_rest_keep_their_rows(size, spoiled, device, caplog):
    text = COLOURS.replace("  param w", "  input gain: f32[N, 1]\n  param w").replace(
        "(v)", "(v) |> mul(gain)"
    )
    Path("two.og").write_text(text.replace("N=2", size) if "=" in size else text.replace("[N,", f"[{size},"))
    np.save("gain.npy", np.arange(1.0, 6)[:, None])
    line = f"run two.og -i image=photos -i gain=gain.npy --top 1 --device {device} --no-tune"
    found, names = report(line, 1), ["0.png", "2.png", "3.png"]
    assert (found["photos"], found["passed_over"]) == (names, ["1.png", "4.HEIC"])
    assert found["outputs"]["scores"]["shape"] == [3, 3]
    rows = [(row["sample"], *row["classes"], round(*row["scores"], 3)) for row in found["top"]]
    assert rows == [("0.png", 0, 1), ("2.png", 1, 3), ("3.png", 1, 4)]
    assert "1.png: cannot read" in caplog.messages[0] and "4.HEIC: is a HEIC photo" in caplog.messages[1]

    assert "skipped 2 photos" in call(f"{line} -o out.npz", 1).stderr
    assert np.load("out.npz")["photos"].tolist() == names
    assert np.load("out.npz")["scores"].max(1).tolist() == pytest.approx([1, 3, 4])
    call(f"{line} -o out.safetensors", 1)
    with safe_open("out.safetensors", "numpy") as file:
        assert json.loads(file.metadata()["photos"]) == names


def test_the_other_commands_finish_without_an_unreadable_photo(spoiled, caplog):
    assert report("quantize colours.og --data photos -o q.og --device cpu", 1)["samples"] == 3
    assert len(caplog.messages) == 2  # though calibration reads the folder several times
    assert opgraph.quantize("colours.og", "photos", device="cpu").samples == 3
    assert report("verify q.og -i photos --device cpu", 1)["ok"]
    assert report("bench q.og -i photos --repeats 1 --device cpu", 1)["batch"] == 2
    assert "is a HEIC photo" in call("run q.og -i photos/4.HEIC", 1).stderr
    for number in (0, 2, 3):
        Path(f"photos/{number}.png").write_bytes(b"")
    assert "none of the 5 photos can be read" in call("run q.og -i photos -o out.npz", 1).stderr
    assert not Path("out.npz").exists()


@pytest.mark.parametrize(
    ("other", "shape"), [("relu(image)", [5, 3, 8, 8]), ("transpose(scores, [1, 0])", [3, 5])]
)
def test_top_keeps_no_output_of_earlier_batches(other, shape, monkeypatch):
    Path("more.og").write_text(COLOURS.replace("(v)", f"(v)\n  output other = {other}"))
    made, alive, run = [], [], runtime.Engine.__call__

    def watched(engine, inputs):
        alive.append(sum(array() is not None for array in made))
        outputs = {name: array.copy() for name, array in run(engine, inputs).items()}
        made.extend(map(weakref.ref, outputs.values()))
        return outputs

    monkeypatch.setattr(runtime.Engine, "__call__", watched)
    found = report("run more.og -i photos --top 1 --dim N=1 --device cpu")
    assert [row["classes"][0] for row in found["top"]] == STRONGEST
    assert found["outputs"]["other"]["shape"] == shape
    assert len(alive) == 5 and max(alive) <= 2


@pytest.mark.parametrize("file", ["x8.npy", "x8.npz"])
def test_inputs_of_an_unnamed_one_byte_type_are_not_guessed(file, caplog):
    save = np.save if file.endswith("npy") else np.savez
    save(file, X.astype(ml_dtypes.float8_e4m3fnuz))
    for line in (f"run affine.og -i {file}", f"quantize affine.og --data {file} -o q.og"):
        assert "type NumPy did not record" in call(f"{line} --weights w.npz", 1).stderr
    Path("f8.og").write_text(AFFINE.replace("x: f32[N, 2]", "x: f8[N, 2](scale=1)"))
    save(file, X.astype(ml_dtypes.float8_e4m3fn))
    assert report(f"run f8.og --weights w.npz -i {file}")["outputs"]["y"]["values"] == Y
    assert "read as float8_e4m3fn" in caplog.text
    save(file, X.astype(ml_dtypes.bfloat16))
    assert report(f"run affine.og --weights w.npz -i {file}")["outputs"]["y"]["values"] == Y
    assert report(f"quantize affine.og --weights w.npz --data {file} -o q.og")["samples"] == 3


@pytest.mark.parametrize("data", ["data", "image=data"])
def test_calibration_finds_arrays_in_subfolders_and_beside_a_picture(data, caplog):
    images = np.random.default_rng(0).integers(0, 256, (7, 8, 8, 3), np.uint8)
    Path("data/later").mkdir(parents=True)
    np.save("data/a.npy", images[:1])
    np.savez("data/later/b.npz", image=images[1:])
    assert report(f"quantize colours.og --data {data} -o q.og")["samples"] == 7 and not caplog.messages
    os.rename("photos/0.png", "data/preview.png")
    assert report(f"quantize colours.og --data {data} -o q.og")["samples"] == 7
    assert "skipped 1 of 3 files, such as data/preview.png" in caplog.text


def test_calibration_does_not_choose_between_photos_and_fewer_images_in_arrays():
    np.save("photos/cache.npy", np.zeros((2, 8, 8, 3), np.uint8))
    assert "as image=photos" in call("quantize colours.og --data photos -o q.og", 1).stderr
    assert report("quantize colours.og --data image=photos -o q.og")["samples"] == 5


def test_a_shard_is_not_written_over_and_a_change_to_it_is_seen():
    Path("index.json").write_text(json.dumps({"weight_map": {"w": "part.safetensors"}}))
    Path("named.og").write_text(AFFINE.replace("(N=2)", '(N=2) weights "index.json"'))
    for factor in (1, 2):
        write_arrays("part.safetensors", {"w": factor * W})
        assert np.array_equal(runtime.execute("named.og", {"x": X}, "cpu")["y"], factor * np.array(Y))
    assert "would be lost" in call("run named.og -i x.npy -o part.safetensors", 1).stderr
    assert np.array_equal(read_arrays("part.safetensors")["w"], 2 * W)
