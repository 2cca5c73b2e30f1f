"""Graph bodies in the shapes that `hopper_matmul` takes. `rows`, x's leading sizes, may hold names."""


def int8_weights(k, n):
    return f"param s: f32[{n}]\nparam w: i8[{n}, {k}](scale=s, axis=0)\nparam b: f32[{n}]\n"


def row_scales(rows, k, n, rest):
    """`rest` follows the bias."""
    return f"""input x: i8[{rows}, {k}](scale=1)
    input scales: f32[{rows}, 1]
    {int8_weights(k, n)}
    output y = scaled_linear(x, w, scales) |> bias(b, axis=-1) {rest}"""


def residual(rows, k, n, dtype="f16"):
    return f"""input x: i8[{rows}, {k}](scale=0.02, zero_point=3)
    input r: {dtype}[{rows}, {n}]
    {int8_weights(k, n)}
    output y = linear(x, w) |> bias(b, axis=-1) |> add(r) |> cast({dtype})"""


def normed_residual(rows, k, n):
    """Beside the residual it has two values for each row, as where a norm's result is made again."""
    return f"""input x: i8[{rows}, {k}](scale=0.02)
    input r: f16[{rows}, {n}]
    input mean: f32[{rows}, 1]
    input gain: f32[{rows}, 1]
    {int8_weights(k, n)}
    output y = linear(x, w) |> bias(b, axis=-1) |> add((r - mean) * gain) |> cast(f16)"""


def block_scales(rows, k, n, block=128, dtype="f16"):
    return f"""input x: i8[{rows}, {k}](scale=1)
    input scales: f32[{rows}, {(k + block - 1) // block}]
    input r: {dtype}[{rows}, {n}]
    {int8_weights(k, n)}
    output y = scaled_linear(x, w, scales, block={block}) |> bias(b, axis=-1) |> add(r) |> cast({dtype})"""


def quantizing(rows, k, n, block="block=128", rest="|> gelu"):
    """The first layer of an MLP, and a thin second one that reads all of its bytes and scales."""
    return f"""input x: i8[{rows}, {k}](scale=1)
    input scales: f32[{rows}, 1]
    {int8_weights(k, n)}
    param smoothing: f32[{n}]
    param v: i8[16, {n}](scale=0.01)
    floats = scaled_linear(x, w, scales) |> bias(b, axis=-1) {rest} |> mul(smoothing)
    output y = dynamic_quantize(floats{", " * bool(block)}{block}) |> linear(v)"""


def floats(rows, k, n, dtype, rest):
    scale = "(scale=0.02)" * (dtype == "f8")
    return f"""input x: {dtype}[{rows}, {k}]{scale}
    {f"input r: f16[{rows}, {n}]" * ("add(r)" in rest)}
    param w: {dtype}[{n}, {k}]{scale}
    param b: f32[{n}]
    output y = linear(x, w) |> bias(b, axis=-1) {rest}"""


def patches(n, h, w, patch, k, image="u8", layout="(layout=nhwc)"):
    return f"""input x: {image}[{n}, 3, {h}, {w}]{layout}
    param mean: f32[3, 1, 1]
    param s: f32[{k}]
    param w: i8[{k}, 3, {patch}, {patch}](scale=s, axis=0)
    param b: f32[{k}]
    a = mul(x, 0.017) |> sub(mean) |> requantize(scale={0.03 if image == "u8" else 0.01}, zero_point=-14)
    output y = conv(a, w, stride={patch}) |> bias(b) |> cast(f16) |> transpose(order=[0, 2, 3, 1])"""


GELU_TO_F8 = "|> gelu |> requantize(scale=0.05, dtype=f8)"
CASES = {
    "row scales": row_scales("3, 431", 400, 360, "|> requantize(scale=0.05)"),
    "residual": residual("2, 700", 200, 250),
    "block scales": block_scales("3, 431", 1000, 250),
    "short blocks": block_scales("1300", 190, 96, block=32, dtype="f32"),
    "long blocks": block_scales("2, 600", 700, 128, block=256),
    "quantized blocks": quantizing("3, 431", 256, 500),
    "quantized rows": quantizing("2, 650", 96, 90, block="", rest="|> relu"),
    "f16": floats("3, 431", 203, 250, "f16", "|> add(r) |> cast(f16)"),
    "bf16": floats("1300", 256, 120, "bf16", "|> cast(bf16)"),
    "f8": floats("2, 650", 300, 256, "f8", GELU_TO_F8),
    "patches of bytes": patches(9, 170, 180, 14, 120),
    "patches of planes": patches(9, 192, 208, 16, 128, "f32", ""),
}
# Each with the kind of tiling that is to stash its residual.
STASHING = {
    "in turns": (residual("3, 431", 200, 200), lambda tiling: tiling.teams == 3 and tiling.resident),
    "values by row": (normed_residual("3, 431", 300, 264), lambda tiling: tiling.slabs == tiling.teams == 2),
    "f32": (residual("1300", 128, 100, "f32"), lambda tiling: tiling.groups == 2),
    "block scales": (block_scales("3, 431", 1000, 248, 256), lambda tiling: tiling.groups == 3),
    "f8 in a cluster": (
        floats("1300", 1536, 128, "f8", "|> add(r) |> cast(f16)"),
        lambda tiling: (tiling.width, tiling.groups, tiling.parts, tiling.stacked) == (128, 2, 2, 2),
    ),
}
