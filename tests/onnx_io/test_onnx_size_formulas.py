"""Arithmetic on free sizes leaves them free."""

import itertools
import random

import numpy as np
import pytest
from onnx_models import agreeing_at, model_of, normal, refusal

from opgraph.check import check
from opgraph.sizes import bounds, evaluate, named

ARRAYS = {f"i{n}": [n] for n in range(6)} | {
    "f2": [2.0],
    "f3": [3.0],
    "d": np.float32(0.75),
    "half": np.float32(0.5),
    "one": np.float32(1),
    "last": 1,
    "eights": [8, 8],
    "five": normal(5, 5),
    "flat": [0, 0, -1],
    "small": np.float32(0.01),
    "minus": [-1],
    "zeros": [0, 0],
    "ones": [1.0, 1.0],
    "hw": [2, 3],
    "room": [12, 12],
    "w": normal(2, 2, 3, 3),
}
SIZES = "s = Shape<start=2>(x) f = Cast<to=1>(s) "
POOLED = "p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) ps = Shape<start=2>(p) "
WIDTH = "e = Gather(f, last) "
PAD = "a = Div(m, i2) z = Sub(m, a) pads = Concat<axis=0>(a, z) "
CASES = {
    "a global max pool": "y = GlobalMaxPool(x)",
    "halves": "a, b = Split<axis=3, num_outputs=2>(x) y = Concat<axis=3>(b, a)",
    "a recomputed scale": "m = Mul(f, d) r = Floor(m) n = Cast<to=7>(r) y = Resize<axes=[2, 3]>(x, , , n)",
    "in doubles": "g = Cast<to=11>(s) k = Cast<to=11>(f3) m = Div(g, k) r = Ceil(m) n = Cast<to=7>(r) "
    "y = Slice(x, zeros, n, hw)",
    "scales from sizes": f"{POOLED} g = Cast<to=1>(ps) r = Div(f, g) k = Concat<axis=0>(ones, r) "
    'y = Resize<mode="linear">(p, , k)',
    "TensorFlow's same padding": "q = Div(f, f2) c = Ceil(q) n = Cast<to=7>(c) t = Mul(n, i2) u = Add(t, i1) "
    f"v = Sub(u, s) m = Max(v, i0) {PAD} p = Pad(x, pads, , hw) y = Conv<strides=[2, 2]>(p, w)",
    "a pad to the skip's size": f"{POOLED} k = Mul(ps, i2) u = Resize<axes=[2, 3]>(p, , , k) "
    f"m = Sub(s, k) {PAD} "
    "v = Pad(u, pads, , hw) y = Add(v, x)",
    "a pad to a multiple": f"r = Mod(s, i4) t = Sub(i4, r) "
    f'm = Mod(t, i4) {PAD} y = Pad<mode="reflect">(x, pads, , hw)',
    "a pad to a fixed size": "m = Sub(room, s) pads = Concat<axis=0>(zeros, m) y = Pad(x, pads, d, hw)",
    "a pad by a size": "pads = Concat<axis=0>(s, zeros) y = Pad(x, pads, d, hw)",
    "a crop by a negative pad": "m = Sub(i5, s) pads = Concat<axis=0>(zeros, m) y = Pad(x, pads, , hw)",
    "a ceiling as PyTorch writes -(-h // 3)": "g = Neg(s) q = Div(g, i3) r = Mod(g, i3) "
    "e = Equal(r, i0) ne = Not(e) "
    "l = Less(g, i0) both = And(l, ne) o = Cast<to=7>(both) k = Sub(q, o) n = Neg(k) "
    "y = Slice(x, zeros, n, hw)",
    "the smaller of a size and a number": "m = Min(s, eights) y = Slice(x, zeros, m, hw)",
    "a minimum that must be the number": "m = Min(s, i5) c = Slice(x, zeros, m, hw) y = Add(c, five)",
    "the longer side": "m = ReduceMax(s) n = Concat<axis=0>(m, m) y = Resize<axes=[2, 3]>(x, , , n)",
    **{
        f"a choice by {op}": f"c = {op}(s, eights) m = Where(c, s, i3) y = Slice(x, zeros, m, hw)"
        for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    },
    "the middles of pixels": f"{WIDTH} r = Range(half, e, one) y = Add(x, r)",
    "a range by a fraction": f"{WIDTH} k = Mul(e, d) y = Range(half, k, d)",
    "a falling range": f"{WIDTH} n = Neg(d) y = Range(e, half, n)",
    "attention across channels": "r = Reshape(x, flat) t = Transpose<perm=[0, 2, 1]>(r) "
    "k = MatMul(r, t) m = Mul(k, small) p = Softmax(m) y = MatMul(p, r)",
    "PyTorch's x[x < 0.5] = 0.75": "m = Less(x, half) n = NonZero(m) i = Transpose(n) r = Reshape(m, minus) "
    "c = Cast<to=7>(r) k = ReduceSum(c) e = Expand(d, k) u = Reshape(e, minus) y = ScatterND(x, i, u)",
    "an arange of opset 9": "n = Shape<start=3>(x) k = ConstantOfShape<value=int64[1] {1}>(n) "
    "i = NonZero(k) r = Cast<to=1>(i) y = Add(x, r)",
    "a diagonal": "m = Flatten<axis=3>(x) y = EyeLike<k=-1>(m)",
}


@pytest.mark.parametrize("body", CASES.values(), ids=CASES)
def test_sizes_stay_free(body):
    model = model_of(f"(float[N, 2, H, W] x) => (float[] y) {{ {SIZES} {body} }}", **ARRAYS)
    graph = agreeing_at(model, (1, 2, 8, 9), (2, 2, 7, 6), (1, 2, 10, 11))
    assert graph.dims.keys() == {"N", "H", "W"}


TOWARD_ZERO = {
    "Div": "q = Div(m, i3)",
    "fmod": "q = Mod<fmod=1>(m, i3)",
    "a cast": "g = Cast<to=1>(m) r = Div(g, f3) q = Cast<to=7>(r)",
    "by a negative number": "n = Neg(i2) q = Div(m, n)",
    "twice": "r = Div(m, i2) n = Sub(i1, r) q = Div(n, i2)",
    "by a size of either sign": "r = Add(m, m) n = Add(r, i1) q = Div(s, n)",
}


@pytest.mark.parametrize("body", TOWARD_ZERO.values(), ids=TOWARD_ZERO)
def test_a_division_rounds_toward_zero_whatever_the_sign_at_the_default_size(body):
    body = f"{SIZES} m = Sub(s, eights) {body} t = Add(s, room) k = Add(q, t) y = ConstantOfShape(k)"
    model = model_of(f"(float[N, 2, H, W] x) => (float[] y) {{ {body} }}", **ARRAYS)
    agreeing_at(model, *((1, 2, height, 16 - height) for height in range(1, 10)))


def test_a_sign_that_a_conv_ensures_takes_no_formula():
    body = f"""{SIZES} m = Sub(s, i3) q = Div(m, i2) k = Add(q, i1) whole = Concat<axis=0>(minus, i2, k)
        c = Conv<strides=[2, 2]>(x, w) y = Reshape(c, whole)"""
    model = model_of(f"(float[N, 2, H, W] x) => (float[] y) {{ {body} }}", **ARRAYS)
    graph = agreeing_at(model, (1, 2, 3, 4), (2, 2, 8, 9))
    assert graph.types["y"].shape[2] == (named("H") - 1) // 2


def test_windows_of_a_padded_image_are_put_together_again():
    """As a Swin does. The batch comes back as the number of windows over that of one image."""
    body = f"""{SIZES} r = Mod(s, i4) t = Sub(i4, r) m = Mod(t, i4) pads = Concat<axis=0>(zeros, m)
        p = Pad(x, pads, , hw) ps = Shape<start=2>(p) windows = Reshape(p, rows) q = Div(ps, i4)
        grid = Concat<axis=0>(minus, q, i4, i4) a = Reshape(windows, grid)
        whole = Concat<axis=0>(minus, i2, ps) b = Reshape(a, whole) y = Slice(b, zeros, s, hw)"""
    model = model_of(f"(float[N, 2, H, W] x) => (float[] y) {{ {body} }}", **ARRAYS, rows=[-1, 16])
    graph = agreeing_at(model, (1, 2, 8, 9), (3, 2, 7, 2))
    assert check(graph).types[graph.outputs[0].value].shape[0] == named("N")


def test_sizes_whose_formula_is_too_long_come_from_the_data():
    pools = " ".join(f"p{n} = MaxPool<kernel_shape=[1, 1], strides=[{n}, {n}]>(x) " for n in range(2, 20))
    rows = " ".join(f"r{n} = Flatten(p{n})" for n in range(2, 20))
    joined = f"y = Concat<axis=1>({', '.join(f'r{n}' for n in range(2, 20))})"
    model = model_of(f"(float[1, 2, H, W] x) => (float[] y) {{ {pools} {rows} {joined} }}")
    assert "needs the value of H and W" in str(refusal(model))
    assert not agreeing_at(model, (1, 2, 9, 8), dims={"H": 9, "W": 8}).dims


def test_data_in_doubles_is_computed_in_f32_with_a_warning(caplog):
    body = "g = Cast<to=11>(x) k = Cast<to=11>(f3) m = Div(g, k) y = Cast<to=1>(m)"
    agreeing_at(model_of(f"(float[N, 2] x) => (float[] y) {{ {body} }}", **ARRAYS), (3, 2))
    assert caplog.messages == ["<model>: Cast g: what the model computes in doubles is computed in f32"]


def test_a_shape_that_is_cast_to_i32_comes_out_so():
    agreeing_at(model_of("(float[N, 2] x) => (int32[2] y) { s = Shape(x) y = Cast<to=6>(s) }"), (3, 2))


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (19, 'mode="linear", antialias=1'),
        (19, 'mode="linear", antialias=1, exclude_outside=1'),
        (19, 'mode="cubic", antialias=1, exclude_outside=1, cubic_coeff_a=-0.5'),
        (19, 'mode="cubic", exclude_outside=1'),
        (19, 'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"'),
        (11, 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'),
    ],
)
@pytest.mark.parametrize("target", ["none, scales", "none, none, sizes"])
def test_other_resizes_of_a_free_image(opset, attributes, target):
    text = f"(float[1, 2, H, W] x) => (float[] y) {{ y = Resize<{attributes}>(x, {target}) }}"
    model = model_of(text, opset, none=np.float32([]), scales=[1, 1, 0.375, 1.5], sizes=[1, 2, 5, 8])
    assert agreeing_at(model, (1, 2, 17, 5), (1, 2, 8, 23)).dims.keys() == {"H", "W"}


def random_size(generator, depth):
    if not depth:
        return generator.choice([named("H"), named("W"), generator.randint(-5, 9)])
    left, right, number = (
        random_size(generator, depth - 1),
        random_size(generator, depth - 1),
        generator.randint(2, 5),
    )
    return generator.choice(
        [left + right, left - right, left * right, left // number, left - left // number * number]
    )


def test_a_size_lies_within_its_bounds():
    generator, finite = random.Random(0), 0
    for size in (random_size(generator, 3) for _ in range(300)):
        low, high = bounds(size)
        finite += not isinstance(size, int) and high - low < np.inf
        for h, w in itertools.product((1, 2, 3, 7, 30), repeat=2):
            assert low <= evaluate(size, {"H": h, "W": w}) <= high, size
    assert finite > 30
