"""Exported graphs give our results in ONNX Runtime, and come back as they left."""

from pathlib import Path

import float_problems
import numpy as np
import problems
import pytest
from onnx_models import assert_agree, by_onnxruntime, onnx, random_inputs, steps_of
from snippets import bound

import opgraph
import runtime
from opgraph.onnx import from_model, tidy, to_model
from opgraph.onnx.spellings import SPELLINGS
from opgraph.ops import OPS
from opgraph.syntax import to_text
from opgraph.weights import bind, random_weights

FOLDER = Path(__file__).parent.parent / "graphs"
SHIPPED = sorted(path.name for path in FOLDER.glob("*.og") if problems.FULL or "resnet" not in path.name)


def seeds(module, but=()):
    """Each family's first seed."""
    families = [(module.family_of(seed).__name__, seed) for seed in module.SEEDS]
    first = {name: seed for name, seed in reversed(families) if name not in but}
    return [pytest.param(seed, id=f"{name}-{seed}") for name, seed in first.items()]


def on_cpu(graph, inputs):
    return runtime.Engine(opgraph.compile(graph), "cpu")(inputs)


def exported(graph, inputs):
    """The model, and our results, once ONNX Runtime has given them too."""
    model, ours = to_model(graph), on_cpu(graph, inputs)
    onnx.checker.check_model(model, full_check=True)
    assert_agree(ours, by_onnxruntime(model, inputs))
    return model, ours


def test_every_op_has_a_spelling():
    assert SPELLINGS.keys() == {name for name, op in OPS.items() if op.fusion != "rounds"}


@pytest.mark.parametrize("seed", seeds(problems))
def test_a_random_quantized_graph(seed):
    problem = problems.quantized(seed)
    model, ours = exported(bind(opgraph.parse(problem.text), problem.weights), problem.inputs)
    assert_agree(on_cpu(from_model(model), problem.inputs), ours)


# The quantized problems have the gradients, whose oracle takes PyTorch many seconds to load.
@pytest.mark.parametrize("seed", seeds(float_problems, but=("input_grad", "weight_grad")))
def test_a_random_float_graph(seed):
    problem = float_problems.inexact(seed)
    model, ours = exported(bind(opgraph.parse(problem.text), problem.weights), problem.inputs)
    assert_agree(on_cpu(from_model(model), problem.inputs), ours)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_graph(name):
    text = (FOLDER / name).read_text("utf-8").replace("224, 224", "32, 32").replace("T=128", "T=4")
    graph = opgraph.parse(text)
    graph = bind(graph, random_weights(graph))
    inputs = random_inputs(to_model(graph))
    model, ours = exported(graph, inputs)
    back = from_model(model)
    assert_agree(on_cpu(back, inputs), ours)
    assert (back.dims, len(steps_of(back))) == (graph.dims, len(steps_of(graph)))


def test_a_quantized_graph_comes_back_as_it_was():
    body = """input image: u8[B, 3, 9, 9](scale=0.02, zero_point=128, layout=nhwc)

  param stem.weight_scale: f32[16]
  param stem.weight: i8[16, 3, 3, 3](scale=stem.weight_scale, axis=0)
  param stem.bias: f32[16]
  stem = conv(image, stem.weight, pad=1) |> bias(stem.bias) |> relu |> requantize(scale=0.05, zero_point=-128)
  pooled = max_pool(stem, window=3, stride=2)

  param y.weight: i8[16, 1, 1, 1](scale=0.01)
  output y: i8[B, 16, 4, 4](scale=0.1, layout=nhwc) = conv(pooled, y.weight, groups=16) |> add(pooled)
    |> requantize(scale=0.1)"""
    graph = bound(body, "B=3")
    model = to_model(graph)
    model, ours = exported(graph, inputs := random_inputs(model))
    assert {"stem", "pooled", "y/value"} <= {name for node in model.graph.node for name in node.output}
    back = tidy(from_model(model))
    assert to_text(back) == to_text(graph)
    assert on_cpu(back, inputs)["y"].tobytes() == ours["y"].tobytes()


@pytest.mark.parametrize(
    "body",
    [
        "output y = reshape(x, shape=[H, 3, 2*N, W])",
        "output y = max_pool(x, window=2) |> resize(size=[H, 2*W])",
        "output y = avg_pool(x, window=3, stride=2, pad=same)",
        "output y = requantize(x, scale=0.001, zero_point=5, dtype=i32) |> dequantize",
        "output x\noutput again = x",
        "y = relu(x)\nz = tanh(y)\noutput y = z\noutput z = y",
        "param c: f32[2] = [1, 2]\noutput p = c\noutput q = mul(2, 3)",
    ],
)
def test_at_other_sizes_than_the_defaults(body):
    graph = bound(f"input x: f32[2*N, 3, H, W]\n{body}", "N=1, H=8, W=8")
    exported(graph, {"x": np.random.default_rng(0).integers(-9, 9, (4, 3, 5, 6)).astype(np.float32)})


@pytest.mark.parametrize(
    "type", ["f32[2, 3, H, 8]", "u8[2, 3, H, 8]", "i8[2, 3, H, 8](scale=0.5, zero_point=3)"]
)
@pytest.mark.parametrize("op", ["max_pool(", "avg_pool(", "avg_pool(count_pad=true, "])
@pytest.mark.parametrize(
    "how", ["pad=[3, 0]", "pad=[[2, 3], [0, 1]], stride=[3, 2], ceil=true", "pad=same, stride=[7, 1]"]
)
def test_a_dilated_pool_with_more_padding_than_taps(type, op, how):
    type = type.replace("H", "9") if "same" in how else type
    graph = bound(
        f"input x: {type}\noutput y = x |> {op}window=2, dilation=[3, 4], {how})",
        "" if "same" in how else "H=9",
    )
    for size in (7, 8, 9):
        exported(graph, random_inputs(to_model(graph), size))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("input x: f32[2]\ny = relu(x)\noutput x = y", "an input and an output cannot both be named x"),
        (
            "input x: u8[1, 300, 2]\noutput y = conv_transpose(x, reshape(x, shape=[300, 1, 2]))",
            "y = conv_transpose: ONNX has no such op",
        ),
        (
            "input x: f32[1, 1, H]\noutput y = max_pool(x, window=3, pad=same, dilation=2)",
            "needs the value of H",
        ),
    ],
)
def test_what_onnx_cannot_say_is_refused(body, message):
    with pytest.raises(opgraph.Error, match=message):
        to_model(bound(body, "H=9"))
