"""What each pass rewrites and leaves alone, that results survive, and where steps are cut."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from snippets import bound, fused

import opgraph
import runtime
from opgraph import resources
from opgraph.check import check
from opgraph.lowering import lower
from opgraph.ops.reference import real_result
from opgraph.passes import PASSES, apply_pass, optimize
from opgraph.passes.drop_roundings import drop_roundings
from opgraph.passes.fix_sizes import fix_sizes
from opgraph.passes.fold_batch_norm import fold_batch_norm
from opgraph.passes.fold_constants import fold_constants
from opgraph.passes.fold_pad import fold_pad
from opgraph.passes.hoist_over_concat import hoist_over_concat
from opgraph.passes.hoist_relu import hoist_relu
from opgraph.passes.hoist_transposes import hoist_transposes
from opgraph.passes.prune import prune
from opgraph.passes.sign_bytes import sign_bytes
from opgraph.passes.widen_operands import widen_operands
from opgraph.sizes import concrete
from opgraph.types import INTEGERS, LIMITS, saturate, to_real, to_stored
from opgraph.weights import bind, random_weights


def ops(graph):
    return " ".join(node.op for node in graph.nodes)


def meaning(graph):
    """The stored outputs on seeded inputs, node by node in f64, with no part of the lowering or runtime."""
    random, stored = np.random.default_rng(0), graph.arrays()
    for value in graph.inputs:
        shape, dtype = concrete(value.type.shape, graph.dims), value.type.dtype
        noise = random.uniform(*LIMITS[dtype], shape) if dtype in INTEGERS else random.normal(0, 3, shape)
        stored[value.name] = saturate(noise, dtype)
    for node in graph.nodes:
        reals = {name: to_real(stored[name], graph.types[name], stored) for name in node.reads}
        real = real_result(graph, node, reals, graph.dims)
        stored[node.name] = to_stored(real, graph.types[node.name], stored)
    return {output.name: stored[output.value] for output in graph.outputs}


def rewritten(rewrite, body, dims="N=2", within=0.0):
    """The graph after one pass, which must keep its outputs' types and values."""
    before = bound(body, dims)
    after = check(rewrite(before)) if rewrite is optimize else apply_pass(rewrite, before)
    expected, found = meaning(before), meaning(after)
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 0, within, strict=True)
    return after


def run(body, **inputs):
    return runtime.Engine(opgraph.compile(bound(body)), "cpu")(inputs)["y"].tolist()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("output y = concat(a, b) |> sigmoid |> mul(2)", "conv sigmoid mul conv sigmoid mul concat"),
        ("output y = concat(flatten(a), flatten(b)) |> tanh", "conv tanh conv tanh flatten flatten concat"),
        (
            "output y = concat(q, a) |> relu |> quantize(0.5)",
            "dequantize relu quantize conv relu quantize concat",
        ),
        ("output y = concat(q, r) |> requantize(0.5) |> tanh", "requantize requantize concat tanh"),
        ("output y = concat(q, q) |> tanh", "concat tanh"),
        ("output y = concat(a, b) |> tanh; output z = relu(a)", "conv conv concat tanh relu"),
        ("output c = concat(a, b); output y = tanh(c)", "conv conv concat tanh"),
        ("output y = concat(a, b) |> bias(v, axis=1)", "conv conv concat bias"),
    ],
)
def test_ops_after_a_concat_go_to_its_parts_where_that_adds_no_step(body, expected):
    start = """input x: f32[N, 2, 9]; input q: i8[N, 2, 9](scale=0.25); input r: i8[N, 2, 9](scale=0.125)
        param w: f32[2, 2, 1]; param u: f32[2, 2, 1]; param v: f32[4]; a = conv(x, w); b = conv(x, u)"""
    assert ops(prune(rewritten(hoist_over_concat, f"{start}; {body}"))) == expected


def test_sizes_are_fixed_unless_the_inputs_tell_them():
    body = """input x: f32[N, C, 2*H]
        param w: f32[4, C, 1]
        output y = conv(x, w) |> reshape(shape=[N, R, -1])"""
    graph = rewritten(fix_sizes, body, "N=2, C=3, H=5, R=4")
    assert graph.dims == {"N": 2, "H": 5}
    assert graph.types["x"].shape[1] == 3
    assert graph.types["y"].shape[1] == 4


def test_prune_keeps_inputs_and_the_params_that_scales_name():
    body = """input x: i8[N, 2](scale=s)
        input idle: f32[1]
        param s: f32[1]
        param t: f32[1]
        param dead_scale: f32[1]
        param dead_bias: f32[2]
        dead = x |> bias(dead_bias) |> requantize(scale=dead_scale)
        output y = requantize(x, scale=t)"""
    graph = rewritten(prune, body)
    assert [value.name for value in graph.inputs + graph.params + graph.nodes] == ["x", "idle", "s", "t", "y"]


@pytest.mark.parametrize(
    ("x", "w", "op", "expected"),
    [
        ("i8[N, 2](scale=0.5)", "i8[3, 2](scale=[1, 2, 4], axis=0)", "linear", "linear"),
        ("i8[N, 2](scale=0.5)", "i8[3, 2](scale=[1, 2], axis=1)", "linear", "dequantize dequantize linear"),
        ("i8[N, 2](scale=0.5)", "f32[3, 2]", "linear", "dequantize linear"),
        ("i8[N, 2](scale=0.5)", "i8[N, 3](scale=0.5)", "concat", "concat"),
        ("i8[N, 2](scale=0.5)", "i8[N, 3](scale=0.25)", "concat", "dequantize dequantize concat"),
    ],
)
def test_operands_are_widened_only_where_they_cannot_be_used_as_stored(x, w, op, expected):
    assert ops(rewritten(widen_operands, f"input x: {x}\ninput w: {w}\noutput y = {op}(x, w)")) == expected


def test_constants_are_folded_with_their_rounding():
    body = """input x: i8[N, 2](scale=1)
        param w: f32[2, 2] = [1.25, 2.5, -0.75, 100]
        q = w |> transpose(order=[1, 0]) |> quantize(scale=0.5)
        output y = linear(x, q)"""
    graph = rewritten(fold_constants, body)
    assert ops(graph) == "linear"
    assert graph.arrays()["q"].tolist() == [[2, -2], [5, 127]]


def test_a_bias_keeps_its_axis_when_the_conv_before_it_is_folded():
    body = "input b: f32[3]\nparam x: f32[1, 2, 3]\nparam w: f32[3, 2, 1]\noutput y = conv(x, w) |> bias(b)"
    assert ops(rewritten(fold_constants, body)) == "bias"


@pytest.mark.parametrize(
    ("call", "exact"),
    [
        ("add(a, b)", lambda a, b: a + b),
        ("sub(a, b)", lambda a, b: a - b),
        ("mul(a, b)", lambda a, b: a * b),
        ("bias(a, b, axis=0)", lambda a, b: a + b),
        ("mul(a, 2147483647)", lambda a, b: a * 2147483647),
    ],
)
@pytest.mark.parametrize("folded", [True, False])
def test_integers_wrap_whether_or_not_they_are_folded(call, exact, folded):
    a, b = [2**31 - 1, -(2**31), 2_000_000_011, -7], [2**31 - 1, 1, -1_999_999_973, 3]
    expected = [(exact(*pair) + 2**31) % 2**32 - 2**31 for pair in zip(a, b, strict=True)]
    source = f"param a: i32[4] = {a}" if folded else "input a: i32[4]"
    inputs = {} if folded else {"a": np.int32(a)}
    assert run(f"{source}\nparam b: i32[4] = {b}\noutput y = {call}", **inputs) == expected


NORM = """input x: f32[N, 1, 4]
    param w: f32[2, 1, 1] = [3, -1]
    param b: f32[2] = [1, 5]
    param gain: f32[2] = [4, 1]
    param shift: f32[2] = [0.5, 0]
    param mean: f32[2] = [2, -1]
    param var: f32[2] = [4, 16]
"""
NORMED = "batch_norm(gain, shift, mean, var, eps=0)"


@pytest.mark.parametrize(("bias", "offsets"), [("", [-3.5, 0.25]), ("|> bias(b)", [-1.5, 1.5])])
def test_a_batch_norm_goes_into_the_conv(bias, offsets):
    graph = rewritten(fold_batch_norm, f"{NORM}output y = conv(x, w) {bias} |> {NORMED}", within=1e-5)
    assert ops(graph) == "conv bias"
    found = {name: array.ravel().tolist() for name, array in graph.arrays().items()}
    assert found == {"w": [6, -0.25], "shift": offsets}


def test_params_that_others_read_survive_a_fold():
    body = f"{NORM}output y = conv(x, w) |> {NORMED}\noutput z = conv(x, w) |> bias(shift)"
    assert ops(rewritten(fold_batch_norm, body, within=1e-5)) == "conv bias conv bias"


@pytest.mark.parametrize(
    "before",
    [
        "c = conv(x, w)\noutput c",
        "c = conv(x, w) |> relu",
        "input v: f32[2, 1, 1]\nc = conv(x, v)",
        "param v: i8[2, 1, 1](scale=0.5)\nc = conv(x, v)",
        "param v: f32[4]\nc = conv(x, w) |> bias(v, axis=2)",
        "param v: f16[2, 1, 1] = [3, 1]\nc = x |> cast(dtype=f16) |> conv(v)",
        "param v: f32[2, 1, 1] = [3e38, 1]\nc = x |> mul(0.001) |> conv(v)",
        "param v: f32[2, 1, 1] = [1, 2e-38]\nc = conv(x, v)",
        "param v: f32[2] = [1000, 0]\nc = conv(x, w) |> bias(v)",
    ],
    ids=[
        *("read twice", "relu between", "run-time weights", "quantized", "bias on pixels"),
        *("16 bits", "would overflow", "would underflow", "far from 0"),
    ],
)
def test_a_batch_norm_stays(before):
    assert ops(rewritten(fold_batch_norm, f"{NORM}{before}\noutput y = c |> {NORMED}")).endswith("batch_norm")


@pytest.mark.parametrize(
    "rounding",
    [
        "quantize(scale=0.05)",
        "quantize(scale=0.05, zero_point=-20)",
        "quantize(scale=[0.05, 0.01], zero_point=[90, 3], dtype=u8, axis=0)",
        "cast(dtype=f16)",
    ],
)
def test_a_relu_moves_ahead_of_a_rounding_that_nothing_else_reads(rounding):
    body = f"input x: f32[2, 200]\nq = x |> {rounding}\noutput y = relu(q)"
    op = rounding.partition("(")[0]
    assert ops(rewritten(hoist_relu, body)) == f"relu {op}"
    assert ops(rewritten(hoist_relu, f"{body}\noutput q")) == f"{op} relu"


def test_a_transpose_moves_ahead_of_a_norm_whose_axis_it_makes_the_last():
    body = "input x: f32[2, 6, 3, 5]\nparam g: f32[6]\nn = layer_norm(x, g, g, axis=1)\noutput y = "
    assert ops(rewritten(hoist_transposes, body + "transpose(n, [0, 2, 3, 1])")) == "transpose layer_norm"
    for kept in ("transpose(n, [0, 2, 1, 3])", "transpose(n, [0, 2, 3, 1])\noutput n"):
        assert ops(rewritten(hoist_transposes, body + kept)) == "layer_norm transpose"


GRID = "requantize(scale=0.03125, zero_point=-100)"
CAPS = "param caps: i8[1, 4, 1](scale=0.03125, zero_point=-100) = [-128, -90, 30, 127]"


@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (f"relu |> {GRID} |> minimum(caps) |> {GRID} |> relu |> {GRID}", "relu minimum relu requantize"),
        (f"{GRID} |> dequantize |> clip(-0.3, 1.01) |> {GRID}", "dequantize clip requantize"),
        (f"{GRID} |> {GRID} |> {GRID}", "requantize"),
        (f"{GRID} |> maximum(-1) |> quantize(0.03125, 28, u8)", "maximum quantize"),
        (f"{GRID} |> maximum(-1) |> quantize(0.03125, 0)", "clip maximum quantize"),
        (f"{GRID} |> max_pool(2) |> {GRID} |> flatten", "requantize max_pool flatten"),
        (f"{GRID} |> relu |> quantize(0.0625)", "requantize relu quantize"),
        (f"{GRID} |> add(0.01) |> {GRID}", "requantize add requantize"),
        (f"{GRID} |> minimum(x) |> {GRID}", "requantize minimum requantize"),
        (f"{GRID} |> cast(bf16) |> {GRID}", "requantize cast requantize"),
        (f"{GRID}\noutput z = y |> relu |> {GRID}", "requantize relu requantize"),
    ],
)
def test_roundings_go_only_where_they_change_nothing(chain, expected):
    body = f"input x: f32[N, 4, 500]\n{CAPS}\noutput y = x |> {chain}"
    assert ops(rewritten(drop_roundings, body)) == expected


@pytest.mark.parametrize("seed", range(30))
def test_any_tangle_of_clamps_and_roundings_keeps_its_bytes(seed):
    pick = random.Random(seed).choice
    grids = [GRID, GRID, "quantize(0.03125, 5)", "quantize(0.03125, 200, u8)", "quantize(0.0625)"]
    grids += [f"quantize([0.03125, 0.0625, 0.125, 0.25], {zero}, axis=1)" for zero in (0, 0, [1, 2, 3, -99])]
    clamps = ["relu", "minimum(caps)", "maximum(caps)", "clip(-2.1, 3.3)", "maximum(-0.7)", "dequantize"]
    lines = [f"input v0: f32[N, 4, 500]\n{CAPS}"]
    for index in range(1, 16):
        source = pick([index - 1] * 9 + [index // 2])
        lines.append(f"{pick([''] * 6 + ['output '])}v{index} = v{source} |> {pick(pick([grids, clamps]))}")
    rewritten(drop_roundings, "\n".join([*lines, f"output y = v15 |> {GRID}"]))


def test_a_chain_of_clamps_joins_the_conv_as_one_clamp():
    body = f"""input x: i8[N, 4, 500](scale=0.015625, zero_point=3)
        param w: i8[4, 1, 1](scale=0.03125) = [127, -70, 55, 90]
        {CAPS}
        y = conv(x, w, groups=4) |> relu |> {GRID} |> minimum(caps) |> {GRID}
        output z = y |> relu |> {GRID}"""
    plan = opgraph.compile(bound(body))
    assert [[line.op for line in step.formula] for step in plan.steps] == [["fma", "max", "min"]]
    x = np.tile(np.arange(-128, 122, dtype=np.int8), (2, 4, 2))
    steps = np.rint((x - 3.0) * np.reshape([127, -70, 55, 90], (4, 1)) / 64).clip(0, 227)
    expected = np.minimum(steps, np.reshape([-28, 10, 130, 227], (4, 1))).clip(0) - 100
    np.testing.assert_array_equal(runtime.Engine(plan, "cpu")({"x": x})["z"], expected)


AROUND = "pad([[0, 0], [0, 0], [1, 2]]"


@pytest.mark.parametrize("x", ["f32[N, 2, 5]", "u8[N, 2, 5](scale=0.5, zero_point=77)"])
@pytest.mark.parametrize(
    ("chain", "expected"),
    [
        (f"{AROUND}) |> conv(w, stride=2)", "conv"),
        (f"{AROUND}) |> {AROUND}) |> conv(w, pad=[[3, 0]])", "conv"),
        (f"{AROUND})\noutput z = conv(y, w)", "pad conv"),
        (f"{AROUND}) |> conv(w, stride=2, pad=same)", "pad conv"),
        (f"{AROUND}, value=1) |> conv(w)", "pad conv"),
        (f"{AROUND}, mode=edge) |> conv(w)", "pad conv"),
        ("pad([[1, 0], [0, 0], [1, 1]]) |> conv(w)", "pad conv"),
        (f"{AROUND}) |> max_pool(2)", "pad max_pool"),
    ],
)
def test_only_zeros_around_an_image_fold_into_a_conv(x, chain, expected):
    body = f"input x: {x}\nparam w: i8[3, 2, 3](scale=0.25)\noutput y = x |> {chain}"
    assert ops(rewritten(fold_pad, body)) == expected


def test_a_pad_folds_through_a_rounding_to_its_own_grid():
    body = f"""input x: i8[N, 2, 5](scale=0.03125, zero_point=-100)
        param w: i8[3, 2, 3](scale=0.25)
        output y = x |> {AROUND}) |> {GRID} |> conv(w)"""
    assert fused(opgraph.compile(bound(body))) == ["conv"]


def test_a_nan_fares_as_the_arithmetic_page_says():
    x = np.float32([np.nan, -1, 1])
    assert run("input x: f32[3]\noutput y = x |> quantize(scale=1, zero_point=9) |> relu", x=x) == [0, 9, 10]
    twice = "quantize(scale=1) |> maximum(1) |> quantize(scale=1)"
    assert run(f"input x: f32[3]\noutput y = x |> {twice}", x=x) == [0, 1, 1]
    assert run("input x: f32[3]\noutput y = x |> quantize(scale=1, dtype=u8) |> cast", x=x) == [128, 0, 1]


@pytest.mark.parametrize(
    ("use", "dtype", "zero_point"),
    [
        ("cast(q)", "i8", -28),
        ("max_pool(q, window=2) |> cast", "i8", -28),
        ("q", "u8", 100),
        ("max_pool(q, window=2) |> flatten", "u8", 100),
        ("concat(q, other) |> cast", "u8", 100),
        ("concat(q, quantize(-x, scale=0.03125, zero_point=100, dtype=u8)) |> cast", "i8", -28),
        ("concat(q, quantize(-x, scale=0.03125, zero_point=100, dtype=u8))", "u8", 100),
    ],
)
def test_only_bytes_that_the_caller_never_sees_are_signed(use, dtype, zero_point):
    body = f"""input x: f32[N, 2, 50]
        input other: u8[N, 2, 50](scale=0.03125, zero_point=100)
        q = quantize(x, scale=0.03125, zero_point=100, dtype=u8)
        output y = {use}"""
    type = rewritten(sign_bytes, body).types["q"]
    assert (type.dtype, type.zero_point) == (dtype, zero_point)


@pytest.mark.parametrize(
    ("dtype", "zero_point", "values", "left", "stored"),
    [
        ("u8", 100, [0, 227], 0, [-100, 127]),
        ("u8", 100, [0, 228], -28, [-128, 100]),
        ("i8", 5, [-123, 127], 0, [-128, 122]),
        ("i8", 5, [-124, 127], 5, [-124, 127]),
    ],
)
def test_a_weights_zero_point_comes_off_where_the_values_still_fit(dtype, zero_point, values, left, stored):
    body = f"""input x: i8[N, 2](scale=1)
        param w: {dtype}[1, 2](scale=0.5, zero_point={zero_point}) = {values}
        output y = linear(x, w)"""
    graph = rewritten(sign_bytes, body)
    assert (graph.types["w"].dtype, graph.types["w"].zero_point) == ("i8", left)
    assert graph.arrays()["w"].tolist() == [stored]


@pytest.mark.parametrize("name", ["conv_pool.og", "mlp.og", "residual.og", "resnet18.og"])
def test_the_graph_checks_after_every_pass_and_a_second_round_changes_nothing(name):
    graph = opgraph.read(resources.path("graphs") / name)
    graph = bind(graph, random_weights(graph))
    for rewrite in PASSES:
        graph = rewrite(graph)
        assert check(graph).types == graph.types
    for rewrite in PASSES:
        assert rewrite(graph) == graph


@pytest.mark.parametrize(
    ("first", "second", "use", "dtype"),
    [
        ("0.5", "s", "concat(q, b, axis=0)", "f32"),
        ("s", "0.5", "concat(q, b, axis=0)", "i8"),
        ("s", "0.5", "concat(relu(flatten(q, 0)), flatten(b, 0))", "i8"),
        ("0.5", "s", "flatten(q, 0)", "i8"),
    ],
)
def test_a_rounding_that_only_respells_a_scale_stays_where_the_spelling_counts(first, second, use, dtype):
    body = f"""param s: f32[1] = [0.5]
        input a: i8[2](scale={first})
        input b: i8[2](scale=0.5)
        q = requantize(a, {second})
        output y = {use}"""
    assert rewritten(optimize, body).types["y"] == bound(body).types["y"]
    assert bound(body).types["y"].dtype == dtype


@pytest.mark.parametrize(
    ("name", "change", "said"),
    [
        ("y", {"attributes": {"dtype": "bf16"}}, r"changed output y from f16\[2\] to bf16\[2\]"),
        ("q", {"attributes": {"scale": 2}}, r"changed q from i8\[2\]\(scale=1.0\) to i8\[2\]\(scale=2.0\)"),
        ("q", {"operands": ("gone",)}, "broke the graph: unknown value gone"),
    ],
)
def test_a_pass_that_changes_a_type_is_named(name, change, said, monkeypatch):
    def meddle(graph):
        return replace(graph, nodes=tuple(replace(n, **change) if n.name == name else n for n in graph.nodes))

    monkeypatch.setattr("opgraph.passes.PASSES", (*PASSES, meddle))
    with pytest.raises(opgraph.Error, match=f"the pass meddle {said}"):
        opgraph.compile(bound("input x: f32[2]; q = quantize(x, 1); output y = cast(q, f16)"))


@pytest.mark.parametrize(
    ("body", "steps", "cut"),
    [
        ("conv(x, w) |> add(x) |> relu |> quantize(scale=1)", ["conv add relu quantize"], "it is an output"),
        ("conv(x, w) |> quantize(scale=1) |> mul(2)", ["conv quantize", "mul"], "it is rounded to i8"),
        ("relu(x) |> conv(w)", ["relu", "conv"], "conv starts a step"),
        ("add(conv(x, w), conv(x, w, pad=0))", ["conv", "conv add"], "add is fused with conv"),
        ("global_avg_pool(x) |> mul(x)", ["global_avg_pool", "mul"], "mul broadcasts it"),
        ("flatten(x) |> relu", ["flatten", "relu"], "flatten only moves data"),
        ("conv(x, w)\noutput z = relu(y)", ["conv", "relu"], "it is an output"),
        ("x" + " |> tanh" * 25, [" ".join(["tanh"] * 24), "tanh"], "a step holds at most 24 ops"),
    ],
)
def test_where_steps_are_cut(body, steps, cut):
    plan = lower(bound(f"input x: f32[N, 2, 4]\nparam w: f32[2, 2, 1]\noutput y = {body}"))
    assert fused(plan) == steps
    assert plan.steps[0].cut.startswith(cut)


def test_each_conv_of_resnet_50_is_one_step():
    graph = opgraph.read(resources.path("graphs/resnet50.og"))
    steps = fused(opgraph.compile(graph, random_weights(graph)))
    # The stem and two convs of each of 16 blocks; their last convs; and the shortcuts of 4 layers.
    convs = {"conv bias relu": 1 + 2 * 16, "conv bias add relu": 16, "conv bias": 4}
    rest = ["cast sub div", "max_pool", "global_avg_pool", "flatten", "linear bias"]
    assert {step: steps.count(step) for step in steps} == convs | dict.fromkeys(rest, 1)


# Each makes `@` from `$`, with params of its own.
LINKS = {
    "norm": "param @.g: f32[2] = [2, -0.5]\nparam @.b: f32[2]\nparam @.m: f32[2]\nparam @.v: f32[2]\n"
    "@ = batch_norm($, @.g, @.b, @.m, @.v)",
    "shared norm": "@ = batch_norm($, c, c, c, c)",
    "bias": "param @.b: f32[2]\n@ = bias($, @.b, axis=1)",
    "conv": "param @.w: f32[2, 2, 2]\n@ = conv($, @.w, pad=1)",
    "shared conv": "@ = conv($, w)",
    "pad": "@ = pad($, [[0, 0], [0, 0], [1, 2]])",
    "relu": "@ = relu($)",
    "clip": "@ = clip($, -1, 3)",
    "i8": "@ = requantize($, 0.125)",
    "u8": "@ = requantize($, 0.125, 100, u8)",
}


@pytest.mark.parametrize("first", LINKS)
def test_every_short_chain_keeps_its_meaning_through_all_the_passes(first):
    """A pass that rewrites one place twice must see its own first rewrite."""
    for rest in itertools.product(LINKS, repeat=2):
        links = (LINKS[name] for name in ("conv", first, *rest))
        lines = (link.replace("$", f"v{i}").replace("@", f"v{i + 1}") for i, link in enumerate(links))
        head = "input v0: f32[N, 2, 3]\nparam c: f32[2] = [2, 0.5]\nparam w: f32[2, 2, 1]"
        rewritten(optimize, "\n".join([head, *lines, "output y = dequantize(v4)"]), within=1e-4)
