"""Programs for ranges of sizes, as far as they can be judged with no GPU."""

import operator
import random
import struct

import pytest
from commands import call, report
from networks import BLOCK, compiled, inputs_for
from ranged_cases import CASES

import opgraph
import runtime
from opgraph.ir.windows import Slide
from opgraph.sizes import concrete
from runtime.gpu.build.builder import Builder
from runtime.gpu.build.program import tasks_of
from runtime.gpu.cuda.compiler import compile_kernel
from runtime.gpu.cuda.launch import KernelLaunch, size_argument
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.ranges import Ranges
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import Point, common_factor, lower, upper, variable
from runtime.options import BACKENDS
from runtime.sizes import checked_sizes

OPERATORS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)


@pytest.mark.parametrize("seed", range(30))
def test_a_varying_size_is_what_ints_give_and_claims_only_what_always_holds(seed):
    pick = random.Random(seed)
    a, b = variable("a", 1, 9), variable("b", 4, 12)
    grid = [(i, j) for i in range(1, 10) for j in range(4, 13)]
    points = [Point({a: i, b: j}) for i, j in grid]
    sizes = [
        (a, [i for i, _ in grid]),
        (b, [j for _, j in grid]),
        *((n, [n] * len(grid)) for n in (2, 3, 16)),
    ]
    for _ in range(12):
        op, (x, xs), (y, ys) = pick.choice(OPERATORS), pick.choice(sizes), pick.choice(sizes)
        if op in OPERATORS[3:] and min(ys) < 1:
            continue
        size, values = op(x, y), list(map(op, xs, ys))
        assert [point(size) for point in points] == values
        assert lower(size) <= min(values) <= max(values) <= upper(size)
        assert not any(value % (common_factor(size) or 1) for value in values)
        for compare in (operator.lt, operator.le, operator.gt, operator.ge):
            try:
                answer = compare(size, y)
            except Unfit:
                continue
            assert set(map(compare, values, ys)) == {answer}
        assert size != y or values == ys
        sizes.append((size, values))


def test_a_size_that_varies_is_no_int():
    for use in (int, range, lambda size: size > 5, lambda size: max(size, 5)):
        with pytest.raises(Unfit):
            use(variable("n", 1, 9))


@pytest.mark.parametrize(("taps", "stride"), [(1, 2), (2, 5), (3, 1), (3, 2), (4, 3), (7, 2)])
def test_same_padding_of_a_size_that_varies(taps, stride):
    size = variable("n", 1, 30)
    (pads,) = Slide((stride,), (1,), "same").pads([size], [taps])
    for n in range(1, 31):
        total = max((len(range(0, n, stride)) - 1) * stride + taps - n, 0)
        assert Point({size: n}).each(pads) == (total // 2, total - total // 2)


def test_kernels_divide_by_an_argument_exactly():
    pick = random.Random(0).randrange
    for size in [*range(1, 70), 2**30, 2**31 - 1, *(pick(1, 2 ** pick(2, 32)) for _ in range(300))]:
        _, multiplier, shift = struct.unpack("<qII", size_argument(size))
        for n in (0, size - 1, size, 2**31 - 1, (2**31 - 1) // size * size - 1, pick(2**31)):
            assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // size


def reach(view, point):
    """The first and last byte of its buffer that a view touches."""
    steps = [(point(n) - 1) * point(stride) for n, stride in zip(view.shape, view.strides, strict=True)]
    ends = (point(view.offset) + sum(pick(step, 0) for step in steps) for pick in (min, max))
    return [end * view.itemsize for end in ends]


@pytest.mark.parametrize("name", CASES)
def test_every_size_in_the_ranges_lies_inside_its_buffers(name):
    case, plan = CASES[name], CASES[name].plan()
    ranges = Ranges(plan, case.sizes)
    problems = Builder(plan, ranges.dims, {}, ranges.points).by_point[-1]
    candidates = [c for task in tasks_of(problems, Target(), BACKENDS).values() for c in task.candidates]
    assert any(candidate.name.startswith(case.kernel) for candidate in candidates)
    pointers = {view for c in candidates for each in c.launches for view in getattr(each, "pointers", ())}
    for dims in case.samples(plan, 5):
        _, point = ranges.locate(dims)
        for problem in problems:
            assert point.each(problem.result.shape) == concrete(plan.tensors[problem.step.result].shape, dims)
            for view in (*problem.sources, *problem.operands, problem.result):
                first, last = reach(view, point)
                assert 0 <= first <= last < point(view.buffer.nbytes) <= upper(view.buffer.nbytes)
        assert all(point(view.offset) * view.itemsize % view.alignment(-1) == 0 for view in pointers)


def test_nvrtc_compiles_every_kernel_with_sizes_as_arguments():
    pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")
    kernels = {}
    for case in CASES.values():
        ranges = Ranges(plan := case.plan(), case.sizes)
        tasks = tasks_of(Builder(plan, ranges.dims, {}, ranges.points).by_point[-1], Target(), ["cuda"])
        for launch in (each for task in tasks.values() for c in task.candidates for each in c.launches):
            assert isinstance(launch, KernelLaunch)
            kernels[launch.kernel.name] = max(
                kernels.get(launch.kernel.name, launch), launch, key=lambda k: len(k.sizes)
            )
    assert len(kernels) >= 12
    for launch in kernels.values():
        assert compile_kernel(launch.kernel, Target()).startswith(b"\x7fELF")


def test_a_range_keeps_to_the_sizes_that_the_graph_takes():
    plan = CASES["U-Net"].plan()
    ranges = Ranges(plan, {"H": (62, 1030), "W": (64, 1024)})
    assert ranges.tuned_dims[-1] == {"N": 1, "H": 1028, "W": 1024}
    assert 8 <= len(ranges.points) <= 17
    inside = [ranges.locate({"N": 1, "H": size, "W": size}) for size in range(64, 1025, 4)]
    programs = [program for program, _ in inside]
    assert programs == sorted(programs) and set(programs) == set(range(len(ranges.points)))
    for dims in ({"H": 60}, {"H": 66}, {"W": 1028}, {"N": 2}):
        assert ranges.locate({"N": 1, "H": 64, "W": 64} | dims) is None
    with pytest.raises(opgraph.Error, match="the graph takes no H from 65 to 67: with H=67, "):
        Ranges(plan, {"H": (65, 67)})


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([("N", (1, 2))], "sizes must be a dict"),
        ({"M": (1, 2)}, "the graph has no named size M"),
        ({"N": 8}, "the range of N must be its lowest and highest size"),
        ({"N": (1, 2.5)}, "the range of N must be its lowest and highest size"),
        ({"N": range(2)}, "the range of N must be its lowest and highest size"),
        ({"N": (8, 1)}, "the range of N must rise"),
        ({"N": (-1, 1)}, "the range of N must rise"),
    ],
)
def test_bad_ranges_are_named(sizes, message):
    plan = compiled(BLOCK)
    for make in (runtime.Engine, lambda plan, **options: runtime.execute(plan, inputs_for(plan), **options)):
        with pytest.raises(opgraph.Error, match=message):
            make(plan, device="cpu", sizes=sizes)


@pytest.mark.usefixtures("in_a_new_folder")
def test_commands_take_ranges_and_a_plan_file_keeps_them():
    assert report("compile graphs/mlp.og --dim N=300..400 --device cpu -o m.ogp")["dims"] == {"N": 300}
    assert checked_sizes(opgraph.load("m.ogp"), None) == {"N": (300, 400)}
    assert report("bench m.ogp --dim N=1..9 --dim N=7 --repeats 1 --device cpu")["batch"] == 7
    call("compile m.ogp --dim N=5 --device cpu -o m.ogp")
    assert checked_sizes(opgraph.load("m.ogp"), None) == {}
    assert "lowest size to the highest" in call("run graphs/mlp.og --random --dim N=9..1", 2).stderr
    assert "no named size M" in call("run graphs/mlp.og --random --dim M=1..9", 1).stderr
    assert "only commands that build kernels" in call("check graphs/mlp.og --dim N=1..9", 2).stderr


@pytest.mark.usefixtures("in_a_new_folder", "empty_cache")
@pytest.mark.parametrize("sizes", [{}, {"N": (1, 64)}], ids=["fixed", "range"])
def test_a_plan_for_a_target_carries_all_its_code(sizes, monkeypatch):
    pytest.importorskip("cuda.bindings", reason="cuda-bindings is not installed")
    assert "unknown target sm_75" in call("compile graphs/mlp.og --target sm_75 -o m.ogp", 1).stderr
    call(f"compile graphs/mlp.og --target sm_90 -o m.ogp {'--dim N=1..64' * bool(sizes)}")
    monkeypatch.setenv("OPGRAPH_CACHE", "elsewhere")
    monkeypatch.setattr(KernelLaunch, "build_code", lambda *_: pytest.fail("it compiled"))
    plan = opgraph.load("m.ogp")
    ranges = Ranges(plan, sizes)
    builder = Builder(plan, ranges.dims, {}, ranges.points) if sizes else Builder(plan, plan.dims, {})
    assert builder.carried(Target(capability=80)) is None
    for program in (build := builder.carried(Target())).programs:
        assert program.launches
        assert all(
            plan.cache[each.code_key(build.target)].startswith(b"\x7fELF") for each in program.launches
        )
