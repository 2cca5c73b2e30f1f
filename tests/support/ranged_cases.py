"""Graphs whose sizes vary in every way that a kernel can meet, each with its ranges."""

import random
from dataclasses import dataclass

import conv_cases
import image_cases
import matmul_cases
import mma_cases
import move_graphs
from hopper_cases import UNIT, bottleneck, conv, image, separable, stem
from networks import BLOCK, compiled

IMAGES = {"N": (1, 5), "H": (5, 40), "W": (5, 40)}
FEW_IMAGES = {"N": (15, 16), "H": (35, 40), "W": (36, 40)}
TOKENS = {"N": (1, 4), "T": (1, 150)}
BYTES = "(scale=0.02, zero_point=-3)"


@dataclass(frozen=True)
class Case:
    """`kernel` starts the name of a candidate that Hopper must be offered."""

    body: str
    sizes: dict
    kernel: str = ""
    is_crowded: bool = False  # with few multiprocessors to fill, it is tiled as a large batch is

    def plan(self):
        if self.body.startswith("opgraph"):
            return compiled(self.body)
        dims = ", ".join(f"{name}={16 if name in 'HW' else low}" for name, (low, _) in self.sizes.items())
        return compiled(f"{UNIT}graph g({dims}) {{\n{self.body}\n}}")

    def samples(self, plan, count, seed=0):
        """The ranges' two ends where the graph takes them, and `count` random sizes that it takes."""
        pick, found = random.Random(seed).randint, []
        ends = [{name: pair[end] for name, pair in self.sizes.items()} for end in (0, 1)]
        while len(found) < count + 2:
            dims = ends.pop() if ends else {name: pick(*pair) for name, pair in self.sizes.items()}
            if not any(condition.fault({**plan.dims, **dims}) for condition in plan.conditions):
                found.append({**plan.dims, **dims})
        return found


def of_image(body, c=16):
    return Case(image("N", c, "H", "W") + body, IMAGES)


def of_tokens(body, dtype="i8"):
    return Case(f"input x: {dtype}[N, T, 32]{BYTES * (dtype == 'i8')}\n{body}", TOKENS)


def of_moves(name, kernel=""):
    return Case(
        f"{move_graphs.BLOCKS}graph g(N=1, H=16, W=16) {{\n{move_graphs.CASES[name][0]}\n}}", IMAGES, kernel
    )


def resized(options):
    return of_image(f"output y = resize(x, {options})")


UNET = """input x: f32[N, 3, H, W]
param up: i8[32, 16, 2, 2](scale=0.002)
q = quantize(x, scale=0.03)
a = unit(q, 3, 16, taps=3) |> rounded
b = max_pool(a, window=2) |> unit(16, 32, taps=3) |> rounded
c = max_pool(b, window=2) |> unit(32, 32, taps=3) |> rounded
d = resize(c, scale=2) |> add(b) |> rounded
e = conv_transpose(d, up, stride=2) |> rounded
f = concat(a, e) |> unit(32, 16, taps=3) |> rounded
output y = unit(f, 16, 2)"""

EMBEDDINGS = """input ids: i64[N, T]
input kinds: i32[N, T]
param words: f16[90, 48]
param types: i8[9, 48](scale=0.01)
param places: f32[150, 48]
output y = add(gather(words, ids), gather(types, kinds)) |> add(slice(places, start=[0], stop=[T]))"""

CASES = {
    "matrix": Case(conv("N", 24, "H", "W", 136), IMAGES, "hopper_conv matrix"),
    "halo": Case(conv("N", 64, "H", 19, 64, ", taps=3"), {"N": (1, 9), "H": (1, 60)}, "hopper_conv halo"),
    "box": Case(conv("N", 32, "H", "W", 40, ", taps=3, dilation=2"), IMAGES, "hopper_conv box"),
    "im2col": Case(conv("N", 48, "H", "W", 32, ", taps=5, stride=3"), IMAGES, "hopper_conv im2col"),
    "mma, halo": Case(mma_cases.grouped(4, 24, "N", "H", "W", "pad=same, stride=2"), FEW_IMAGES, "mma_halo"),
    "mma, split": Case(
        mma_cases.grouped(24, 2, "N", "H", 5, zero_point=0), {"N": (1, 2), "H": (1, 9)}, "mma_split"
    ),
    "mma, tiles": Case(mma_cases.grouped(32, 2, "N", "H", "W", "pad=9, dilation=9"), FEW_IMAGES, "mma_conv"),
    "im2col, zero padding": Case(
        conv("N", 32, "H", "W", 32, ", taps=4, stride=3", 0), IMAGES, "hopper_conv im2col"
    ),
    "short window": Case(conv("N", 32, "H", "W", 32, ", taps=2, stride=4"), IMAGES),
    "chain": Case(bottleneck("N", "H", "W", 64, 128, 32), IMAGES, "hopper_chain"),
    "chain, strided": Case(bottleneck("N", "H", "W", 48, 64, 32, stride=2), IMAGES, "hopper_chain"),
    "separable": Case(separable("N", 24, "H", "W", 96, 24), IMAGES, "separable"),
    "separable, of two": Case(separable("N", 40, "H", "W", None, 24, stride=2), IMAGES, "separable"),
    "depthwise": Case(separable("N", 30, "H", "W", None, 8, stride=2, pad="same"), IMAGES, "depthwise"),
    "depthwise, large": Case(
        image_cases.alone("N", 40, "H", "W", 5, "dilation=[1, 2], pad=2"), IMAGES, "depthwise_mma"
    ),
    "two tiles to a block": Case(
        image_cases.block("N", 16, "H", "W", 3, "stride=2, pad=1", 96),
        {"N": (2, 3), "H": (35, 64), "W": (96, 100)},
        "depthwise_tiles",
        is_crowded=True,
    ),
    "squeeze and excite": Case(image_cases.block("N", 16, "H", "W", 5, wide=40), IMAGES, "depthwise_tiles"),
    "stem": Case(stem("N", 3, 36, 40, 24, 7), {"N": (1, 40)}, "hopper_stem"),
    "blocks": Case(stem("N", 3, "H", "W", 32, 3), IMAGES, "blocks + hopper_conv"),
    "stem, pooled": Case(
        conv_cases.stem(("N", 3, "H", "W"), 24, (5, 3), "stride=2, pad=same", "window=3, stride=2, pad=same"),
        IMAGES,
        "stem",
    ),
    "3-D": Case(conv_cases.conv((2, 16, "N", "H", "W"), 24, (3, 3, 3)), IMAGES, "hopper_conv box"),
    "gate before": Case(conv_cases.gated("N", 40, "H", "W", 24), IMAGES, "pointwise + hopper_conv"),
    "upsampled": Case(conv_cases.pyramid("N", "H", "W"), IMAGES, "upsampling hopper_conv"),
    "phases": Case(
        conv_cases.transposed(("N", 16, "H", "W"), 24, (4, 3), "stride=2, pad=1"), IMAGES, "phases"
    ),
    "block": Case(BLOCK, {"N": (1, 30), "H": (2, 20)}),
    "U-Net": Case(UNET, {"N": (1, 2), "H": (8, 96), "W": (8, 96)}),
    "groups": of_image(
        "param w: i8[12, 4, 3, 3](scale=0.01)\noutput y = conv(x, w, groups=4, stride=2, pad=same)"
    ),
    "transposed": of_image(
        "param w: i8[16, 8, 3, 3](scale=0.01)\noutput y = conv_transpose(x, w, stride=2, pad=same)"
    ),
    "weight gradient": of_image("output y = conv_weight_grad(x, x, shape=[16, 16, 3, 3], pad=1)"),
    "pools": of_image(
        """output y = max_pool(x, window=3, stride=2, pad=same)
        output a = avg_pool(x, window=3, stride=2, pad=1, ceil=true, count_pad=true)
        output g = global_avg_pool(x)
        output m = mean(x, axes=[0, 2], keep=false)"""
    ),
    "nearest": resized("scale=1.5"),
    "linear": resized("scale=2, mode=linear, coordinates=align_corners"),
    "cubic": resized("size=[9, 20], mode=cubic, antialias=true"),
    "to a size": resized("size=[9, 20], mode=linear"),
    "to a named size": resized("size=[W, H], coordinates=pytorch_half_pixel"),
    "pads": of_image(
        """output y = pad(x, pad=[[0, 0], [0, 1], [2, 1], [0, 3]], mode=reflect)
        output z = pad(x, pad=[[1, 0], [0, 0], [0, 0], [1, 1]], value=0.5)"""
    ),
    "moves": of_image(
        """a = slice(x, start=[1, -4], stop=[-1, -1], axes=[2, 3])
        output y = flatten(a)
        output t = transpose(x, order=[3, 0, 2, 1]) |> relu
        output r = reshape(a, shape=[-1, 16, 3]) |> relu
        output c = concat(x, x, axis=3)
        output b = concat(relu(x), x, axis=0) |> relu"""
    ),
    "split block": of_moves("split block"),
    "shuffle units": of_moves("shuffle units"),
    "pixel shuffle": of_moves("pixel shuffle", "copy + pointwise"),
    "gate": of_image("g = global_avg_pool(x) |> requantize(scale=0.01)\noutput y = mul(x, g) |> rounded"),
    "linear layers": of_tokens(
        """param w: i8[80, 32](scale=0.01)
        param v: i8[7, 80](scale=0.01)
        output y = linear(x, w) |> rounded |> linear(v)"""
    ),
    "attention": of_tokens(
        """q = reshape(x, shape=[N, T, 2, 16]) |> transpose(order=[0, 2, 1, 3])
        s = matmul(q, transpose(q, order=[0, 1, 3, 2])) |> requantize(scale=0.1)
        o = matmul(s, q) |> requantize(scale=0.5)
        output y = o |> transpose(order=[0, 2, 1, 3]) |> reshape(shape=[N, T, 32])"""
    ),
    "fused attention": Case(
        """input x: i8[N, T, 192](scale=0.02)
        input keep: bool[N, 1, 1, T]
        output y = attention(
          slice(x, [0], [64], [2]), slice(x, [64], [128], [2]), slice(x, [128], [192], [2]),
          heads=2, mask=keep
        ) |> rounded""",
        {"N": (1, 3), "T": (1, 700)},
        "attention_i8",
    ),
    "attention on wgmma": Case(
        """input x: i8[N, T, 768](scale=0.02)
        input keep: bool[N, 1, 1, T]
        q, k, v = split(x, 3, axis=2)
        output y = attention(q, k, v, heads=8, mask=keep) |> rounded""",
        {"N": (27, 28), "T": (65, 100)},
        "hopper_attention",
    ),
    "causal attention": Case(
        "input x: f16[N, T, 64]\noutput y = attention(x, x, x, heads=1, causal=true)",
        TOKENS,
        "attention_float",
    ),
    "embeddings": Case(EMBEDDINGS, TOKENS, "gathers"),
    "pooling": of_tokens(
        """input mask: i64[N, T]
        kept = reshape(mask, shape=[N, T, 1]) |> greater(0)
        output y = mul(x, kept) |> sum(axes=[1], keep=false) |> div(scalar(T))
        output peak = max(x)
        output places = cumsum(mask, axis=1) |> add(range(T))
        output halves = range(T) |> mul(0.5)
        output twice = tile(kept, repeats=[1, 2, T])""",
        "f16",
    ),
    "rankings": of_tokens(
        """output y = top_k(x, k=T, axis=1)
        output z = top_k_indices(x, k=3, largest=false)
        output best = argmax(x, axis=1)
        output logs = log_softmax(x, axis=1)""",
        "f16",
    ),
    "detections": Case(
        """input boxes: f32[N, T, 4]
        input scores: f16[N, 3, T]
        output y = nms(boxes, scores, max_boxes=20, iou_threshold=0.1, score_threshold=0)
        output count = nms_count(boxes, scores, max_boxes=T, center=true)""",
        {"N": (1, 3), "T": (1, 1500)},
        "rank + suppress",
    ),
    "softmax": of_tokens("output y = softmax(x, axis=1)\noutput z = softmax(x)", "f32"),
    "norms": Case(
        """input x: f16[N, T, 200]
        param g: f32[200]
        param w: i8[24, 200](scale=0.01)
        n = layer_norm(x, g, g) |> cast(f16)
        output y = mul(n, g) |> dynamic_quantize |> linear(w)
        output z = rms_norm(n, g)""",
        TOKENS,
        "rows",
    ),
    "blocks of a named size": Case(
        "input x: f32[N, T]\noutput y = dynamic_quantize(x, block=32)\noutput z = dynamic_quantize(x)",
        TOKENS,
        "rows",
    ),
    "group norm": Case(
        image("N", 16, "H", "W")
        + """param g: f32[16]
        output y = group_norm(x, g, g, groups=2)
        output z = cast(x, f16) |> group_norm(g, g, groups=4)""",
        IMAGES,
        "group_norm_tiles",
    ),
    "float products": of_tokens(
        """param w: f16[24, 32]
        a = linear(x, w) |> cast(f16)
        output y = matmul(transpose(x, order=[0, 2, 1]), a)""",
        "f16",
    ),
    "block scales": Case(matmul_cases.block_scales("N, T", 384, 72), TOKENS, "hopper_matmul"),
    "quantized blocks": Case(matmul_cases.quantizing("N, T", 64, 256), TOKENS, "hopper_matmul"),
    "patches": Case(matmul_cases.patches("N", "H", "W", 4, 40), IMAGES, "patches + hopper_matmul"),
    "float conv": Case(
        """input x: f16[N, 20, H, W]
        param w: f16[24, 20, 3, 3]
        output y = conv(x, w, pad=1) |> relu |> cast(f16)""",
        IMAGES,
        "hopper_conv",
    ),
    "float batch": Case(
        """input x: f16[N, 16, 9, 9](layout=nhwc)
        param w: f16[16, 16, 3, 3]
        param v: f16[10, 16]
        a = conv(x, w, pad=1) |> relu |> cast(f16)
        b = conv(a, w, pad=1) |> add(x) |> cast(f16)
        output y = global_avg_pool(b) |> cast(f16) |> flatten |> linear(v)""",
        {"N": (1, 50)},
        "fused",
    ),
}
