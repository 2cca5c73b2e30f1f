"""Random int8 networks that are full of concats, splits, shuffles and padded convs."""

import random
from dataclasses import dataclass, replace

from networks import compiled

BLOCKS = """opgraph 1
block layer(x, c, k, taps=1, dilation=1, groups=1, scale=0.002, zero=-7) {
  param w: i8[k, c, taps, taps](scale=scale)
  return conv(x, w, pad=same, dilation=dilation, groups=groups) |> requantize(scale=0.05, zero_point=zero)
}
block norm(x, c) {
  param g: f32[c, 1, 1]
  param b: f32[c]
  return mul(x, g) |> bias(b, axis=1) |> leaky_relu(slope=0.5) |> requantize(scale=0.05, zero_point=-7)
}
block stored(x) { return requantize(x, scale=0.05, zero_point=-7) }
block mixed(x, n, groups, each, h, w) {
  cut = reshape(x, shape=[n, groups, each, h, w]) |> transpose(order=[0, 2, 1, 3, 4])
  return reshape(cut, shape=[n, -1, h, w])
}
block spread(x, n, c, h, w) {
  cut = reshape(x, shape=[n, c, 2, 2, h, w]) |> transpose(order=[0, 1, 4, 2, 5, 3])
  return reshape(cut, shape=[n, c, 2 * h, 2 * w])
}
block gathered(x, n, c, h, w) {
  cut = reshape(x, shape=[n, c, h, 2, w, 2]) |> transpose(order=[0, 1, 3, 5, 2, 4])
  return reshape(cut, shape=[n, 4 * c, h, w])
}
"""
SIZES = {"N": (1, 3), "H": (1, 9), "W": (1, 9)}
WIDTHS = ((16, 32, 48), (16, 32, 24, 8), (12, 20, 16, 36), (3, 7, 16, 22, 58))
WIDEST = 200


def plan_of(body, **dims):
    listed = ", ".join(f"{name}={size}" for name, size in ({"N": 2, "H": 3, "W": 5} | dims).items())
    return compiled(f"{BLOCKS}graph g({listed}) {{\n{body}\n}}")


def conv_of(name, c, k, taps=1, dilation=1, groups=1):
    scale = 0.014 / (c // groups * taps * taps) ** 0.5
    return f"layer({name}, {c // groups}, {k}, {taps}, {dilation}, {groups}, {scale:.6f})"


@dataclass(frozen=True)
class Image:
    name: str
    channels: int
    is_large: bool = False

    @property
    def size(self):
        return "2 * H, 2 * W" if self.is_large else "H, W"


class Network:
    def __init__(self, seed):
        self.random, self.widths = random.Random(seed), WIDTHS[seed % len(WIDTHS)]
        self.images, self.unread, self.parts = [Image("x", self.width())], set(), []
        layout = ", layout=nhwc" * (seed % 3 > 0)
        self.lines = [f"input x: i8[N, {self.images[0].channels}, H, W](scale=0.05, zero_point=-7{layout})"]

    def width(self):
        return self.random.choice(self.widths)

    def pick(self, like=None):
        """Mostly a recent image."""
        fitting = [image for image in self.images if like is None or image.is_large == like.is_large]
        return self.random.choice(fitting[-3:] if self.random.random() < 0.7 else fitting)

    def add(self, call, x, *others, **changes):
        image = replace(x, name=f"v{len(self.images)}", **changes)
        self.lines.append(f"{image.name} = {call}")
        self.images.append(image)
        self.unread = self.unread - {x, *others} | {image}
        return image

    def conv(self, x, k=None):
        k, (taps, dilation) = k or self.width(), self.random.choice([(1, 1), (3, 1), (3, 1), (2, 1), (3, 2)])
        return self.add(conv_of(x.name, x.channels, k, taps, dilation), x, channels=k)

    def depthwise(self, x):
        self.add(conv_of(x.name, x.channels, x.channels, 3, 1, x.channels), x)

    def join(self, parts):
        if (channels := sum(part.channels for part in parts)) > WIDEST:
            return parts[-1]
        self.parts = parts
        return self.add(f"concat({', '.join(part.name for part in parts)})", *parts, channels=channels)

    def concat(self, x):
        self.conv(self.join([x, *(self.pick(x) for _ in range(self.random.randint(0, 2)))]))

    def dense(self, x):
        """Grows the last concat, at either end."""
        parts = self.parts or [x]
        new = self.conv(self.random.choice([parts[-1], self.join(parts)]))
        self.join([*parts, new] if self.random.random() < 0.8 else [new, *parts])

    def cut(self, x, start, stop):
        return self.add(f"slice({x.name}, [{start}], [{stop}], [1])", x, channels=stop - start)

    def split(self, x):
        first, second = self.width(), self.width()
        x = self.conv(x, first + second)
        a, b = self.cut(x, 0, first), self.cut(x, first, first + second)
        self.join([*self.random.choice([[a, b], [a, b], [a], [b, a]]), self.conv(b)])

    def slice(self, x):
        start = self.random.choice([0, 16, x.channels // 2, 5]) % x.channels
        self.cut(x, start, self.random.choice([x.channels, min(start + self.width(), x.channels)]))

    def shuffle(self, x):
        if groups := [n for n in (2, 3, 4) if x.channels % n == 0]:
            n = self.random.choice(groups)
            self.add(f"mixed({x.name}, N, {n}, {x.channels // n}, {x.size})", x)

    def rescale(self, x):
        c, mode = x.channels, self.random.choice(["moved", "moved", "nearest", "linear"])
        if x.is_large and mode == "moved" and 4 * c <= WIDEST:
            self.add(f"gathered({x.name}, N, {c}, H, W)", x, channels=4 * c, is_large=False)
        elif x.is_large:
            self.add(f"max_pool({x.name}, window=2)", x, is_large=False)
        elif mode == "moved" and c % 4 == 0:
            self.add(f"spread({x.name}, N, {c // 4}, H, W)", x, channels=c // 4, is_large=True)
        else:
            linear = ", mode=linear) |> stored(" * (mode == "linear")
            self.add(f"resize({x.name}, scale=2{linear})", x, is_large=True)

    def pointwise(self, x):
        other = self.pick(x)
        if other.channels == x.channels:
            self.add(f"add({x.name}, {other.name}) |> stored", x, other)
        else:
            self.add(f"norm({x.name}, {x.channels})", x)

    def pool(self, x):
        self.add(f"max_pool({x.name}, window=3, stride=1, pad=1)", x)

    def stack(self, x):
        """Joins along another axis, and takes one part back."""
        axis, other = self.random.choice([0, 2, 3]), self.conv(x, x.channels)
        size = ["N", "", *x.size.split(", ")][axis]
        joined = f"concat({x.name}, {other.name}, axis={axis})"
        if self.random.random() < 0.5:
            joined = conv_of(joined, x.channels, x.channels, 3)
        self.add(f"slice({joined}, [{size}], [2 * {size}], [{axis}])", x, other)

    def body(self, count):
        kinds = [self.conv, self.concat, self.dense, self.split, self.slice, self.shuffle, self.rescale] * 2
        for _ in range(count):
            self.random.choice(
                [*kinds, self.depthwise, self.pointwise, self.pointwise, self.pool, self.stack]
            )(self.pick())
        for image in self.images[1:]:
            if image in self.unread or self.random.random() < 0.03:
                ends = [
                    image.name,
                    f"dequantize({image.name})",
                    f"dequantize({image.name}) |> flatten",
                    f"transpose({image.name}, order=[0, 2, 3, 1])",
                    *[conv_of(image.name, image.channels, 16, 3)] * 2,
                ]
                self.lines.append(f"output y{image.name} = {self.random.choice(ends)}")
        return "\n".join(self.lines)


def random_plan(seed, count=8):
    network = Network(seed)
    network.conv(network.images[0])
    return plan_of(network.body(count))


def start(channels):
    """An image `a` that a conv has stored."""
    x = "input x: i8[N, 16, H, W](scale=0.05, zero_point=-7, layout=nhwc)"
    return f"{x}\na = {conv_of('x', 16, channels)}\n"


def shuffle_units(half, count):
    lines = [f"{start(2 * half)}s0 = a"]
    for i in range(count):
        branch = conv_of(f"slice(s{i}, [{half}], [{2 * half}], [1])", half, half)
        lines += [
            f"s{i + 1} = concat(slice(s{i}, [0], [{half}], [1]), {branch}) |> mixed(N, 2, {half}, H, W)"
        ]
    return "\n".join([*lines, f"output y = {conv_of(f's{count}', 2 * half, 16, 3)}"])


def dense_block(growth, count):
    lines, parts = [start(32)], ["a"]
    for i in range(count):
        channels, joined = 32 + i * growth, f"concat({', '.join(parts)})"
        lines.append(f"d{i} = {conv_of(joined, channels, growth, 3)}")
        parts.append(f"d{i}")
    return "\n".join([*lines, "output y = " + conv_of(f"concat({', '.join(parts)})", channels + growth, 16)])


POOLED = "max_pool(a, window=3, stride=1, pad=1)"  # which no conv can store upsampled

# Each graph's body, and the kernels that it needs besides its convs and pools.
CASES = {
    "split block": (
        start(64)
        + f"""b = slice(a, [0], [32], [1])
        c = slice(a, [32], [64], [1])
        d = {conv_of("c", 32, 32, 3)} |> add(c) |> stored
        e = {conv_of("d", 32, 16, 3, 2)}
        output y = {conv_of("concat(b, c, d, e)", 112, 16)}""",
        [],
    ),
    "dense block": (dense_block(32, 4), []),
    "dense block, growing by 12": (dense_block(12, 3), []),
    "branches": (
        start(32)
        + f"""b = {conv_of("a", 32, 32)}
        c = {conv_of("a", 32, 32, 3)}
        d = {conv_of("c", 32, 32, 3)}
        e = max_pool(a, window=3, stride=1, pad=1)
        output y = {conv_of("concat(b, d, e)", 96, 16)}""",
        [],
    ),
    "swapped halves": (
        start(96) + "output y = concat(slice(a, [48], [96], [1]), slice(a, [0], [48], [1]))",
        ["shuffle"],
    ),
    "skip": (
        start(32)
        + f"""b = {conv_of("a", 32, 48, 3)} |> max_pool(window=3, stride=1, pad=1)
        output y = {conv_of("concat(b, a)", 80, 16, 3)}""",
        [],
    ),
    "upsampled": (
        start(24)
        + f"""p = {POOLED}
        b = concat(resize(p, scale=2), resize(p, scale=2, mode=linear) |> stored)
        output y = {conv_of("b", 48, 16, 3)}""",
        ["resample", "resample"],
    ),
    "upsampled by its conv": (
        start(24)
        + f"""b = concat(resize(a, scale=2), resize(a, scale=2, mode=linear) |> stored)
        output y = {conv_of("b", 48, 16, 3)}""",
        ["resample"],
    ),
    "odd channels, upsampled by their conv": (
        start(19) + "output y = resize(a, scale=2) |> transpose(order=[0, 2, 3, 1])",
        [],
    ),
    "odd parts": (
        start(7) + f"b = {conv_of('a', 7, 30, 3)}\noutput y = {conv_of('concat(a, b, a)', 44, 16, 3)}",
        ["shuffle"],
    ),
    "shuffle units": (shuffle_units(58, 3), ["shuffle"] * 4),
    "shuffle, then norm": (
        start(72) + f"output y = {conv_of('mixed(a, N, 3, 24, H, W) |> norm(72)', 72, 16, 3)}",
        ["shuffle"],
    ),
    "pixel shuffle": (
        start(160) + f"output y = {conv_of('spread(a, N, 40, H, W) |> norm(40)', 40, 16, 3)}",
        ["shuffle"],
    ),
    "pixel shuffle, wide": (
        start(320) + f"output y = {conv_of('spread(a, N, 80, H, W) |> norm(80)', 80, 16, 3)}",
        ["shuffle"],
    ),
    "pixel shuffle, to floats": (start(12) + "output y = spread(a, N, 3, H, W) |> dequantize", ["pointwise"]),
    "space to depth": (
        start(24)
        + f"""p = {POOLED}
        output y = {conv_of("resize(p, scale=2) |> gathered(N, 24, H, W)", 96, 16, 3)}""",
        ["resample", "shuffle"],
    ),
    "gate": (
        start(72)
        + f"""input gate: f32[N, 72, 1, 1]
        output z = max_pool(a, window=1)
        output y = {conv_of("mul(a, gate) |> stored", 72, 16, 3)}""",
        ["pointwise"],
    ),
    "gate, beside a shortcut": (
        start(48)
        + f"""input gate: f32[N, 48, 1, 1]
        side = {conv_of("a", 48, 48, 3)}
        gated = mul(a, gate) |> stored
        param w: i8[48, 48, 1, 1](scale=0.002)
        output y = conv(gated, w) |> add(side) |> stored""",
        [],
    ),
    "odd channels, last": (
        start(19) + f"output y = {POOLED} |> resize(scale=2) |> transpose(order=[0, 2, 3, 1])",
        ["resample"],
    ),
    "to rows": (start(24) + "output y = transpose(a, order=[0, 2, 3, 1]) |> flatten", []),
    "to planes": (start(21) + "output y = dequantize(a) |> flatten", ["pointwise"]),
    "from planes": (
        f"input x: f32[N, 19, H, W]\noutput y = {conv_of('stored(x)', 19, 16, 3)}",
        ["pointwise"],
    ),
    "parts of two scales": (
        start(16)
        + f"""b = layer(a, 16, 32, zero=3)
        c = layer(a, 16, 16, 3, zero=-20)
        output y = {conv_of("concat(b, c) |> stored", 48, 16, 3)}""",
        [],
    ),
    "heads to pixels": (
        start(64)
        + f"""b = reshape(a, [N, 2, 32, H * W]) |> slice([16], [32], [2]) |> reshape([N, 32, H, W])
        output y = {conv_of("b", 32, 16, 3)}""",
        ["pointwise"],
    ),
    "levels of a head": (
        start(32)
        + f"""boxes = {conv_of("a", 32, 64)}
        classes = {conv_of("a", 32, 80)}
        b = concat(boxes, classes) |> reshape(shape=[N, 144, -1])
        c = {conv_of("x", 16, 144)} |> reshape(shape=[N, 144, -1])
        output y = concat(b, c, axis=2) |> slice([65], [144], [1]) |> sigmoid""",
        ["shuffle"],
    ),
}
