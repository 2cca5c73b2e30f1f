"""The layers of the sweep: ordinary ones of each kind, on int8 images that are channels last."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import opgraph

ROUNDED = "requantize(0.05, 0)"
# Channels and sides, from a network's first stage to its last.
STAGES = ((32, 112), (64, 56), (128, 28), (256, 14), (512, 7))
WIDE_STAGES = ((96, 56), (240, 28), (672, 14), (1152, 7))


@dataclass(frozen=True)
class Layer:
    """`body` makes `y` from `x`, which has `shape` after its batch axis."""

    kind: str
    about: str
    shape: tuple[int, ...]
    body: str
    dtype: str = "i8"

    def __str__(self) -> str:
        return f"{self.kind}, {self.about}, on {self.dtype} {'×'.join(map(str, self.shape))}"

    def graph(self) -> opgraph.Graph:
        """Its ports are channels last, but that floats come channels first, as from PyTorch."""
        (channels, *sides), rank = self.shape, len(self.shape) + 1
        shape = self.shape if self.dtype == "f32" else (*sides, channels)
        order = [*range(rank)] if self.dtype == "f32" else [0, rank - 1, *range(1, rank - 1)]
        return opgraph.parse(f"""opgraph 1
        graph layer(N=1) {{
          input image: {self.dtype}[N, {", ".join(map(str, shape))}]{"(scale=0.04)" * (self.dtype == "i8")}
          x = transpose(image, {order})
          {self.body}
          output out = transpose(y, {[0, *range(2, rank), 1]})
        }}""")


def _weights(name: str, shape: tuple[int, ...], outputs: int, terms: int) -> str:
    """On a scale that lets a sum of so many random terms span the result's range."""
    sizes = ", ".join(map(str, shape))
    return f"param {name}: i8[{sizes}](scale={0.01 / math.sqrt(terms):.3g})\nparam {name}_b: f32[{outputs}]\n"


def _conv(inputs: int, outputs: int, window: tuple[int, ...], **given: int | str) -> str:
    """`given` has its attributes, and may name its source `x`, its activation `act` and its result `y`."""
    x, act, y = given.pop("x", "x"), given.pop("act", "relu"), given.pop("y", "y")
    depth = inputs // int(given.get("groups", 1))
    given.setdefault("pad", str([int(given.get("dilation", 1)) * (taps // 2) for taps in window]))
    attributes = ", ".join(f"{key}={value}" for key, value in given.items())
    weights = _weights(f"w_{y}", (outputs, depth, *window), outputs, depth * math.prod(window))
    return f"{weights}{y} = conv({x}, w_{y}, {attributes}) |> bias(w_{y}_b) |> {act} |> {ROUNDED}\n"


def _transposed(inputs: int, outputs: int, taps: int, stride: int, pad: int, output_pad: int) -> str:
    weights = _weights("w", (inputs, outputs, taps, taps), outputs, inputs * taps**2 // stride**2)
    attributes = f"stride={stride}, pad={pad}, output_pad={output_pad}"
    return f"{weights}y = conv_transpose(x, w, {attributes}) |> bias(w_b) |> {ROUNDED}"


def _convs() -> Iterator[Layer]:
    for (c, side), (taps, stride) in product(STAGES, ((1, 1), (3, 1), (3, 2), (5, 1))):
        body = _conv(c, c * stride, (taps, taps), stride=stride, act="silu")
        yield Layer("dense", f"{taps}×{taps}/{stride}", (c, side, side), body)
    for (c, k, side), taps in product(
        ((16, 16, 160), (24, 72, 56), (58, 58, 28), (184, 80, 14), (32, 2, 128)), (1, 3)
    ):
        yield Layer("dense", f"{taps}×{taps} to {k}", (c, side, side), _conv(c, k, (taps, taps)))
    for window in ((1, 7), (7, 1), (1, 3)):
        yield Layer("dense", f"{window[0]}×{window[1]}", (160, 17, 17), _conv(160, 192, window))
    for (c, side), dilation in product(STAGES[1:4], (2, 4, 12)):
        yield Layer(
            "dilated", f"by {dilation}", (c, 2 * side, 2 * side), _conv(c, c, (3, 3), dilation=dilation)
        )
    for width, (groups, side), stride in product(
        (2, 4, 8, 16, 24, 32, 56, 64, 128), ((16, 28), (8, 14)), (1, 2)
    ):
        c = width * groups
        body = _conv(c, c, (3, 3), groups=groups, stride=stride)
        yield Layer("grouped", f"3×3/{stride} in groups of {width}", (c, side, side), body)
    for (c, side), (taps, stride) in product(WIDE_STAGES, ((3, 1), (3, 2), (5, 1), (5, 2), (7, 1))):
        body = _conv(c, c, (taps, taps), groups=c, stride=stride)
        yield Layer("depthwise", f"{taps}×{taps}/{stride}", (c, side, side), body)
    for (c, side), window, stride in product(STAGES[1:], ((3, 3, 3), (1, 3, 3), (3, 1, 1)), (1, 2)):
        about = f"{'×'.join(map(str, window))}/{stride}"
        yield Layer("3-D", about, (c, 8, side, side), _conv(c, c, window, stride=stride))
    for c, taps, stride in product((64, 512), (3, 9), (1, 2)):
        yield Layer("1-D", f"{taps}/{stride}", (c, 2000), _conv(c, c, (taps,), stride=stride))
    for (c, side), (taps, pad, more) in product(STAGES[1:], ((2, 0, 0), (3, 1, 1), (4, 1, 0))):
        body = _transposed(c, c // 2, taps, stride=2, pad=pad, output_pad=more)
        yield Layer("transposed", f"{taps}×{taps}/2", (c, side, side), body)


def _stems() -> Iterator[Layer]:
    windows = ((3, 1, 32), (3, 2, 16), (3, 2, 32), (5, 2, 64), (7, 2, 64), (4, 4, 96), (11, 4, 64))
    for dtype, start in (("f32", "x"), ("u8", "(cast(x) - 128) / 58")):
        pixels = f"pixels = requantize({start}, 0.02, 0)\n"
        for (taps, stride, k), c in product(windows, (3, 1)):
            body = _conv(
                c, k, (taps, taps), x="pixels", stride=stride, pad=0 if taps == stride else taps // 2
            )
            yield Layer("stem", f"{taps}×{taps}/{stride} to {k}", (c, 224, 224), pixels + body, dtype)
        body = _conv(3, 64, (3, 7, 7), x="pixels", stride="[1, 2, 2]")
        yield Layer("stem", "3×7×7/2 to 64", (3, 16, 112, 112), pixels + body, dtype)


def _between_convs() -> Iterator[Layer]:
    for c, side in WIDE_STAGES:
        vectors = f"param g: f32[{c}]\nparam b: f32[{c}]\n"
        half = f"a = slice(x, [0], [{c // 2}], axes=[1])\nb = slice(x, [{c // 2}], [{c}], axes=[1])\n"
        regrouped = "y = reshape(x, [N, {}]) |> transpose({}) |> reshape([N, {}])".format
        excite = f"p = global_avg_pool(x) |> {ROUNDED}\n" + _conv(c, c // 4, (1, 1), x="p", y="h")
        excite += _conv(c // 4, c, (1, 1), x="h", y="gate", act="sigmoid")
        layers = {
            ("pool", "global"): f"y = global_avg_pool(x) |> {ROUNDED}",
            ("pool", "max 2×2/2"): "y = max_pool(x, 2)",
            ("pool", "max 3×3/2"): "y = max_pool(x, 3, 2, 1)",
            ("pool", "max 5×5/1"): "y = max_pool(x, 5, 1, 2)",
            ("pool", "average 2×2/2"): f"y = avg_pool(x, 2) |> {ROUNDED}",
            ("pool", "average 3×3/1"): f"y = avg_pool(x, 3, 1, 1) |> {ROUNDED}",
            ("norm", "layer"): f"{vectors}y = layer_norm(x, g, b, axis=1) |> {ROUNDED}",
            ("norm", "group"): f"{vectors}y = group_norm(x, g, b, 8) |> silu |> {ROUNDED}",
            ("pointwise", "prelu"): f"{vectors}y = prelu(x, g) |> {ROUNDED}",
            ("pointwise", "squeeze-and-excite"): f"{excite}y = x * gate |> {ROUNDED}",
            ("pointwise", "bias and relu, then 1×1"): f"{vectors}r = bias(x, b, 1) |> relu |> {ROUNDED}\n"
            + _conv(c, 128, (1, 1), x="r"),
            ("copy", "nearest resize"): "y = resize(x, scale=2)",
            ("copy", "linear resize"): f"y = resize(x, scale=2, mode=linear) |> {ROUNDED}",
            ("copy", "concat"): f"{half}y = concat(b, a)",
            ("copy", "odd concat"): "y = concat(slice(x, [3], [61], axes=[1]), x)",
            ("copy", "reflected pad"): "y = pad(x, [[0, 0], [0, 0], [1, 1], [1, 1]], mode=reflect)",
            ("copy", "channel shuffle"): regrouped(
                f"2, {c // 2}, {side}, {side}", [0, 2, 1, 3, 4], f"{c}, {side}, {side}"
            ),
            ("copy", "pixel shuffle"): regrouped(
                f"{c // 4}, 2, 2, {side}, {side}", [0, 1, 4, 2, 5, 3], f"{c // 4}, {2 * side}, {2 * side}"
            ),
        }
        yield from (Layer(kind, about, (c, side, side), body) for (kind, about), body in layers.items())


def layers() -> list[Layer]:
    return [*_convs(), *_stems(), *_between_convs()]


def rare_layers() -> list[Layer]:
    """Layers that few networks have, each as in the network that it names."""
    upscaling = _transposed(56, 1, 9, stride=3, pad=4, output_pad=2)
    filters = "samples = requantize(x, 0.02, 0)\n" + _conv(1, 80, (251,), x="samples", pad=0)
    return [
        Layer("transposed", "9×9/3 to 1 (FSRCNN)", (56, 128, 128), upscaling),
        Layer("dense", "9×9 to 3 (style transfer)", (32, 224, 224), _conv(32, 3, (9, 9))),
        Layer("1-D", "128 in groups of 48 (wav2vec 2.0)", (768, 500), _conv(768, 768, (128,), groups=16)),
        Layer("stem", "251 to 80 (SincNet)", (1, 3200), filters, "f32"),
        Layer("depthwise", "31×31 (RepLKNet)", (128, 56, 56), _conv(128, 128, (31, 31), groups=128)),
        *(
            Layer("depthwise", "3×3×3 (X3D)", (c, 16, side, side), _conv(c, c, (3, 3, 3), groups=c))
            for c, side in ((54, 56), (216, 14))
        ),
    ]
