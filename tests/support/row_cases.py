"""Graphs of norms and dynamic quantization, which the kernel `rows` runs whole unless they are `PLAIN`."""

import numpy as np
from networks import inputs_for


def encoder(rows, width, dtype="f16", block=""):
    """A residual, a norm that is kept, and its smoothed and quantized values."""
    return f"""input x: {dtype}[{rows}, {width}]; input r: {dtype}[{rows}, {width}]
    param g: f32[{width}]; param b: f32[{width}]; param smoothing: f32[{width}]
    n = add(x, r) |> cast({dtype}) |> layer_norm(g, b) |> cast({dtype})
    output kept = n
    output y = mul(n, smoothing) |> dynamic_quantize({block})"""


def parts(rows, width, block=""):
    """Every value of a dynamic quantization is an output."""
    return f"""input x: f32[{rows}, {width}]
    s = block_scales(x{block})
    output scales = s
    output y = block_div(x, s{block}) |> requantize(scale=1)"""


def normed(shape, width, op, dtype="f32"):
    return f"input x: {dtype}[{shape}]; param g: f32[{width}]; param b: f32[{width}]; output y = {op}"


def post_norm(rows, width, norm="layer_norm(g, b)", dtype="f16", rest=""):
    """A norm between two matmuls. The second reads its result rounded, and adds it as it was."""
    return f"""input x: i8[{rows}, 64](scale=0.02)
    input r: {dtype}[{rows}, {width}]
    param g: f32[{width}]
    param b: f32[{width}]
    param smoothing: f32[{width}]
    param v: i8[{width}, 64](scale=0.01)
    param w: i8[{width}, {width}](scale=0.001)
    n = linear(x, v) |> add(r) |> cast({dtype}) |> {norm} |> cast({dtype})
    output y = mul(n, smoothing) |> dynamic_quantize |> linear(w) |> add(n) |> cast({dtype})
    {rest}"""


def after_floats(rows, width, norm, dtype):
    """A norm of a sum of floats, whose bytes are not promised."""
    half = "f16" if dtype == "f32" else dtype  # cuDNN's f32 matmuls would need TF32
    return f"""input x: {half}[{rows}, 64]; param w: {half}[{width}, 64]
    param g: f32[{width}]; param b: f32[{width}]
    output y = linear(x, w) |> cast({dtype}) |> {norm} |> cast({dtype})"""


FUSED = {
    "384": encoder("3, 7", 384),
    "768, many rows": encoder(2200, 768, "bf16"),
    "1280, blocks": encoder(9, 1280, block="block=128"),
    "ragged": encoder(9, 203, "f32", "block=32"),
    "several warps": encoder(9, 5000, block="block=512"),
    "narrow": parts(70, 5),
    "scales of blocks": parts(9, 300, ", block=8"),
    "rms, to a table": normed(
        "9, 72", 72, "rms_norm(x, g) |> requantize(scale=0.05) |> gelu |> requantize(scale=0.02)"
    ),
    "channels": normed("9, 20, 3, 5", 20, "layer_norm(x, g, b, axis=1) |> add(x)"),
    "to f8": normed("9, 72", 72, "layer_norm(x, g, b) |> cast(f16) |> requantize(scale=0.0078125, dtype=f8)"),
    "masked": """input x: f16[9, 72]; input real: bool[9, 1]; param g: f32[72]; param b: f32[72]
        output y = where(real, layer_norm(x, g, b), 0)""",
    "bytes": """input x: i8[9, 100](scale=0.1, zero_point=3); input g: f16[100]; input gate: f32[9, 1]
        output y = rms_norm(x, g) |> mul(gate) |> requantize(scale=0.02, dtype=f8)""",
}
PLAIN = {
    "long rows": normed("9, 40003", 40003, "layer_norm(x, g, b)"),
    "groups": normed("9, 12, 5, 7", 12, "group_norm(x, g, b, groups=4) |> silu", "f16"),
    "large groups": normed("9, 32, 40, 30", 32, "group_norm(x, g, b, groups=2)"),
    "odd blocks": parts(9, 100, ", block=24"),
    "odder blocks": "input x: f16[9, 100]; output y = dynamic_quantize(x, block=7)",
}


def awkward_inputs(plan, **dims):
    """The first rows of a float x are zeros, or have an infinity, a NaN, a large mean or tiny values."""
    inputs = inputs_for(plan, **dims)
    x = inputs["x"]
    if x.dtype.kind != "i":
        rows = x.reshape(-1, x.shape[-1])
        changed = [-0.0 * abs(rows[0]), np.inf, np.nan, rows[0] + 1000, rows[0] * 1e-38, 0.1]
        for index, (row, value) in enumerate(zip(rows[1:], changed, strict=False)):
            row[slice(-1, None) if index in (1, 2) else slice(None)] = value
    return inputs
