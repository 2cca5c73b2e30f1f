"""Sizes that depend on the data: NonMaxSuppression, NonZero, and what detectors do with their results."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from commands import call, report
from onnx_models import assert_agree, by_onnxruntime, model_of, onnx, refusal, unpadded

import opgraph
import runtime
from opgraph.onnx import from_model, to_model
from opgraph.onnx.rules import selections
from opgraph.steps import Suppression
from runtime.gpu.build.baselines import baseline
from runtime.gpu.build.builder import Builder
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.ranges import Ranges

CONSTANTS = {
    **{name: np.int64(value) for value, name in enumerate(["zero", "one", "two"])},
    **{f"at{value}": [value] for value in (0, 1, 2, 4, 5, 12)},
    "last": [-1],
    "all": [2**63 - 1],
    "column": [-1, 1],
    "flat": [-1, 4],
    "iou": [0.3],
    "least": [0.5],
    "wide": 100.0,
}
# The scores are drawn from 0 to 1 and then scaled: all pass 0.5, some, a few, none.
GAINS = (1e6, 1, 0.51, 0)


def detector(body, outputs="y", images="N", classes=3):
    ports = f"float[{images}, B, 4] boxes, float[{images}, {classes}, B] scores"
    return model_of(f"({ports}) => ({outputs}) {{ {body} }}", **CONSTANTS)


def drawn(images, classes, count, gain):
    draw = np.random.default_rng([images, classes, count])
    corners = draw.uniform(0, 8, (images, count, 2))
    boxes = np.concatenate([corners, corners + draw.uniform(1, 4, corners.shape)], -1)
    scores = draw.random((images, classes, count)) * gain
    return {"boxes": boxes.astype(np.float32), "scores": scores.astype(np.float32)}


def agreeing(model, device, images=(1, 2), classes=3):
    graph = from_model(model)
    engine = runtime.Engine(opgraph.compile(graph), device, tune=False)
    for index, gain in enumerate(GAINS):
        inputs = drawn(images[index % len(images)], classes, (40, 33)[index // 2], gain)
        expected = by_onnxruntime(model, inputs)
        assert_agree(unpadded(engine(inputs), expected), expected)
    return graph


@pytest.mark.parametrize(
    "node",
    [
        "NonMaxSuppression(boxes, scores, at5, iou, least)",
        "NonMaxSuppression<center_point_box = 1>(boxes, scores, at12, iou)",
        "NonMaxSuppression(boxes, scores, all, iou, least)",
        "NonMaxSuppression(boxes, scores, at4)",
        "NonMaxSuppression(boxes, scores)",
    ],
)
def test_the_selected_indices_are_padded_and_counted(node, device):
    agreeing(detector(f"y = {node}"), device)


# As YOLOv6 and v7 end: a row of image, box, class and score for each detection of the batch.
ROWS = """
    best = ReduceMax(scores, at1)  kinds = ArgMax<axis = 1>(scores)
    picks = NonMaxSuppression(boxes, best, at12, iou, least)
    image = Gather<axis = 1>(picks, zero)  box = Gather<axis = 1>(picks, two)
    sizes = Shape(boxes)  count = Gather(sizes, one)  first = Mul(image, count)  place = Add(first, box)
    rows = Reshape(boxes, flat)  found = Gather(rows, place)
    a = Reshape(best, column)  score = Gather(a, place)
    b = Reshape(kinds, column)  c = Gather(b, place)  kind = Cast<to = 1>(c)
    d = Unsqueeze(image, at1)  index = Cast<to = 1>(d)
    y = Concat<axis = 1>(index, found, kind, score)
"""
# As Ultralytics' models end: a threshold, one suppression of boxes that their classes keep apart, and a pad.
MASKED = """
    best = ReduceMax<keepdims = 0>(scores, at1)  kinds = ArgMax<axis = 1, keepdims = 0>(scores)
    s = Gather(best, zero)  k = Gather(kinds, zero)  b = Gather(boxes, zero)
    passes = Greater(s, least)  places = NonZero(passes)  at = Transpose(places)
    s1 = GatherND(s, at)  b1 = GatherND(b, at)
    again = NonZero(passes)  at_again = Transpose(again)  k1 = GatherND(k, at_again)
    k2 = Reshape(k1, column)  kind = Cast<to = 1>(k2)  offset = Mul(kind, wide)  apart = Add(b1, offset)
    b2 = Unsqueeze(apart, at0)  s2 = Unsqueeze(s1, at0)  s3 = Unsqueeze(s2, at0)
    picks = NonMaxSuppression(b2, s3, all, iou)
    third = Gather<axis = 1>(picks, at2)  every = Squeeze(third, at1)  keep = Slice(every, at0, at12)
    b3 = Gather(b1, keep)  s4 = Gather(s1, keep)  s5 = Reshape(s4, column)  k3 = Gather(kind, keep)
    rows = Concat<axis = 1>(b3, s5, k3)
    count = Shape<end = 1>(rows)  lacking = Sub(at12, count)  pads = Concat<axis = 0>(at0, at0, lacking, at0)
    y = Pad(rows, pads)
"""
PICKED = """
    picks = NonMaxSuppression(boxes, scores, at5, iou, least)
    score = GatherND(scores, picks)  kind = Gather<axis = 1>(picks, one)
    ends = Concat<axis = 0>(at0, at2)  pairs = Gather<axis = 1>(picks, ends)  box = GatherND(boxes, pairs)
"""
COUNT = "count = Shape(score)"
TAILS = {
    "three outputs": ("", "box, score, kind"),
    "the count": (f"{COUNT} y = Cast<to = 1>(count)", "y"),
    "the best few": (f"{COUNT} k = Min(count, at4) y, at = TopK(score, k) z = Gather(box, at)", "y, z"),
    "the worst few": (
        f"{COUNT} both = Concat<axis = 0>(at4, count) k = ReduceMin(both) y, z = TopK<largest = 0>(score, k)",
        "y, z",
    ),
    "a choice of k": (
        f"{COUNT} few = Less(at4, count) k = Where(few, at4, count) y, z = TopK(score, k)",
        "y",
    ),
    "padded": (
        f"""{COUNT} first = Slice(score, at0, at12) k = Min(count, at12) lacking = Sub(at12, k)
        pads = Concat<axis = 0>(at0, lacking) y = Pad(first, pads)""",
        "y",
    ),
    "all in order": (f"{COUNT} y, z = TopK(score, count)", "y, z"),
    "joined": ("a = Concat<axis = 0>(score, least, score) y = Gather(a, last) z = Neg(a)", "y, z"),
    "reduced": ("y = ReduceSum(box, at0) a = Concat<axis = 0>(score, least) z = ReduceMean(a)", "y, z"),
    "running": ("y = CumSum<reverse = 1>(score, zero) z = CumSum(kind, zero)", "y, z"),
    "cut": ("y = Slice(box, at2, last) z = Slice(score, at1, at4)", "y, z"),
    "of one class": ("is = Equal(kind, one) y = Compress<axis = 0>(box, is)", "y"),
    "numbered": (
        f"{COUNT} n = Squeeze(count, at0) y = Range(zero, n, one) z = ConstantOfShape(count)",
        "y, z",
    ),
    "scattered": (
        "y = ScatterND(boxes, pairs, box) low = Neg(score) z = ScatterND(scores, picks, low)",
        "y, z",
    ),
    "as many again": (f"{COUNT} k = Min(count, at12) y = NonMaxSuppression(boxes, scores, k, iou)", "y"),
    "some rows replaced": (
        """is = Equal(kind, one) at = NonZero(is) rows = Reshape(at, column) some = GatherND(box, rows)
        new = Neg(some) sizes = Shape(new) each = Expand(rows, sizes) y = ScatterElements(box, each, new)""",
        "y",
    ),
    "or none": (
        f"""{COUNT} none = Equal(count, at0)
        y = If<then_branch = g () => (e) {{ e = ConstantOfShape(at0) }},
               else_branch = g () => (f) {{ top = ReduceMax(score) f = Div(score, top) }}>(none)""",
        "y",
    ),
}


@pytest.mark.parametrize("tail", TAILS)
def test_padding_reaches_no_result(tail, device):
    body, outputs = TAILS[tail]
    agreeing(detector(PICKED + body, outputs), device)


def test_a_row_for_each_detection_of_a_batch(device):
    graph = agreeing(detector(ROWS), device)
    assert [str(graph.types[output.value]) for output in graph.outputs] == ["f32[12*N, 7]", "i64[]"]
    assert sum(isinstance(step.head, Suppression) for step in opgraph.compile(graph).steps) == 1


def test_a_model_that_pads_its_own_rows_needs_no_count(device):
    graph = agreeing(detector(MASKED, images=1), device, images=(1,))
    assert [(output.name, graph.types[output.value].shape) for output in graph.outputs] == [("y", (12, 6))]


# Each makes `y` from the matrices `x` and `w`, which come from earlier ones.
LINKS = [
    "y = Transpose(x)",
    "y = Exp(x)",
    "y = Sub(x, w)",
    "y = Softmax<axis = {axis}>(x)",
    "y = LogSoftmax<axis = {axis}>(x)",
    "y = ReduceSum(x, at{axis})",
    "y = ReduceL2(x, at{axis})",
    "m = ReduceMean(x, at{axis}) y = Sub(x, m)",
    "m = ReduceMin(x, at{axis}) y = Sub(x, m)",
    "y = CumSum<exclusive = 1>(x, {word})",
    "y = Concat<axis = {axis}>(x, w)",
    "y = Concat<axis = {axis}>(x, x)",
    "y = Slice(x, at1, at5, at{axis})",
    "y = Slice(x, at0, last, at{axis})",
    "y = Slice(x, at0, all, at{axis}, at2)",
    "y = Gather<axis = {axis}>(x, last)",
    "y = Reshape(x, column)",
    "y = Reshape(x, flat)",
    "r = Concat<axis = 0>(at1, at2) y = Tile(x, r)",
    "r = Concat<axis = 0>(at1, at0, at0, at2) y = Pad(x, r)",
    "t = Transpose(w) y = MatMul(x, t)",
    "y = Trilu(x)",
    "y = LayerNormalization(x, least)",
    "i = ArgMin<axis = {axis}, select_last_index = {axis}>(x) y = GatherElements<axis = {axis}>(x, i)",
    "y, i = TopK<axis = {axis}>(x, at1)",
    "m = Greater(x, least) n = NonZero(m) t = Transpose(n) g = GatherND(x, t) y = Unsqueeze(g, at{axis})",
    "s = Shape(x) c = Cast<to = 1>(s) m = ReduceSum(c) y = Div(x, m)",
    "s = Shape(w) m = ReduceMax(x) y = Expand(m, s)",
]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_tail_agrees_or_is_refused(seed):
    pick, values, inputs = random.Random(seed), ["start"], drawn(2, 3, 20, 0.6)
    body = PICKED + "start = Cos(box)"
    while len(values) < 5:
        axis, turn = pick.randrange(2), len(values)
        link = pick.choice(LINKS).format(axis=axis, word=("zero", "one")[axis])
        link = re.sub(r"\b([a-vyz])\b", rf"\1_{turn}", link)
        longer = body + " " + re.sub(r"\bw\b", pick.choice(values), re.sub(r"\bx\b", values[-1], link))
        try:
            expected = by_onnxruntime(model := detector(longer, f"y_{turn}"), inputs)
        except Exception:  # the shapes do not fit, and its errors share no narrower class
            continue
        try:
            graph = from_model(model)
        except opgraph.Error as error:
            assert re.search("depends? on the data|x has no values", str(error))
            continue
        body, values = longer, [*values, f"y_{turn}"]
    found = unpadded(runtime.execute(opgraph.compile(graph), inputs, "cpu"), expected)
    np.testing.assert_allclose(found[values[-1]], expected[values[-1]], 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize("shape", [(7,), (3, 5), (2, 3, 4)])
def test_nonzero_at_any_rank(shape, device):
    model = model_of(f"(float{list(shape)} x) => (y) {{ positive = Relu(x) y = NonZero(positive) }}")
    inputs = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    found, expected = (
        runtime.execute(opgraph.compile(from_model(model)), inputs, device),
        by_onnxruntime(model, inputs),
    )
    assert_agree(unpadded(found, expected), expected)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Softmax(score)", "Softmax y: needs a softmax along an axis whose length depends on the data"),
        ("t = Transpose(box) y = MatMul(t, box)", "MatMul y: needs a matmul along an axis whose length"),
        ("t = Transpose(box) y = Reshape(t, last)", "Reshape y: needs a reshape along an axis whose length"),
        ("y = Slice(score, last, all)", "Slice y: cuts an axis whose length depends on the data, and not"),
        ("y = Squeeze(score)", "Squeeze y: needs the value of a size that depends on the data"),
        ("a = Slice(score, at0, at5) y = Add(a, score)", "Add y: needs a size that depends on the data to"),
        ("a = Reshape(score, column) y = Add(a, score)", "output y: has several axes whose lengths depend"),
    ],
)
def test_a_use_that_padding_would_change_is_refused(body, cause):
    assert cause in str(refusal(detector(PICKED + body)))


@pytest.mark.usefixtures("in_a_new_folder")
@pytest.mark.parametrize("body", [ROWS, MASKED], ids=["rows", "masked"])
def test_a_detector_is_written_drawn_stored_and_exported(body):
    graph, inputs = from_model(model := detector(body, images=1)), drawn(1, 3, 40, 1)
    expected = runtime.execute(opgraph.compile(graph), inputs, "cpu")
    onnx.save(model, "detector.onnx")
    call("import detector.onnx -o detector.og")
    call("compile detector.og -o detector.ogp --device cpu")
    call("draw detector.ogp -o detector.svg")
    assert "nms" in Path("detector.svg").read_text("utf-8")
    assert_agree(runtime.execute("detector.ogp", inputs, "cpu"), expected)
    assert_agree(by_onnxruntime(to_model(graph), inputs), expected)


@pytest.mark.usefixtures("in_a_new_folder")
def test_verify_compares_the_real_rows_with_onnx_runtimes(monkeypatch):
    onnx.save(detector(ROWS), "rows.onnx")
    np.savez("inputs.npz", **drawn(2, 3, 40, 0.55))
    line = "verify rows.onnx --input inputs.npz --device cpu"
    assert report(line)["ok"]
    monkeypatch.setattr(selections, "_limit", lambda *_: 1)
    call(line, 1)


def test_every_step_of_a_detector_has_a_gpu_kernel_over_a_range_of_sizes():
    plan = opgraph.compile(from_model(detector(ROWS)))
    ranges = Ranges(plan, {"N": (1, 8), "B": (1, 9000)})
    problems = Builder(plan, ranges.dims, {}, ranges.points).by_point[-1]
    kernels = {launch.kernel.name for problem in problems for launch in baseline(problem, Target()).launches}
    assert kernels >= {"rank", "suppress", "indexed", "reduce"}
