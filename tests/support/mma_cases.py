"""Graph bodies for the mma.sync kernels, each with the kernels that must take it. Sizes may be names."""

import matmul_cases
from conv_cases import upsampled
from hopper_cases import activated_by, followed, rounded_before_each_sum


def conv(shape, k, window, options="pad=same", groups=1, zero_point=-5, rest="", dtype="i8", border=False):
    """`rest` follows the bias. With a `border`, the image passes through a pool and lies as in a network."""
    layout = ", layout=nhwc" * (len(shape) == 4)
    image = f"{dtype}[{', '.join(map(str, shape))}](scale=0.02, zero_point={zero_point}{layout})"
    return f"""input {"image" if border else "x"}: {image}
    param s: f32[{k}]
    param w: i8[{k}, {shape[1] // groups}, {str(list(window))[1:-1]}](scale=s, axis=0)
    param b: f32[{k}]
    {"x = max_pool(image, window=1)" * border}
    a = conv(x, w, groups={groups}, {options}) |> bias(b) {rest}
    output y = rounded(a)"""


def grouped(width, groups, n=2, h=13, w=17, options="pad=1", **more):
    return conv((n, width * groups, h, w), width * groups, (3, 3), options, groups, **more)


def halves(dtype, c, k):
    return f"""input x: {dtype}[3, {c}, 11, 9]
    param w: {dtype}[{k}, {c}, 3, 3]
    output y = conv(x, w, pad=1) |> relu |> cast({dtype})"""


CONV, SPLIT, HALO = ("mma_conv",), ("mma_split",), ("mma_halo",)
ALL = CONV + SPLIT + HALO
CASES = {
    "pixelwise": (CONV, conv((3, 256, 13, 11), 256, (1, 1), rest="|> add(x)")),
    "pixelwise, ragged": (CONV + SPLIT, conv((3, 24, 13, 11), 139, (1, 1), "stride=2")),
    "window": (ALL, conv((2, 64, 19, 21), 64, (3, 3), rest="|> add(x)", border=True)),
    "window, deep": (CONV + SPLIT, conv((1, 200, 7, 9), 72, (3, 3), "pad=2, dilation=2", zero_point=0)),
    "window, uneven": (ALL, conv((2, 17, 21, 19), 35, (5, 2), "pad=same, stride=[2, 3]")),
    "upsampled": (ALL, upsampled(conv((2, 64, 19, 21), 64, (3, 3), rest="|> add(x)", border=True))),
    "unsigned": (CONV, conv((2, 32, 9, 10), 16, (3, 3), zero_point=90, dtype="u8")),
    "long window": (CONV, conv((2, 16, 150), 24, (33,))),
    "volume": (ALL, conv((2, 16, 5, 9, 8), 40, (3, 3, 3), "pad=1, stride=[1, 2, 2]")),
    "groups of 4": (HALO, grouped(4, 32, h=28, w=29)),
    "groups of 8, strided": (HALO, grouped(8, 21, options="pad=1, stride=2", border=True)),
    "groups of 16, small images": (HALO, grouped(16, 6, 9, 7, 7, rest="|> add(x)")),
    "groups of 24": (SPLIT + HALO, activated_by("smooth", grouped(24, 5))),
    "groups of 56": (CONV + HALO, grouped(56, 3, options="pad=2, dilation=2", zero_point=0)),
    "groups of 5 to 3": (CONV + HALO, conv((2, 55, 9, 12), 33, (3, 3), groups=11)),
    "depthwise volume": (HALO, conv((1, 54, 4, 9, 9), 54, (3, 3, 3), groups=54)),
    "joined groups": (HALO, followed(rounded_before_each_sum(grouped(32, 3, rest="|> add(x)", border=True)))),
    "groups to f32": (HALO, grouped(24, 3).replace("rounded(a)", "relu(a)")),
    "f16 conv": (CONV, halves("f16", 20, 44)),
    "bf16": (SPLIT, matmul_cases.floats("3, 41", 203, 120, "bf16", "|> cast(bf16)")),
    "row scales": (CONV + SPLIT, matmul_cases.row_scales("3, 61", 400, 360, "|> requantize(scale=0.05)")),
    "block scales": (CONV, matmul_cases.block_scales("3, 61", 1000, 250, block=256)),
    "short blocks": (CONV, matmul_cases.block_scales("130", 150, 96, block=32, dtype="f32")),
    "long blocks": (CONV, matmul_cases.block_scales("2, 60", 700, 128, block=512)),
    "quantized blocks": (CONV, matmul_cases.quantizing("3, 61", 256, 500, rest="")),
    "quantized wide blocks": (CONV, matmul_cases.quantizing("3, 31", 128, 384, block="block=256")),
    "quantized rows": (CONV, matmul_cases.quantizing("2, 65", 96, 90, block="", rest="|> relu")),
    "patches": (CONV, matmul_cases.patches(3, 58, 72, 14, 120)),
}
