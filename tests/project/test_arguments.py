"""Whatever a public function is given, only opgraph.Error comes out."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import opgraph
import runtime
from opgraph import onnx
from runtime.ray_data import Predictor, read_photos

pytest.importorskip("onnx")

TEXT = """opgraph 1
graph g(N=2) {
  input x: f32[N, 2]
  param w: f32[1, 2] = [1, 2]
  output y = linear(x, w)
}"""
X = {"x": np.float32([[1, 2], [3, 4]])}
GRAPH = opgraph.parse(TEXT)
PLAN = opgraph.compile(GRAPH)
ENGINE = runtime.Engine(PLAN, "cpu")
ODD = [
    None,
    3,
    1.5,
    True,
    "",
    "a\0b",
    b"g.og",
    [],
    [1],
    {},
    {1: 2},
    {"N": "2"},
    object(),
    np.ones((3, 3)),
    GRAPH,
    PLAN,
]
OPTIONS = dict.fromkeys(["tune", "allow_tf32", "deterministic", "hopper"], False) | {
    "device": "cpu",
    "backends": None,
    "max_plans": 1,
    "max_workspace": None,
}
RECIPE = dict.fromkeys(["symmetric", "balance", "bias_correction"], False) | {
    "dtype": "i8",
    "ranges": "percentile",
    "percentile": 99,
    "f16": (),
}
BINDING = {"weights": None, "dims": None}

# Each function, with arguments that it takes.
CALLS = {
    "read": (opgraph.read, {"path": "g.og"}),
    "parse": (opgraph.parse, {"text": TEXT, "file": "g.og"}),
    "compile": (opgraph.compile, {"source": "g.og", **BINDING}),
    "compile a plan": (opgraph.compile, {"source": "g.ogp", **BINDING}),
    "load": (opgraph.load, {"path": "g.ogp", "gpu_code": True}),
    "Plan.save": (PLAN.save, {"path": "g.ogp"}),
    "quantize": (
        opgraph.quantize,
        {"source": GRAPH, "data": X, "limit": 2, "device": "cpu", **BINDING, **RECIPE},
    ),
    "Quantized.save": (opgraph.Quantized(PLAN.graph, (), 0).save, {"path": "q.og"}),
    "onnx.read": (onnx.read, {"path": "g.onnx", **BINDING}),
    "onnx.from_model": (onnx.from_model, {"model": onnx.to_model(GRAPH), **BINDING}),
    "onnx.tidy": (onnx.tidy, {"graph": PLAN.graph}),
    "onnx.to_model": (onnx.to_model, {"graph": GRAPH, "weights": None}),
    "onnx.write": (onnx.write, {"graph": GRAPH, "path": "g.onnx", "weights": None}),
    "Engine": (runtime.Engine, {"plan": PLAN, "progress": None, **OPTIONS}),
    "engine": (ENGINE, {"inputs": X, "out": None, "stream": None}),
    "engine.map": (lambda batches: list(ENGINE.map(batches)), {"batches": [X]}),
    "execute": (runtime.execute, {"plan": PLAN, "inputs": X, "out": None, "stream": None, **OPTIONS}),
    "Predictor": (Predictor, {"plan": PLAN, "device": "cpu"}),
    "predictor": (Predictor(PLAN, "cpu"), {"batch": X}),
}


@pytest.mark.parametrize("name", CALLS)
def test_an_argument_of_the_wrong_kind(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("g.og").write_text(TEXT)
    PLAN.save("g.ogp")
    onnx.write(GRAPH, "g.onnx")
    function, arguments = CALLS[name]
    function(**arguments)
    refused, escaped = set(), []
    for key in arguments:
        for value in ODD:
            try:
                function(**arguments | {key: value})
            except opgraph.Error:
                refused.add(key)
            except Exception as error:
                escaped.append(f"{key}={value!r:.30}: {error!r}")
    assert not escaped, "\n".join(escaped)
    assert refused == arguments.keys() - {"file"}


@pytest.mark.parametrize(("folder", "plan"), [(None, PLAN), (".", None), (".", "g.og")])
def test_read_photos_takes_a_path_and_a_plan(folder, plan):
    with pytest.raises(opgraph.Error, match=r"a path must be|takes a Plan"):
        read_photos(folder, plan)


@pytest.mark.parametrize("save", [PLAN.save, lambda path: onnx.write(GRAPH, path)], ids=["plan", "onnx"])
def test_nothing_is_saved_under_the_suffix_of_another_kind_of_file(save, tmp_path):
    (weights := tmp_path / "w.npz").write_bytes(b"weights")
    with pytest.raises(opgraph.Error, match=r"w\.npz: a \w+ is \w+ to an \.o"):
        save(weights)
    assert weights.read_bytes() == b"weights"


def test_pickling_an_engine_says_what_to_send_instead():
    with pytest.raises(opgraph.Error, match="send its plan"):
        pickle.dumps(ENGINE)
