"""Chains from one 8-bit value become tables, a value read twice stays in its step, and nothing divides."""

import math
from dataclasses import replace

import numpy as np
import pytest
from networks import inputs_for, plan_of

import opgraph
import runtime

BYTES = np.arange(-128, 128).astype(np.int8)
CONV = "input x: i8[2, 16, 9, 9](scale=0.2917); param w: i8[16, 16, 1, 1](scale=0.001); c = conv(x, w)\n"
SPELT_OUT = """q = requantize(c, scale=0.06, zero_point=131, dtype=u8)
    gate = sigmoid(q) |> requantize(scale=0.004, dtype=u8)
    output y = mul(q, gate) |> requantize(scale=0.03, zero_point=9, dtype=u8)\n"""


def formulas(plan):
    return [" ".join(line.op for line in step.formula) for step in plan.steps]


def f32(number):
    return float(np.float32(number))


def test_a_spelt_out_silu_joins_its_conv_with_every_rounding_kept(backend):
    def silu(stored):
        x = (int(stored) - 131) * f32(0.06)
        gate = round(1 / (1 + math.exp(-x)) / f32(0.004)) * f32(0.004)
        return min(round(x * gate / f32(0.03)) + 9, 255)

    joined, apart = plan_of(CONV + SPELT_OUT), plan_of(CONV + SPELT_OUT + "output q")
    assert (formulas(joined), formulas(apart)) == (["fma lookup"], ["fma", "sub lookup"])
    inputs = inputs_for(joined)
    results = backend.engine(apart)(inputs)
    assert len(np.unique(results["q"])) > 60
    expected = np.vectorize(silu)(results["q"]).clip(0)
    np.testing.assert_array_equal(results["y"], expected)
    np.testing.assert_array_equal(backend.engine(joined)(inputs)["y"], expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("output y = mul(c, sigmoid(c))", ["mul sigmoid_f32 mul"]),
        ("output y = add(tanh(c), exp(c))", ["mul tanh_f32 exp_f32 add"]),
        ("output y = mul(c, sigmoid(c)); output c", ["mul", "sigmoid_f32 mul"]),
        ("output y = mul(c, global_avg_pool(c))", ["mul", "", "mul"]),
        ("output y = tanh(c); output z = exp(c)", ["mul", "tanh_f32", "exp_f32"]),
        (SPELT_OUT + "output gate", ["fma", "lookup", "sub mul fma"]),
    ],
)
def test_a_value_is_stored_only_if_another_step_reads_it(body, expected):
    assert formulas(plan_of(CONV + body)) == expected


@pytest.mark.parametrize("expression", ["mul(x, gate)", "hard_swish(x)", "hard_sigmoid(x)", "mul(x, 3)", "x"])
def test_no_step_between_bytes_divides(expression):
    plan = plan_of(f"""input x: i8[2, 8, 5, 5](scale=0.07); input gate: u8[2, 8, 1, 1](scale=0.004)
        v = {expression} |> requantize(scale=0.03); output y = v""")
    assert "div" not in formulas(plan)[0]


def test_a_lone_requantize_of_bytes_rounds_as_onnx_does(device):
    kinds = set()
    for old, new, zero_point in [(0.1, 0.2, 1), (0.3, 0.2, 0), (0.07, 0.093, -5), (0.01, 0.06, 3)]:
        plan = plan_of(f"""input x: i8[256](scale={old}, zero_point=2)
            output y = requantize(x, scale={new}, zero_point={zero_point})""")
        expected = np.rint((BYTES.astype(np.float32) - 2) * np.float32(old) / np.float32(new)) + zero_point
        found = runtime.Engine(plan, device, tune=False)({"x": BYTES})["y"]
        np.testing.assert_array_equal(found, expected.clip(-128, 127))
        kinds.update(formulas(plan))
    assert kinds == {"fma", "lookup"}


@pytest.mark.parametrize("table", [(), (0,) * 255, (256,) * 256])
def test_a_plan_file_with_a_bad_table_is_refused(table, tmp_path):
    plan = plan_of(CONV + SPELT_OUT)
    (step,) = plan.steps
    formula = (*step.formula[:-1], replace(step.formula[-1], table=table))
    replace(plan, steps=(replace(step, formula=formula),)).save(tmp_path / "bad.ogp")
    with pytest.raises(opgraph.Error, match="bad table"):
        opgraph.load(tmp_path / "bad.ogp")
