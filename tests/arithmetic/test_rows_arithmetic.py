"""Norms and dynamic quantization: their stated bits, their accuracy, and the rows that are awkward."""

import judge
import numpy as np
import oracle
import pytest
from networks import inputs_for, plan_of
from row_cases import FUSED, PLAIN, awkward_inputs, parts
from snippets import bound, fused

import opgraph
import runtime
from opgraph.probes import exposed
from opgraph.types import DTYPES
from opgraph.verify.steps import judge_steps

F = np.float32


def normalized(x, op="layer_norm(x, one, zero)", device="cpu"):
    width = x.shape[1]
    text = f"""opgraph 1
    graph g() {{
      input x: f32{list(x.shape)}
      param one: f32[{width}]
      param zero: f32[{width}]
      output y = {op}
    }}"""
    plan = opgraph.compile(opgraph.parse(text), {"one": np.ones(width, F), "zero": np.zeros(width, F)})
    return runtime.Engine(plan, device, tune=False)({"x": x})["y"]


def stated_sum(terms):
    slots = [F(-0.0)] * 2048
    for run, start in enumerate(range(0, len(terms), 8)):
        a, b, c, d, e, f, g, h = [*terms[start : start + 8], *[F(-0.0)] * 7][:8]
        slots[run % 2048] += ((a + b) + (c + d)) + ((e + f) + (g + h))
    while half := len(slots) // 2:
        slots = [low + high for low, high in zip(slots[:half], slots[half:], strict=True)]
    return slots[0]


def stated_norm(row):
    n = F(len(row))
    d = row - stated_sum(row) / n
    m = stated_sum(d) / n
    return (d - m) * (F(1) / np.sqrt(max(stated_sum(d * d) / n - m * m, F(0)) + F(1e-5)))


@pytest.mark.parametrize("width", [1, 7, 24, 203, 768, 40003])
def test_a_layer_norm_sums_in_the_stated_order(width):
    x = np.random.default_rng(width).normal(3, 2, (2, width)).astype(F)
    judge.assert_same_bytes(normalized(x), np.array([stated_norm(row) for row in x]))


def test_a_group_is_summed_pixel_by_pixel():
    x = np.random.default_rng(0).normal(3, 2, (1, 6, 50)).astype(F)
    rows = [stated_norm(group.T.ravel()).reshape(50, 3).T for group in np.split(x[0], 2)]
    judge.assert_same_bytes(normalized(x, "group_norm(x, one, zero, groups=2)"), np.concatenate(rows)[None])


@pytest.mark.parametrize(("dtype", "scale"), [("i8", 0.05), ("u8", 3e-4), ("i8", 1e-25)])
def test_a_group_norm_of_bytes_is_as_close_as_one_of_floats(dtype, scale, device):
    """One group is nearly constant and one is constant. At the last scale, eps has no f32 in its units."""
    stored = np.random.default_rng(0).integers(0, 128, (2, 6, 37, 41))
    stored[0, :2], stored[0, 0, 0, 0], stored[1, 4:] = 127, 126, 90
    text = f"""opgraph 1
    graph g() {{
      input x: {dtype}[2, 6, 37, 41](scale={scale}, zero_point=9)
      param one: f32[6]
      output y = group_norm(x, one, one, groups=3) |> sub(1)
    }}"""
    plan = opgraph.compile(opgraph.parse(text), {"one": np.ones(6, F)})
    assert len(plan.steps) == 1 + (scale < 1e-20)
    y = runtime.Engine(plan, device, tune=False)({"x": stored.astype(DTYPES[dtype])})["y"]
    real = (stored.reshape(2, 3, -1) - 9) * float(F(scale))
    exact = (real - real.mean(2, keepdims=True)) / np.sqrt(real.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(y.reshape(exact.shape), exact, rtol=1e-6, atol=3e-7)


def test_a_large_mean_costs_nothing_and_equal_values_give_zeros(device):
    x = (np.random.default_rng(0).normal(size=(4, 1000)) + np.c_[[0, 1e4, -3e6, 0]]).astype(F)
    x[3] = 1234.567
    y, wide = normalized(x, device=device), x.astype(float)
    exact = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert np.abs(y - exact).max() < 1e-6
    assert not y[3].any()


def test_rows_of_zeros_infinities_and_nans_quantize_as_stated(device):
    x = np.array([[0, -0.0, 0], [1, np.inf, 2], [np.nan, 1, 2], [1e-40, 0, 0], [-254, 1, 3]], F)
    plan = plan_of(f"{parts(5, 3)}; output real = dynamic_quantize(x)")
    found = runtime.Engine(plan, device, tune=False)({"x": x})
    np.testing.assert_array_equal(found["scales"].ravel(), F([2**-126, np.inf, np.nan, 2**-126, 2]))
    np.testing.assert_array_equal(found["y"], [[0, 0, 0]] * 4 + [[-127, 0, 2]])
    np.testing.assert_array_equal(found["real"], [[0] * 3, [np.nan] * 3, [np.nan] * 3, [0] * 3, [-254, 0, 4]])


@pytest.mark.parametrize(
    ("w", "product", "block", "in_integers"),
    [
        ("i8[5, 40](scale=[0.1, 0.2, 0.3, 0.4, 0.5], axis=0)", "linear", None, True),
        ("i8[40, 5](scale=[0.1, 0.2, 0.3, 0.4, 0.5], axis=1)", "matmul", 16, True),
        ("u8[40, 5](scale=0.1, zero_point=[3, 90, 128, 200, 255], axis=1)", "matmul", None, True),
        ("u8[5, 40](scale=0.1, zero_point=100)", "linear", 16, False),
        ("i8[5, 40](scale=0.1)", "linear", 64, True),
        ("i8[40](scale=0.1)", "matmul", None, False),
        ("f16[5, 40]", "linear", None, False),
    ],
)
def test_a_product_of_quantized_rows(w, product, block, in_integers):
    options = f"block={block}" if block else ""
    graph = bound(
        f"input x: f32[N, 3, 40]; param w: {w}; output y = dynamic_quantize(x, {options}) |> {product}(w)"
    )
    plan = opgraph.compile(graph)
    inputs, arrays = inputs_for(plan), graph.arrays()
    assert all(map(plan.is_exact, plan.steps)) == in_integers
    weights = opgraph.types.to_real(arrays["w"], graph.types["w"], arrays)
    expected = oracle.MEANINGS[product](oracle.dynamic_quantize(inputs["x"].astype(float), block), weights)
    y = runtime.execute(plan, inputs, "cpu")["y"]
    np.testing.assert_allclose(y, expected, atol=1e-6 * np.abs(expected).max())


MLP = """input x: f16[N, 50, 64]; param g: f32[64]; param w: i8[96, 64](scale=0.002); param b: f32[96]
param smoothing: f32[96]; param v: i8[64, 96](scale=0.002)
h = layer_norm(x, g, g) |> dynamic_quantize |> linear(w) |> bias(b) |> gelu |> mul(smoothing)
output y = dynamic_quantize(h, block=32) |> linear(v) |> bias(g) |> add(x) |> cast(f16)"""


def test_an_mlp_spends_few_instructions_on_its_scales():
    plan = opgraph.compile(bound(MLP))
    assert fused(plan)[:3] == ["layer_norm", "block_scales", "block_div requantize"]
    formulas = [" ".join(line.op for line in step.formula) for step in plan.steps]
    assert formulas == ["fma", "", "", "mul fma twice_gelu_9 mul", "", "", "fma add"]


def verdicts(graph, change=lambda name, array: array):
    plan = opgraph.compile(graph)
    inputs = awkward_inputs(plan)
    results = {name: change(name, a) for name, a in runtime.execute(exposed(plan), inputs, "cpu").items()}
    return list(judge_steps(plan, inputs, results, written=graph))


@pytest.mark.parametrize("name", ["mlp", *(name for name in FUSED | PLAIN if "many" not in name)])
def test_verify_accepts_the_results_and_sees_a_small_change(name):
    graph = bound({"mlp": MLP, **FUSED, **PLAIN}[name])
    assert not any(report.unexplained for report in verdicts(graph))

    def changed(_, array):
        return (
            array ^ 2
            if array.dtype == np.int8
            else (array * (1 + 2.0 ** (2 - 3 * array.itemsize))).astype(array.dtype)
        )

    for step in opgraph.compile(graph).steps:
        reports = verdicts(
            graph, lambda result, a, step=step: changed(result, a) if result == step.result else a
        )
        assert next(r for r in reports if r.result == step.result).unexplained, step.result
