"""Graph bodies with every kind of dense conv, for `hopper_cases.UNIT`. Any size of an image may be a name."""

BYTES = "(scale=0.02, zero_point=-5)"


def listed(*sizes):
    return ", ".join(map(str, sizes))


def layer(x, name, shape, options="", op="conv", filters=None):
    """Statements that end with a conv and its bias, for more of an expression to follow."""
    filters, axis = filters or shape[op != "conv"], int(op != "conv")
    return f"""param {name}_s: f32[{shape[axis]}]
    param {name}_w: i8[{listed(*shape)}](scale={name}_s, axis={axis})
    param {name}_b: f32[{filters}]
    {name} = {op}({x}, {name}_w{", " * bool(options)}{options}) |> bias({name}_b)"""


def made(shape, zero_point=-5, dtype="i8"):
    """An image `x` that a step writes, so that it lies as its readers like."""
    return f"""input raw: f32[{listed(*shape)}]
    x = quantize(raw, scale=0.03, zero_point={zero_point}, dtype={dtype})\n"""


def conv(shape, filters, window, options="pad=same", groups=1, zero_point=-5):
    weights = (filters, shape[1] // groups, *window)
    return (
        made(shape, zero_point)
        + layer("x", "a", weights, f"{options}, groups={groups}")
        + "\noutput y = rounded(a)"
    )


def pooled(body):
    return body.replace("output y =", "kept =") + "\noutput y = max_pool(kept, window=2)"


def upsampled(body, options="scale=2"):
    resized = f"\nlarge = resize(kept, {options})\noutput y = max_pool(large, window=1)"
    return body.replace("output y =", "kept =") + resized


def pyramid(n, h, w):
    """A detector's way up: the small image has another reader, and the large one is part of a concat."""
    return f"""{made((n, 48, h, w))}
    input skip: i8[{n}, 32, 2 * {h}, 2 * {w}](scale=0.02, zero_point=-128, layout=nhwc)
    small = unit(x, 48, 64) |> rounded
    output z = unit(small, 64, 16, taps=3) |> rounded
    both = concat(unit(skip, 32, 32) |> rounded, resize(small, scale=2))
    output y = unit(both, 96, 24, taps=3) |> rounded"""


def transposed(shape, filters, window, options, zero_point=-128, dtype="i8", groups=1):
    weights, options = (shape[1], filters // groups, *window), f"{options}, groups={groups}"
    body = layer("x", "a", weights, options, "conv_transpose", filters)
    return made(shape, zero_point, dtype) + body + "\noutput y = requantize(a, scale=0.03)"


def decoder(n, h, w, c, filters):
    """A U-Net's way up: a transposed conv writes its part of a concat, which a padded conv reads."""
    return f"""{made((n, c, h, w), -100)}
    input skip: i8[{n}, 32, 2 * {h}, 2 * {w}](scale=0.02, zero_point=-128, layout=nhwc)
    {layer("x", "a", (c, filters, 2, 2), "stride=2", "conv_transpose")} |> rounded
    both = concat(unit(skip, 32, 32) |> rounded, a)
    output y = unit(both, {32 + filters}, 24, taps=3) |> rounded"""


def stem(shape, filters, window, options, pool="", source="f32"):
    """From floats, from a photo's bytes, or from an image that is quantized already."""
    x = {
        "f32": made(shape, -14),
        "u8": made(shape, 120, "u8"),
        "i8": f"input x: i8[{listed(*shape)}]{BYTES}\n",
        "photo": f"""input raw: u8[{listed(*shape)}](layout=nhwc)
        param mean: f32[{shape[1]}, 1, 1]
        x = sub(raw, 120.5) |> div(58) |> sub(mean) |> requantize(scale=0.019, zero_point=-14)\n""",
    }[source]
    last = f"max_pool(b, {pool})" if pool else "b"
    return f"{x}{layer('x', 'a', (filters, shape[1], *window), options)}\nb = rounded(a)\noutput y = {last}"


def normed(n, c, h, w, filters):
    """DenseNet's norm and relu, on some of an image's channels."""
    return f"""input x: i8[{n}, {c + 32}, {h}, {w}](scale=0.02, zero_point=-5, layout=nhwc)
    param gain: f32[{c}, 1, 1]
    param shift: f32[{c}, 1, 1]
    a = slice(x, [0], [{c}], [1]) |> mul(gain) |> add(shift) |> rounded
    output y = unit(a, {c}, {filters}) |> requantize(scale=0.03)"""


def gated(n, c, h, w, filters, gate=f"i8[{{}}]{BYTES}"):
    return f"""input gate: {gate.format(listed(n, c, 1, 1))}
    input x: i8[{n}, {c}, {h}, {w}](scale=0.02, zero_point=-5, layout=nhwc)
    input before: i8[{n}, {filters}, {h}, {w}](scale=0.02, layout=nhwc)
    a = mul(gate, x) |> requantize(scale=0.015, zero_point=9)
    output y = unit(a, {c}, {filters}) |> add(before) |> requantize(scale=0.03)"""


JOINED = "pointwise + hopper_conv"
CASES = {
    "3-D, boxes": ("hopper_conv box", conv((2, 64, 3, 13, 20), 64, (3, 3, 3))),
    "3-D, strided": ("hopper_conv im2col", conv((2, 128, 5, 9, 11), 72, (3, 3, 3), "stride=2, pad=1")),
    "3-D, zero padding": ("hopper_conv", conv((1, 32, 6, 7, 9), 32, (3, 2, 3), "pad=2, dilation=2", 1, 0)),
    "3-D, planes": ("hopper_conv halo", conv((2, 32, 3, 5, 6), 45, (1, 3, 3))),
    "1-D, far taps": ("hopper_conv im2col", conv((2, 48, 900), 40, (3,), "pad=300, dilation=300", 1, 0)),
    "1-D, strided": ("hopper_conv im2col", conv((3, 32, 500), 64, (5,), "pad=2, stride=3")),
    "1-D, a long window": ("hopper_conv halo", conv((2, 16, 700), 16, (531,))),
    "1-D, a long window of kept weights": ("hopper_conv halo", conv((9, 16, 900), 16, (301,))),
    "boxes, a large window": ("hopper_conv box", conv((2, 144, 19, 27), 96, (9, 9))),
    "boxes, strided": ("hopper_conv box", conv((2, 32, 31, 47), 64, (3, 3), "stride=2, pad=1")),
    "boxes, zero padding": ("hopper_conv box", conv((2, 24, 17, 30), 20, (5, 4), zero_point=0)),
    "boxes, streamed": ("hopper_conv box", conv((9, 1040, 8, 16), 64, (3, 3))),
    "pooled": ("pooled", pooled(conv((2, 32, 19, 27), 40, (3, 3)))),
    "pooled, and kept": ("pooled", pooled(conv((2, 64, 16, 24), 64, (3, 3))) + "\noutput z = kept"),
    "upsampled": ("upsampling hopper_conv", upsampled(conv((2, 32, 19, 27), 40, (3, 3)))),
    "upsampled, unevenly": (
        "upsampling hopper_conv",
        upsampled(conv((2, 64, 9, 11), 139, (1, 1)), "scale=[1, 3]") + "\noutput z = kept",
    ),
    "upsampled, in 3-D": ("upsampling hopper_conv", upsampled(conv((1, 32, 3, 5, 6), 48, (3, 3, 3)))),
    "upsampled, in a concat": ("upsampling hopper_conv", pyramid(2, 7, 9)),
    "wide groups": ("hopper_conv", conv((2, 336, 9, 10), 336, (3, 3), groups=2)),
    "narrow groups": ("hopper_conv", conv((2, 120, 12, 15), 120, (3, 3), "pad=1, stride=2", groups=5)),
    "few filters, channels last": (
        "hopper_conv",
        conv((2, 32, 9, 11), 3, (3, 3)).replace("rounded(a)", "transpose(rounded(a), [0, 2, 3, 1])"),
    ),
    "odd groups": ("hopper_conv", conv((2, 63, 9, 10), 75, (1, 1), groups=3)),
    "transposed, in a concat": ("hopper_conv", decoder(2, 7, 9, 64, 32)),
    "transposed, ragged": ("hopper_conv", transposed((2, 40, 7, 9), 21, (3, 2), "stride=[3, 2]", 7, "u8")),
    "transposed, 3-D": ("hopper_conv", transposed((1, 32, 3, 5, 6), 48, (2, 2, 2), "stride=2")),
    "transposed, overlapping": ("hopper_conv", transposed((2, 48, 7, 9), 40, (4, 3), "stride=2, pad=1")),
    "transposed, depthwise": (
        "hopper_conv",
        transposed((2, 21, 3, 4), 21, (10, 8), "stride=[5, 4]", groups=21).replace(
            "a, scale=0.03", "a, scale=0.005"
        ),
    ),
    "phases": ("phases", transposed((2, 48, 7, 9), 40, (4, 3), "stride=2, pad=1")),
    "phases, zero padding": (
        "phases",
        transposed((2, 24, 7, 9), 16, (3, 5), "stride=2, pad=1, output_pad=1", 0),
    ),
    "phases, 1-D": ("phases", transposed((2, 32, 70), 16, (2,), "stride=3, dilation=2", 140, "u8", 2)),
    "stem, 3×3": ("stem", stem((2, 3, 44, 72), 32, (3, 3), "stride=2, pad=1")),
    "stem, 3-D": ("stem", stem((1, 3, 5, 20, 36), 64, (3, 7, 7), "stride=[1, 2, 2], pad=same")),
    "stem, 1-D": ("stem", stem((2, 1, 1001), 100, (10,), "stride=5", source="u8")),
    "stem, dilated": ("stem", stem((2, 4, 19, 21), 12, (2, 5), "dilation=3, pad=2", source="i8")),
    "stem, of a photo": ("stem", stem((2, 3, 45, 52), 96, (4, 4), "stride=4", source="photo")),
    "stem, grey": ("stem", stem((2, 1, 45, 51), 64, (11, 11), "stride=4, pad=5", source="photo")),
    "stem, grey and dilated": (
        "stem",
        stem((1, 1, 4, 21, 24), 20, (1, 5, 3), "stride=[1, 3, 1], dilation=[1, 2, 1], pad=2", source="u8"),
    ),
    "stem, pooled": (
        "stem",
        stem((2, 3, 45, 51), 40, (7, 7), "stride=2, pad=3", "window=3, stride=2, pad=1"),
    ),
    "stem, ragged pool": (
        "stem",
        stem((2, 2, 67, 70), 64, (11, 11), "stride=4", "window=[3, 2], stride=2, ceil=true", "photo"),
    ),
    "stem on wgmma": (
        "hopper_stem",
        stem((2, 3, 44, 72), 64, (7, 7), "stride=2, pad=3", "window=3, stride=2, pad=1"),
    ),
    "norm before": (JOINED, normed(3, 352, 13, 15, 128)),
    "norm before, thin": (JOINED, normed(3, 24, 23, 25, 40)),
    "gate before": (JOINED, gated(5, 184, 7, 9, 40)),
    "gate before, one image": (JOINED, gated(1, 72, 14, 14, 24, "f32[{}]")),
}
