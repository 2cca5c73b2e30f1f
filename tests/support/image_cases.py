"""Graph bodies in the shapes that the kernels for depthwise convs, squeeze-and-excite and pools take."""

from conv_cases import gated
from hopper_cases import image


def depthwise(n, c, h, w, taps, options="", wide=None, after="rounded"):
    """With `wide`, a 1×1 conv to that many channels comes first. The result is named b."""
    taps = taps if isinstance(taps, str) else f"{taps}, {taps}"
    return f"""{image(n, c, h, w)}
    param s: f32[{wide or c}]
    param w: i8[{wide or c}, 1, {taps}](scale=s, axis=0)
    {f"a = unit(x, {c}, {wide}) |> smooth" if wide else ""}
    b = conv({"a" if wide else "x"}, w, groups={wide or c}, {options or "pad=same"}) |> {after}
    """


def alone(*args, **options):
    return depthwise(*args, **options) + "output y = b"


def excited(source, c, hidden, pool="global_avg_pool"):
    return f"""m = {source} |> {pool} |> requantize(scale=0.008, zero_point=-50)
    h = unit(m, {c}, {hidden}) |> smooth
    gate = unit(h, {hidden}, {c}) |> sigmoid |> requantize(scale=0.004, zero_point=-128)
    output y = mul({source}, gate) |> requantize(scale=0.012, zero_point=-100)"""


def block(n, c, h, w, taps, options="", wide=None):
    return depthwise(n, c, h, w, taps, options, wide, "smooth") + excited("b", wide or c, c // 4 + 1)


def pooled(n, c, h, w, pool, dtype="i8"):
    """The pool reads an image that lies among the program's own buffers."""
    rounding = "requantize(scale=0.04, zero_point=7)" if dtype == "i8" else f"cast({dtype})"
    return image(n, c, h, w) + f"param g: f32[{c}, 1, 1]\noutput y = mul(x, g) |> {rounding} |> {pool}"


LINEAR_EXCITE = f"""{image(11, 70, 5, 6)}
param down: i8[18, 70](scale=0.002)
param up: i8[18, 70](scale=0.004)
m = mean(x, axes=[2, 3], keep=false) |> requantize(scale=0.003)
h = linear(m, down) |> relu |> requantize(scale=0.002, zero_point=-128)
gate = matmul(h, up) |> hard_sigmoid |> reshape(shape=[11, 70, 1, 1])
output y = mul(x, gate) |> requantize(scale=0.012)
output squeezed = relu(m)"""


def group_normed(n, c, h, w, groups, after="smooth"):
    vectors = f"param g: f32[{c}]\nparam b: f32[{c}]\n"
    return image(n, c, h, w) + vectors + f"output y = group_norm(x, g, b, groups={groups}) |> {after}"


VOLUME = "input x: i8[2, 24, 5, 9, 10](scale=0.02, zero_point=3)\noutput y = "
TWICE = "depthwise_tiles .*, twice"

# Each with a pattern for the names of the candidates that must run it.
CASES = {
    "5x5": ("depthwise_tiles", alone(3, 48, 14, 14, 5)),
    "5x5, strided, odd channels": ("depthwise_tiles", alone(2, 75, 23, 37, 5, "stride=2, pad=2")),
    "7x7, to f16": ("depthwise_tiles", alone(5, 96, 7, 7, 7, after="cast(f16)")),
    "dilated, with a residual": (
        "depthwise_tiles",
        alone(1, 20, 19, 70, 3, "dilation=3, pad=3", after="add(x) |> rounded"),
    ),
    "widely dilated": (r"depthwise \d", alone(2, 22, 33, 29, 3, "dilation=[12, 5], pad=[12, 5]")),
    "1x13, unpadded": ("depthwise_tiles", alone(2, 16, 5, 40, "1, 13", "stride=[1, 3]")),
    "expanded": ("depthwise_tiles", alone(2, 24, 20, 28, 3, wide=144, after="spelt_out")),
    "expanded, deep": ("depthwise_tiles", alone(3, 112, 7, 7, 5, wide=200)),
    "block": (r"depthwise_tiles .* \+ excite", block(3, 40, 14, 14, 5, wide=240)),
    "block, strided": (r"depthwise_tiles .* \+ excite", block(2, 16, 30, 75, 3, "stride=2, pad=same", 90)),
    "block, not expanded": (r"depthwise_tiles .* \+ excite", block(1, 32, 33, 36, 3)),
    "depthwise and mean": (
        r"depthwise_tiles .* \+ global_pool",
        depthwise(2, 40, 9, 9, 3) + "output y = mean(b, axes=[2, 3])",
    ),
    "excite": (".*excite", image(19, 120, 9, 7) + excited("x", 120, 30)),
    "excite, wide": (".*excite", image(1, 888, 4, 5) + excited("x", 888, 222, "avg_pool(window=[4, 5])")),
    "excite, of linear layers": (".*excite", LINEAR_EXCITE),
    "gated conv": ("gated_conv", gated(3, 240, 9, 13, 40)),
    "gated conv, ragged": ("gated_conv", gated(2, 75, 30, 21, 27, "f32[{}]")),
    "gated conv, thin": ("gated_conv", gated(2, 32, 40, 33, 16)),
    "global mean": ("global_pool", pooled(9, 200, 7, 9, "global_avg_pool")),
    "global mean, in chunks": ("global_pool", pooled(1, 40, 70, 61, "mean(axes=[2, 3], keep=false)")),
    "global maximum": ("global_pool", pooled(2, 72, 50, 50, "max_pool(window=50)")),
    "global maximum of floats": ("global_pool", pooled(1, 44, 50, 50, "max_pool(window=50)", "f16")),
    "mean of planes": (
        "global_pool",
        "input x: u8[4, 4, 150, 99](scale=0.1)\noutput y = mean(x, axes=[2, 3])",
    ),
    "group norm": ("group_moments", group_normed(3, 40, 9, 11, 4)),
    "instance norm, large": ("group_moments", group_normed(1, 6, 190, 181, 6, "add(x) |> cast(f16)")),
    "average": ("sliding_pool", pooled(2, 40, 17, 15, "avg_pool(window=3, stride=1, pad=1)")),
    "average, counting padding": (
        "sliding_pool",
        pooled(2, 19, 16, 14, "avg_pool(window=[5, 3], stride=2, pad=1, ceil=true, count_pad=true)"),
    ),
    "maximum": ("sliding_pool", pooled(2, 64, 20, 20, "max_pool(window=5, stride=1, pad=2)")),
    "maximum of floats": (
        "sliding_pool",
        pooled(1, 12, 21, 9, "max_pool(window=3, stride=2, pad=1, dilation=2)", "bf16"),
    ),
    "maximum in 3-D": ("sliding_pool", VOLUME + "max_pool(x, window=3, stride=[1, 2, 2], pad=1) |> rounded"),
    "average in 3-D": ("sliding_pool", VOLUME + "avg_pool(x, window=2, stride=2, ceil=true)"),
    "7x7 on tensor cores": ("depthwise_mma", alone(2, 40, 31, 70, 7, after="smooth")),
    "small images on tensor cores": ("depthwise_mma", alone(9, 75, 7, 7, 5, after="cast(f16)")),
    "13x11, unevenly padded": ("depthwise_mma", alone(5, 12, 19, 21, "13, 11", "pad=[[0, 4], [9, 1]]")),
    "dilated on tensor cores": ("depthwise_mma", alone(2, 32, 20, 23, "6, 5", "dilation=[3, 2], pad=[6, 4]")),
    "group norm in one pass": ("group_norm_tiles", group_normed(3, 120, 9, 11, 8)),
    "group norm in a cluster": ("group_norm_tiles", group_normed(2, 6, 90, 81, 6, "add(x) |> cast(f16)")),
    "two tiles": (TWICE, alone(3, 40, 75, 50, 5, "stride=2, pad=[[4, 1], [2, 2]]")),
    "two tiles, dilated": (TWICE, alone(2, 32, 53, 90, 3, "dilation=2, pad=2")),
    "two tiles, expanded": (TWICE, block(3, 16, 77, 110, 3, "stride=2, pad=1", 96)),
    "gated conv, by unsigned bytes": ("gated_conv", gated(2, 144, 9, 13, 24, "u8[{}](scale=0.004)")),
    "odd channels, between steps": (
        r"depthwise \d",
        depthwise(2, 16, 11, 9, 3, wide=58) + "output y = max_pool(b, window=2)",
    ),
    "softmax of many short rows": ("softmax", image(2, 5, 190, 180) + "output y = softmax(x, axis=1)"),
    "wide maximum": (
        "sliding_pool, in two passes",
        pooled(2, 40, 21, 19, "max_pool(window=[13, 9], stride=1, pad=[6, 3]) |> rounded"),
    ),
}
# The kernels that are always tested as they run where they fill the GPU.
FOR_LARGE_BATCHES = (TWICE, "depthwise_mma", "sliding_pool, in two passes")
