"""The rewrites that bring every kind of conv to tensor cores, as far as they can be judged with no GPU."""

import itertools
import random
import re

import conv_cases
import image_cases
import numpy as np
import pytest
from hopper_cases import UNIT
from networks import addresses, compiled

import runtime
from opgraph.steps import Instruction, Operand, Step
from runtime.cpu.formula import Formula
from runtime.gpu.build.program import tasks_of
from runtime.gpu.cuda.biased_bytes import on_biased
from runtime.gpu.cuda.pixels import without_division
from runtime.gpu.problem import transposed
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out
from runtime.gpu.problem.prologues import as_prologue
from runtime.gpu.problem.upsampling import with_upsampling_joined
from runtime.gpu.problem.views import allocate, channels_last


def problems_of(body):
    plan = compiled(f"{UNIT}graph g() {{\n{body}\n}}")
    return lay_out(plan, plan.dims, {})[1]


@pytest.mark.parametrize("name", conv_cases.CASES)
def test_every_kind_of_conv_is_offered_its_kernel(name):
    kernel, body = conv_cases.CASES[name]
    tasks = tasks_of(problems_of(body), Target(multiprocessors=2), ["cuda"]).values()
    assert any(candidate.name.startswith(kernel) for task in tasks for candidate in task.candidates)


@pytest.mark.parametrize(
    "name", [name for name, case in image_cases.CASES.items() if case[0] in image_cases.FOR_LARGE_BATCHES]
)
def test_the_kernels_for_large_batches_are_offered(name):
    pattern, body = image_cases.CASES[name]
    tasks = tasks_of(problems_of(body), Target(multiprocessors=2), ["cuda"]).values()
    assert any(re.match(pattern, candidate.name) for task in tasks for candidate in task.candidates)


def test_a_conv_of_sixteen_channels_is_first_offered_mma_halo():
    for channels, kernel in ((16, "mma_halo"), (32, "hopper_conv")):
        problems = problems_of(conv_cases.conv((64, channels, 80, 80), 16, (3, 3)))
        assert tasks_of(problems, Target(), ["cuda"])[1,].candidates[0].name.startswith(kernel)


def test_a_transposed_conv_of_many_phases_needs_nothing_of_hopper():
    problems = problems_of(conv_cases.CASES["transposed, depthwise"][1])
    tasks = tasks_of(problems, Target("NVIDIA A10", 86, 72, 101376), ["cuda"])
    assert tasks[1,].candidates[0].name.startswith("phases")


def test_a_conv_of_few_filters_writes_the_callers_array():
    assert problems_of(conv_cases.CASES["few filters, channels last"][1])[1].result.buffer.is_port


def test_a_stem_needs_nothing_of_hopper():
    problems = problems_of(conv_cases.CASES["stem, pooled"][1])
    tasks = tasks_of(problems, Target("NVIDIA A10", 86, 72, 101376), ["cuda"])
    assert tasks[0, 1, 2].candidates[0].name.startswith("stem")


@pytest.mark.parametrize("seed", range(25))
def test_the_phases_of_a_transposed_conv_make_each_of_its_sums_once(seed):
    pick = random.Random(seed).randint
    window, stride, dilation = ([pick(1, most) for _ in "HW"] for most in (4, 3, 2))
    pads, groups, zero_point = [pick(0, 2) for _ in "HW"], pick(1, 2), pick(-128, 127) * (seed % 2)
    options = (
        f"stride={stride}, dilation={dilation}, pad={pads}, output_pad={[pick(0, s - 1) for s in stride]}"
    )
    problem = problems_of(conv_cases.transposed((1, 4, 6, 7), 6, window, options, zero_point, "i8", groups))[
        -1
    ]
    x, w = np.random.default_rng(seed).integers(-128, 128, (4, 6, 7)), problem.sources[1].array()

    expected, size = np.zeros(problem.result.shape[1:], int), problem.result.shape[2:]
    for c, y, z, r, s in itertools.product(*map(range, (*x.shape, *window))):
        at = (y * stride[0] + r * dilation[0] - pads[0], z * stride[1] + s * dilation[1] - pads[1])
        if 0 <= at[0] < size[0] and 0 <= at[1] < size[1]:
            first = c // (4 // groups) * w.shape[1]
            expected[first : first + w.shape[1], at[0], at[1]] += (x[c, y, z] - zero_point) * w[
                c, :, r, s
            ].astype(int)

    padded = np.pad(x, ((0, 0), *transposed.border(problem)), constant_values=zero_point)[None]
    image = allocate("x", "i8", padded.shape, channels_last(4))
    source, found = np.zeros(image.buffer.nbytes, int), np.zeros(problem.result.buffer.nbytes, int)
    source[addresses(image)] = padded
    for conv in transposed.as_phases(problem, image):
        pixels = np.pad(source[addresses(conv.sources[0])][0], ((0, 0), *conv.pads()))
        weights = conv.sources[1].array().astype(int)
        sums = (
            conv.operands[-1].array()[0].astype(int) if zero_point else np.zeros(conv.result.shape[1:], int)
        )
        for k, c, r, s in np.ndindex(weights.shape):
            top, left = np.multiply((r, s), conv.product.slide.dilation)
            plane = pixels[k // w.shape[1] * weights.shape[1] + c, top:, left:]
            sums[k] += weights[k, c, r, s] * plane[: sums.shape[1], : sums.shape[2]]
        found[addresses(conv.result)[0]] += sums
    np.testing.assert_array_equal(found[addresses(problem.result)[0]], expected)


@pytest.mark.parametrize("coordinates", ["asymmetric", "half_pixel", "align_corners"])
@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor", "round_prefer_ceil", "ceil"])
def test_a_conv_takes_an_upsampling_only_if_its_copies_put_each_pixel_in_its_place(coordinates, rounding):
    taken = []
    for scale in ([2, 2], [1, 3], [2, 1.5], [4, 4]):
        options = f"scale={scale}, coordinates={coordinates}, rounding={rounding}"
        body = conv_cases.upsampled(conv_cases.conv((1, 16, 5, 6), 24, (1, 1)), options)
        _, conv, resize, _ = problems_of(body)
        if joined := with_upsampling_joined(conv, resize):
            x = np.arange(24 * 5 * 6, dtype=np.float32).reshape(conv.result.shape) + 1
            alone = compiled(
                f"{UNIT}graph g() {{\ninput x: f32[1, 24, 5, 6]\noutput y = resize(x, {options})\n}}"
            )
            found, expected = np.zeros((2, resize.result.buffer.nbytes))
            expected[addresses(resize.result)] = runtime.execute(alone, {"x": x}, "cpu")["y"]
            for view in (joined.result, *joined.copies):
                found[addresses(view)] += x
            np.testing.assert_array_equal(found, expected)
            taken.append(scale)
    if (coordinates, rounding) in (("asymmetric", "floor"), ("half_pixel", "round_prefer_floor")):
        assert taken == [[2, 2], [1, 3]]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_quantizing_without_a_division_gives_the_same_bytes(length):
    """At the floats around every point where the byte changes, and at the ends of their range."""
    rng = np.random.default_rng(0)
    awkward = [1, np.nextafter(np.float32(2), 0), np.nextafter(np.float32(1), 2), 1 / 255, 3]
    extremes = np.float32([0, 1e-45, 1e-38, 1e30, 3.4e38, np.inf, np.nan])
    for scale in np.float32([*awkward, *np.exp(rng.uniform(-30, 30, 150))]):
        zero_point = float(rng.integers(-128, 128)) * (length == 3)
        ties = ((np.arange(-260, 260) + 0.5) * scale).astype(np.float32)
        near = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
        x = np.concatenate([near.ravel(), extremes, -extremes])
        lines = (("div", ("a0", float(scale))), ("round", ("v0",)), ("add", ("v1", zero_point)))
        step = without_division(
            Step("y", None, (), (Operand("x"),), tuple(Instruction(*line) for line in lines[:length]))
        )
        assert "div" not in {line.op for line in step.formula}
        with np.errstate(all="ignore"):
            Formula(step, "i8").write({"a0": x}, found := np.empty(x.shape, np.int8))
            expected = np.nan_to_num(np.clip(np.rint(x / scale) + zero_point, -128, 127))
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("dtypes", [("i8", "i8"), ("i8", "u8"), ("u8", "i8"), ("u8", "u8")])
def test_a_gate_on_biased_bytes_gives_the_same_bytes(dtypes):
    """For every pair of bytes. The scales are powers of two, so that the expected values need no care."""
    limits = [np.iinfo({"i8": np.int8, "u8": np.uint8}[dtype]) for dtype in dtypes]
    x, gate = np.meshgrid(*(np.arange(each.min, each.max + 1) for each in limits))
    biased = [values - each.min + 2**15 for values, each in zip((x, gate), limits, strict=True)]
    for zero_x, zero_gate in itertools.product(*({each.min, 0, 37, each.max} for each in limits)):
        pointwise, conv = problems_of(f"""
            input x: {dtypes[0]}[2, 16, 4, 4](scale=0.5, zero_point={zero_x}, layout=nhwc)
            input gate: {dtypes[1]}[2, 16, 1, 1](scale=0.25, zero_point={zero_gate})
            output y = mul(gate, x) |> requantize(scale=16, zero_point=8) |> unit(16, 16) |> rounded""")
        step = on_biased(as_prologue(pointwise, conv)).step
        Formula(step, "i8").write({"s": biased[0], "b0": biased[1]}, found := np.empty(x.shape, np.int8))
        expected = np.clip(np.rint((x - zero_x) * (gate - zero_gate) / 128) + 8, -128, 127)
        np.testing.assert_array_equal(found, expected)
