"""Graph bodies in the shapes that the Hopper kernels take. Any size of an image may be a name."""

UNIT = """opgraph 1
block unit(x, c, k, taps=1, stride=1, dilation=1) {
  param s: f32[k]
  param w: i8[k, c, taps, taps](scale=s, axis=0)
  param b: f32[k]
  return conv(x, w, pad=same, stride=stride, dilation=dilation) |> bias(b)
}
block rounded(x) { return relu(x) |> requantize(scale=0.02, zero_point=-128) }
block smooth(x) { return silu(x) |> requantize(scale=0.02, zero_point=-114) }
block spelt_out(x) {
  q = requantize(x, scale=0.04, zero_point=3)
  gate = sigmoid(q) |> requantize(scale=0.004, zero_point=-128)
  return mul(q, gate) |> requantize(scale=0.02, zero_point=-114)
}
"""


def image(n, c, h, w, zero_point=-5):
    return f"input x: i8[{n}, {c}, {h}, {w}](scale=0.02, zero_point={zero_point}, layout=nhwc)\n"


def conv(n, c, h, w, k, options="", zero_point=-5):
    return image(n, c, h, w, zero_point) + f"a = unit(x, {c}, {k}{options})\noutput y = rounded(a)"


def bottleneck(n, h, w, c, wide, narrow, stride=1):
    return (
        image(n, c, h, w)
        + f"""side = unit(x, {c}, {wide}, stride={stride}) |> requantize(scale=0.03, zero_point=2)
        a = unit(x, {c}, {narrow}, taps=3, stride={stride}) |> rounded
        b = unit(a, {narrow}, {wide}) |> add(side) |> rounded
        c = unit(b, {wide}, {narrow}) |> rounded
        d = unit(c, {narrow}, {narrow}, taps=3) |> rounded
        e = unit(d, {narrow}, {wide}) |> add(b) |> rounded
        output y = e
        f = unit(e, {wide}, {c})
        output z = requantize(f, scale=0.02)"""
    )


def separable(n, c, h, w, wide, k, stride=1, pad="1"):
    """With no `wide`, the depthwise conv comes first. The result has a residual where it can."""
    first = f"unit(x, {c}, {wide}) |> relu |> requantize(scale=0.02, zero_point=-100)"
    residual = " |> add(x)" * (c == k and stride == 1)
    return f"""{image(n, c, h, w)}
    param s: f32[{wide or c}]
    param w: i8[{wide or c}, 1, 3, 3](scale=s, axis=0)
    {f"a = {first}" if wide else ""}
    b = conv({"a" if wide else "x"}, w, stride={stride}, pad={pad}, groups={wide or c}) |> rounded
    c = unit(b, {wide or c}, {k}){residual}
    output y = requantize(c, scale=0.03, zero_point=3)"""


def rounded_before_each_sum(body):
    """As other quantizers write a residual block."""
    return body.replace("|> add(", "|> requantize(scale=0.025, zero_point=9) |> add(")


def activated_by(block, body):
    """With another block wherever `body` has a relu and its rounding."""
    body = body.replace("relu |> requantize(scale=0.02, zero_point=-100)", "rounded")
    return body.replace("rounded", block)


def followed(body):
    """A sum that is an output might overwrite an input, and is not joined to a conv that reads one."""
    return body.replace("output y =", "last =") + "\noutput y = max_pool(last, window=1)"


def stem(n, c, h, w, k, taps):
    return f"""input x: u8[{n}, {c}, {h}, {w}](layout=nhwc)
    a = sub(x, 120.5) |> div(58) |> requantize(scale=0.019, zero_point=-14)
    b = unit(a, {c}, {k}, taps={taps}, stride=2) |> rounded
    output y = max_pool(b, window=3, stride=2, pad=1)"""


CASES = {
    "matrix": ("hopper_conv matrix", conv(9, 64, 37, 61, 256)),
    "matrix, ragged": ("hopper_conv matrix", conv(3, 24, 13, 11, 136)),
    "matrix, deep": ("hopper_conv matrix", conv(2, 1200, 7, 9, 300)),
    "halo": ("hopper_conv halo", conv(7, 64, 50, 57, 64, ", taps=3")),
    "halo, dilated": ("hopper_conv halo", conv(2, 250, 9, 10, 40, ", taps=3, dilation=2")),
    "halo, thin": ("hopper_conv halo", conv(2, 17, 21, 19, 17, ", taps=5")),
    "box": ("hopper_conv box", conv(2, 32, 37, 131, 32, ", taps=3")),
    "box, deep": ("hopper_conv box", conv(1, 200, 5, 140, 24, ", taps=3, dilation=2")),
    "im2col, strided": ("hopper_conv im2col", conv(5, 128, 29, 31, 128, ", taps=3, stride=2")),
    "im2col, zero padding": ("hopper_conv im2col", conv(3, 96, 11, 12, 72, ", taps=3", zero_point=0)),
    "chain": ("hopper_chain", bottleneck(12, 55, 57, 64, 256, 64)),
    "chain, few tiles": ("hopper_chain", bottleneck(2, 15, 17, 64, 256, 64)),
    "chain, ragged": ("hopper_chain", bottleneck(3, 13, 11, 144, 192, 48, stride=2)),
    "separable": ("separable", separable(3, 32, 28, 28, 192, 32)),
    "separable, ragged": ("separable", separable(3, 24, 13, 31, 139, 24)),
    "separable, strided": ("separable", separable(2, 16, 30, 56, 96, 70, stride=2)),
    "separable, uneven": ("separable", separable(5, 40, 14, 18, 48, 9, stride=2, pad="same")),
    "separable, of two": ("separable", separable(2, 32, 20, 30, None, 16)),
    "separable, of two, ragged": ("separable", separable(1, 75, 9, 11, None, 40, stride=2)),
    "separable, unpadded": ("separable", separable(2, 64, 9, 17, 384, 48, pad="0")),
    "joined chain, ragged": (
        "hopper_chain",
        rounded_before_each_sum(bottleneck(3, 13, 11, 144, 192, 48, stride=2)),
    ),
    "joined conv, ragged": ("hopper_conv", rounded_before_each_sum(bottleneck(2, 9, 7, 40, 72, 24))),
    "joined separable, ragged": (
        "separable",
        followed(rounded_before_each_sum(separable(3, 24, 13, 31, 139, 24))),
    ),
    **{
        f"{name}, {block}": (kernel, activated_by(block, body))
        for block in ("smooth", "spelt_out")
        for name, kernel, body in (
            ("matrix", "hopper_conv matrix", conv(3, 24, 13, 11, 136)),
            ("chain", "hopper_chain", bottleneck(2, 15, 17, 64, 256, 64)),
            ("separable", "separable", separable(3, 24, 13, 31, 139, 24)),
        )
    },
    "separable, strided, spelt_out": (
        "separable",
        activated_by("spelt_out", separable(2, 16, 30, 56, 96, 70, stride=2)),
    ),
    "joined conv, spelt_out": (
        "hopper_conv",
        followed(
            image(2, 40, 9, 7)
            + "a = unit(x, 40, 40) |> spelt_out\noutput y = add(a, x) |> requantize(scale=0.04)"
        ),
    ),
    "stem": ("hopper_stem", stem(3, 3, 224, 224, 64, 7)),
    "stem, ragged": ("hopper_stem", stem(2, 1, 36, 43, 21, 3)),
    "blocks": ("blocks + hopper_conv", stem(2, 3, 40, 64, 32, 3)),
}
