"""Faults that are planted in each stage, from the passes to a back end, are found at their step."""

from dataclasses import replace
from pathlib import Path

import extreme_problems
import numpy as np
import pytest
from commands import call, report
from problems import FULL
from snippets import bound, text

import opgraph
import runtime
from opgraph import compiler, passes
from opgraph.check import check
from opgraph.probes import exposed
from opgraph.steps import Instruction
from opgraph.verify import judge_steps
from opgraph.weights import bind
from runtime.cpu import program

pytestmark = pytest.mark.usefixtures("in_a_new_folder")


def with_node(name, **changes):
    def fault(graph):
        return replace(
            graph, nodes=tuple(replace(n, **changes) if n.name == name else n for n in graph.nodes)
        )

    return fault


def with_param(name, change):
    def fault(graph):
        changed = (replace(p, data=change(p.data)) if p.name == name else p for p in graph.params)
        return replace(graph, params=tuple(changed))

    return fault


def with_outputs_swapped(graph):
    a, b = graph.outputs
    return replace(graph, outputs=(replace(a, value=b.value), replace(b, value=a.value)))


IMAGE = "input x: f32[N, 4, 6, 6]; param w: f32[4, 4, 3, 3]"
NORM = f"{IMAGE}; param g: f32[4]; param b: f32[4]; param m: f32[4]; param v: f32[4]"
NORMALIZED = f"{NORM}; output y = conv(x, w) |> batch_norm(g, b, m, v)"
# The pass, a graph that it rewrites, and what it gets wrong.
PASS_FAULTS = {
    "a size": (
        "fix_sizes",
        "input x: f32[12]; r = reshape(x, shape=[N, 6]); output y = softmax(r) |> reshape(shape=[12])",
        with_node("r", attributes={"shape": (3, 4)}),
    ),
    "outputs": (
        "prune",
        "input x: f32[N, 9]; dead = relu(x); output y = tanh(x); output z = sigmoid(x)",
        with_outputs_swapped,
    ),
    "one part": (
        "hoist_over_concat",
        "input x: f32[N, 9]; a = exp(x); b = sin(x); output y = concat(a, b) |> tanh",
        with_node("b.tanh", op="sigmoid"),
    ),
    "a relu": (
        "hoist_relu",
        "input x: f32[N, 9]; q = quantize(x, scale=0.05); output y = relu(q)",
        with_node("q", op="cast"),
    ),
    "a dtype": (
        "hoist_relu",
        "input x: f16[N, 9]; q = cast(x, dtype=bf16); output y = relu(q)",
        with_node("y", attributes={"dtype": "f32"}),
    ),
    "a saturation": (
        "drop_roundings",
        """input x: f32[N, 99]; q = quantize(x, scale=0.01, zero_point=100)
        output y = clip(q, min=-1) |> requantize(scale=0.01)""",
        with_node("q", attributes={"max": 0.28}),
    ),
    "a side": (
        "fold_pad",
        f"{IMAGE}; output y = pad(x, pad=[[0, 0], [0, 0], [1, 0], [0, 0]]) |> conv(w)",
        with_node("y", attributes={"pad": ((0, 1), (0, 0))}),
    ),
    "a token": (
        "hoist_slices",
        "input x: f32[N, 5, 8]; a = attention(x, x, x, heads=2); output y = slice(a, [0], [1], axes=[1])",
        with_node("x.kept", attributes={"start": (1,), "stop": (2,), "axes": (1,)}),
    ),
    "an axis": (
        "hoist_transposes",
        """input x: f32[N, 6, 6]; param g: f32[6]; n = layer_norm(x, g, g, axis=1)
        output y = transpose(n, order=[0, 2, 1])""",
        with_node("y", attributes={"axis": 1}),
    ),
    "joined weights": (
        "join_siblings",
        """input x: f32[N, 8]; param a: f32[8, 8]; param b: f32[8, 8]; y = linear(x, a); z = linear(x, b)
        output s = softmax(y); output t = softmax(z)""",
        with_param("y+z.weight", lambda data: np.roll(data, 8, 0)),
    ),
    "an expanded operand": (
        "skip_expands",
        "input x: f32[N, 8]; input g: f32[8]; output y = sub(x, expand(g, shape=[N, 8]))",
        with_node("y", operands=("g", "x")),
    ),
    "the last of equals": (
        "expand_composites",
        "input x: i8[N, 999](scale=0.1); output y = argmax(x, axis=1, last=true)",
        with_node("y.where", operands=("y.or", "y.range", 999)),
    ),
    "the scales of rows": (
        "gather_scales",
        "input ids: i64[N]; param t: i8[3, 8](scale=[0.1, 0.2, 0.4], axis=0); output y = gather(t, ids)",
        with_param("t.scales", lambda data: np.roll(data, 1, 0)),
    ),
    "the bytes of rows": (
        "expose_scales",
        "input x: f32[N, 64]; param w: i8[8, 64](scale=0.01); output y = dynamic_quantize(x) |> linear(w)",
        with_node("y~1.steps", op="block_mul"),
    ),
    "a narrow operand": (
        "widen_operands",
        "input x: i8[N, 8](scale=0.013); param w: f16[3, 8]; output y = linear(x, w)",
        with_node("x.f32", attributes={"dtype": "f16"}),
    ),
    "folded weights": (
        "fold_constants",
        f"{IMAGE}; q = quantize(w, scale=0.01); output y = conv(x, q)",
        with_param("q.f32", lambda data: np.where(data == data.max(), data - np.float32(0.01), data)),
    ),
    "a constant output": (
        "fold_constants",
        "input x: f32[N]; output x; param c: f32[3]; output y = tanh(c)",
        with_param("y", lambda data: data + np.float32(1e-4)),
    ),
    "a gain": ("fold_batch_norm", NORMALIZED, with_param("w", lambda data: data * np.float32(1.001))),
    "a shift": ("fold_batch_norm", NORMALIZED, with_param("b", lambda data: data + np.float32(1e-3))),
    "a zero point": (
        "sign_bytes",
        "input x: f32[N, 99]; q = quantize(x, scale=0.01, zero_point=100, dtype=u8); output y = tanh(q)",
        with_node("q", attributes={"scale": 0.01, "zero_point": -27}),
    ),
    "signed weights": (
        "sign_bytes",
        "input x: i8[N, 8](scale=0.1); param w: u8[3, 8](scale=0.1, zero_point=128); output y = linear(x, w)",
        with_param("w", lambda data: data ^ 1),
    ),
}


def test_every_pass_has_a_planted_fault():
    assert {name for name, *_ in PASS_FAULTS.values()} == {rewrite.__name__ for rewrite in passes.PASSES}


@pytest.mark.parametrize("case", PASS_FAULTS)
def test_a_fault_in_a_pass_is_found_from_the_source_and_not_promised_for_a_plan(case, monkeypatch):
    name, body, fault = PASS_FAULTS[case]

    def optimize(graph):
        """Without the compiler's own check of types, which would catch some of these first."""
        planted = False
        for rewrite in passes.PASSES:
            graph = rewrite(graph)
            if rewrite.__name__ == name and not planted:
                graph, planted = check(fault(graph)), True
        return graph

    Path("g.og").write_text(text(body))
    assert report(line := "verify g.og --device cpu")["passes_checked"]
    monkeypatch.setattr(compiler, "optimize", optimize)
    assert report(line, 1)["first_wrong"] in ("y", "y.copy", "z")
    opgraph.compile(bound(body)).save("g.ogp")
    assert "to check those, verify its source" in call("verify g.ogp --device cpu").stdout
    assert not report("verify g.ogp --device cpu")["passes_checked"]


def wrong_steps(plan, written, inputs):
    results = runtime.Engine(exposed(plan), "cpu")(inputs)
    return [step.result for step in judge_steps(plan, inputs, results, written=written) if not step.ok]


def with_formula(plan, name, tensors, *formula):
    """`a0`, `a1`, … are `tensors`."""
    steps = list(plan.steps)
    (index,) = (index for index, step in enumerate(steps) if step.result == name)
    operands = {operand.tensor: operand for operand in steps[index].operands}
    instructions = tuple(Instruction(op, tuple(args)) for op, *args in formula)
    steps[index] = replace(steps[index], operands=tuple(map(operands.get, tensors)), formula=instructions)
    return replace(plan, steps=tuple(steps))


@pytest.mark.parametrize("is_plan_file", [False, True])
@pytest.mark.parametrize("mask", ["f32[16]", "f16[16]", "u8[16]", "i32[16]", "i8[16](scale=1)"])
def test_a_mask_that_is_folded_over_the_scores_is_found(mask, is_plan_file):
    graph = bound(f"""input q: f32[1, 2]; input k: f32[2, 16]; input m: {mask}
        t = matmul(q, k) |> add(sub(1, cast(m)) |> mul(-1e9)); output y = softmax(t)""")
    plan, written = opgraph.compile(graph), None if is_plan_file else graph
    random = np.random.default_rng(0)
    inputs = {"q": np.float32([[1, 2]]), "k": random.standard_normal((2, 16), np.float32)}
    inputs["m"] = (np.arange(16) < 3).astype(opgraph.types.DTYPES[mask.partition("[")[0]])
    assert wrong_steps(plan, written, inputs) == []
    folded = with_formula(plan, "t", ["m"], ("add", "s", -1e9), ("fma", "a0", 1e9, "v0"))
    assert wrong_steps(folded, written, inputs) == ["t"]


@pytest.mark.parametrize(
    ("mean", "std", "values", "passes_as_a_plan_file"),
    [
        (1.7e9, 1000, [1700000128], False),
        (48.85660171508789, 1e-4, [48.85661], False),
        (123.5, 58, [124, 0, 255], True),
    ],
)
def test_a_mean_that_is_folded_into_a_quotient_is_found(mean, std, values, passes_as_a_plan_file):
    graph = bound(f"input x: f32[N]; output y = x |> sub({mean}) |> div({std})")
    plan, inputs = opgraph.compile(graph), {"x": np.float32(values)}
    assert wrong_steps(plan, graph, inputs) == []
    constants = np.float32([1 / std, -mean / std]).tolist()
    folded = with_formula(plan, "y", ["x"], ("fma", "a0", *constants))
    assert wrong_steps(folded, graph, inputs) == ["y"]
    assert (wrong_steps(folded, None, inputs) == []) == passes_as_a_plan_file


@pytest.mark.parametrize("masked", [-1e9, -3e38, -np.inf])
@pytest.mark.parametrize("op", ["softmax", "sigmoid", "gelu"])
def test_a_masked_element_excuses_no_error(op, masked):
    graph = bound(f"input x: f32[3]; output y = {op}(x)")
    plan, inputs = opgraph.compile(graph), {"x": np.float32([1, 2, masked])}
    assert wrong_steps(plan, graph, inputs) == []
    for error in np.eye(3, dtype=np.float32) * np.float32(1e-3):
        wrong = np.nan_to_num(runtime.Engine(plan, "cpu")(inputs)["y"]) + error
        assert not next(judge_steps(plan, inputs, {"y": wrong}, written=graph)).ok


@pytest.mark.parametrize(
    ("head", "fault"),
    [
        ("conv(x, w, pad=1)", lambda head: replace(head, x_fill=0)),
        ("avg_pool(x, window=3, pad=1)", lambda head: replace(head, count_pad=True)),
        ("softmax(x)", lambda head: replace(head, scale=head.scale * 1.001)),
    ],
)
def test_a_fault_in_a_back_end_is_found(head, fault, monkeypatch):
    def faulty(self, plan):
        first, *rest = plan.steps
        build(self, replace(plan, steps=(replace(first, head=fault(first.head)), *rest)))

    body = "input x: i8[N, 4, 6, 6](scale=0.02, zero_point=3); param w: i8[4, 4, 3, 3](scale=0.01)"
    Path("g.og").write_text(text(f"{body}; h = {head}; output y = max_pool(h, window=2)"))
    call(line := "verify g.og --device cpu")
    build = program.Program.__init__
    monkeypatch.setattr(program.Program, "__init__", faulty)
    assert [step["ok"] for step in report(line, 1)["steps"]] == [False, True]


def test_constants_of_any_size_raise_no_false_alarm():
    for seed in range(2000 if FULL else 120):
        problem = extreme_problems.Problem(seed)
        graph = bind(opgraph.parse(problem.text), problem.weights)
        assert wrong_steps(opgraph.compile(graph), graph, problem.inputs) == [], problem.text
