"""Tensors of more than 2³¹ elements are right at both ends."""

import numpy as np
import pytest
from networks import compiled, inputs_for

import runtime

CASES = {
    "conv": ("i8", "param w: i8[32, 32, 3, 3](scale=0.002)", "conv(x, w, pad=1) |> requantize(scale=0.3)"),
    "depthwise": (
        "i8",
        "param w: i8[32, 1, 3, 3](scale=0.01)",
        "conv(x, w, pad=1, groups=32) |> requantize(0.2)",
    ),
    "max_pool": ("i8", "", "max_pool(x, window=3, stride=1, pad=1)"),
    "relu": ("i8", "", "relu(x)"),
    "float conv": ("f16", "param w: f16[32, 32, 3, 3]", "conv(x, w, pad=1) |> relu"),
}


@pytest.mark.parametrize("name", CASES)
def test_both_ends(name, cupy):
    dtype, params, expression = CASES[name]
    count = 2**31 // (32 * 64 * 64) + 3
    if cupy.cuda.runtime.memGetInfo()[0] < 28 << 30:
        pytest.skip("it needs 28 GB of free GPU memory")
    options = "scale=0.05, zero_point=4, layout=nhwc" if dtype == "i8" else "layout=nhwc"
    head = f"opgraph 1\ngraph huge(N={count}) {{\ninput x: {dtype}[N, 32, 64, 64]({options})"
    plan = compiled(f"{head}\n{params}\noutput y = {expression}\n}}")
    engine, ends = runtime.Engine(plan, "cuda", tune=False), inputs_for(plan, N=4)["x"]
    x = cupy.zeros((count, *ends.shape[1:]), ends.dtype)
    x[:2], x[-2:] = cupy.asarray(ends[:2]), cupy.asarray(ends[2:])
    y = engine({"x": x})["y"]
    assert x.size > 2**31 and y.size > 2**31
    found = np.concatenate([y[:2].get(), y[-2:].get()])
    del x, y, engine
    cupy.get_default_memory_pool().free_all_blocks()
    expected = runtime.execute(plan, {"x": ends}, device="cpu")["y"]
    np.testing.assert_allclose(found, expected, *((0, 0) if dtype == "i8" else (2**-10, 1e-5)))
