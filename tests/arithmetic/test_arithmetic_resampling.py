"""Slices, pads, resizes and means: worked cases, named sizes, and what the compiler makes of them."""

import itertools
import json
import pickle

import judge
import numpy as np
import oracle
import problems
import pytest
import snippets
from generated import ROOT
from jsonschema import Draft202012Validator

import opgraph
import runtime
from opgraph.ir.sampling import BEYOND, COORDINATES, ROUNDINGS
from opgraph.plan.text import plan_text
from opgraph.plan.work import work_of
from opgraph.sizes import show
from opgraph.syntax import to_json
from opgraph.types import DTYPES
from runtime.gpu.build.baselines import baseline
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.layout import lay_out

END = 2**63 - 1


def parsed(body, dims=""):
    return snippets.parsed(body, dims)


def compiled(body, dims=""):
    return opgraph.compile(parsed(body, dims))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("resize(scale=2)", [0, 0, 4, 4, 8, 8]),
        ("resize(scale=2, mode=linear)", [0, 1, 3, 5, 7, 8]),
        ("resize(size=[5], mode=linear, coordinates=align_corners)", [0, 2, 4, 6, 8]),
        ("resize(scale=2, mode=linear, coordinates=asymmetric)", [0, 2, 4, 6, 8, 8]),
        ("resize(size=[1], mode=linear)", [4]),
        ("resize(size=[1], mode=linear, coordinates=pytorch_half_pixel)", [0]),
        ("resize(scale=2, coordinates=asymmetric, rounding=round_prefer_ceil)", [0, 4, 4, 8, 8, 8]),
        ("resize(scale=0.33333334)", [4]),
        ("pad([[0, 0], [0, 0], [1, 2]], value=-2.9)", [-3, 0, 4, 8, -3, -3]),
        ("pad([[0, 0], [0, 0], [0, 1]], value=1000)", [0, 4, 8, 60]),
        ("pad([[0, 0], [0, 0], [5, 1]], mode=reflect)", [4, 0, 4, 8, 4, 0, 4, 8, 4]),
        (f"slice([-1], [{-END - 1}], [2], [-2])", [8, 0]),
        (f"slice([1], [{END}], [2], [{END}])", [4]),
        ("slice([-9], [-9], [2], [-1])", [0]),
        ("slice([2], [1], [2])", []),
    ],
)
def test_worked_cases(call, expected, device):
    plan = compiled(f"input x: i8[1, 1, 3](scale=0.5, zero_point=7)\noutput y = x |> {call} |> dequantize")
    assert runtime.execute(plan, {"x": np.int8([[[7, 15, 23]]])}, device)["y"].ravel().tolist() == expected


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize("rounding", [*ROUNDINGS, None])
def test_every_small_resize(coordinates, rounding):
    how = {"coordinates": coordinates} | ({"rounding": rounding} if rounding else {"mode": "linear"})
    words = ", ".join(f"{key}={value}" for key, value in how.items())
    body = f"input x: f32[1, 1, W]\ninput like: f32[V]\noutput y = resize(x, size=[V], {words})"
    engine = runtime.Engine(compiled(body, "W=2, V=2"), "cpu")
    for old, new in itertools.product(range(1, 9), range(1, 13)):
        x = np.arange(old, dtype=np.float32).reshape(1, 1, -1) ** 2
        y = engine({"x": x, "like": np.zeros(new, np.float32)})["y"]
        np.testing.assert_allclose(y, oracle.resize(x, size=[new], **how), 2**-22)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_a_slice_of_a_named_size_is_right_or_refused_at_every_size(step):
    ends, right = (-END, -7, -2, -1, 0, 1, 3, 7, END), 0
    for start, stop in itertools.product(ends, ends):
        plan = compiled(f"input x: i32[N]\noutput y = slice(x, [{start}], [{stop}], step=[{step}])", "N=5")
        engine = runtime.Engine(plan, "cpu")
        for x in (np.arange(size, dtype=np.int32) for size in range(10)):
            if any(condition.fault({"N": len(x)}) for condition in plan.conditions):
                assert len(x) != 5
                with pytest.raises(opgraph.Error, match="differently than at the default sizes"):
                    engine({"x": x})
            else:
                assert (
                    engine({"x": x})["y"].tolist() == oracle.slice_(x, [start], [stop], None, [step]).tolist()
                )
                right += 1
    assert right > 400


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("resize(scale=[2, 0.5])", "[N, 3, 2*H, W//2]"),
        ("resize(size=[W, 4*H])", "[N, 3, W, 4*H]"),
        ("pad([[0, 0], [1, 0], [1, 2], [0, 0]])", "[N, 4, H + 3, W]"),
        (f"slice([0, 1, -2], [{END}, -1, {END}], [0, 2, 3])", "[N, 3, H - 2, 2]"),
        ("mean([1, -1], keep=false)", "[N, H]"),
    ],
)
def test_named_sizes_pass_through(call, shape):
    graph = parsed(f"input x: f32[N, 3, H, W]\noutput y = x |> {call}", "N=1, H=8, W=8")
    assert show(graph.types["y"].shape) == shape


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mode", BEYOND)
def test_pads_and_slices_keep_every_bit(dtype, mode, device):
    body = (
        f"input x: {dtype}[16, 16]\noutput y = x |> pad([[1, 0], [0, 3]], {mode}) |> slice([1, 0], [99, 16])"
    )
    x = np.arange(256, dtype=np.uint8).repeat(DTYPES[dtype].itemsize).view(DTYPES[dtype]).reshape(16, 16)
    assert runtime.execute(compiled(body), {"x": x}, device)["y"].tobytes() == x.tobytes()


def test_scalars_and_empty_tensors(device):
    body = """input x: f32[]
        input none: i32[0, 2]
        output a = x |> pad([]) |> slice([], [])
        output b = pad(none, [[1, 0], [0, 1]], value=2147483647)
        output c = none |> pad([[0, 0], [1, 1]], wrap) |> mean([1])"""
    found = runtime.execute(compiled(body), {"x": np.float32(3), "none": np.zeros((0, 2), np.int32)}, device)
    assert (found["a"].tolist(), found["b"].tolist(), found["c"].shape) == (3, [[2**31 - 1] * 3], (0, 1))


def test_an_infinity_spreads_only_to_the_pixels_that_weigh_it(device):
    plan = compiled(
        "input x: f32[1, 1, 3]\noutput y = resize(x, [5], mode=linear, coordinates=align_corners)"
    )
    y = runtime.execute(plan, {"x": np.float32([[[1, np.inf, 2]]])}, device)["y"]
    assert y.ravel().tolist() == [1, np.inf, np.inf, np.inf, 2]


IMAGE = "input x: i8[2, 32, 8, 8](scale=0.5, zero_point=3, layout=nhwc)\n"


@pytest.mark.parametrize(
    "call", ["mean([2, 3], keep=false)", "resize(scale=2, mode=linear)", "resize(scale=2)"]
)
def test_what_follows_joins_the_step(call):
    plan = compiled(f"{IMAGE}output y = x |> {call} |> hard_swish |> requantize(0.25) |> relu")
    assert [plan.is_exact(step) for step in plan.steps] == [True]


@pytest.mark.parametrize(
    ("call", "kernel", "read"),
    [
        ("slice([16], [32], [1])", "view", 2 * 16 * 64),
        ("slice([1, 0], [7, 8], [2, 3], [1, 2])", "view", 2 * 32 * 6 * 4),
        ("slice([3], [19], [1])", "copy", 2 * 16 * 64),
        ("slice([7], [3], [3], [-1])", "copy", 2 * 32 * 8 * 4),
        ("resize(scale=0.25)", "resample", 2 * 32 * 2 * 2),
        ("resize(scale=0.25, mode=linear)", "resample", 2 * 32 * 4 * 4),
    ],
)
def test_the_gpus_kernel_and_the_bytes_that_it_must_read(call, kernel, read):
    plan = compiled(f"{IMAGE}cut = x |> {call}\noutput y = max_pool(cut, window=1)")
    first = lay_out(plan, {}, {})[1][0]
    assert baseline(first, Target()).name == kernel
    assert work_of(plan, [["cut"]])[0].bytes == read + first.result.size * first.result.itemsize


def test_no_reader_of_a_slice_moves_past_a_step_that_may_overwrite_its_source():
    body = f"""{IMAGE}input other: i8[2, 16, 8, 8](scale=0.5)
        input w: i8[16, 16, 1, 1](scale=0.5)
        early = x |> slice([16], [32], [1]) |> conv(w) |> requantize(1)
        output in_place = relu(x)
        output y = conv(other, w) |> add(early)"""
    order = [problem.step.result for problem in lay_out(compiled(body), {}, {})[1]]
    assert order.index("early") < order.index("in_place")


@pytest.mark.parametrize("seed", range(problems.SECOND, problems.SECOND + 2 * len(problems.SECOND_FAMILIES)))
def test_they_survive_every_file_format(seed, tmp_path):
    problem = problems.quantized(seed)
    plan, graph = judge.compiled(problem), opgraph.parse(problem.text)
    Draft202012Validator(json.loads((ROOT / "schemas/graph.schema.json").read_bytes())).validate(
        to_json(graph)
    )
    plan.save(tmp_path / "g.ogp")
    from_json = opgraph.compile(json.loads(json.dumps(to_json(graph))), problem.weights)
    for other in (opgraph.load(tmp_path / "g.ogp"), pickle.loads(pickle.dumps(plan)), from_json):
        assert (other.steps, other.conditions, plan_text(other)) == (
            plan.steps,
            plan.conditions,
            plan_text(plan),
        )
