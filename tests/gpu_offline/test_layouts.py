"""Tensors that share buffers never disturb each other or a border, and moves cost what they should."""

from dataclasses import replace

import numpy as np
import pytest
from move_graphs import CASES, SIZES, plan_of, random_plan
from networks import addresses, inputs_for

import runtime
from opgraph.plan import Port
from opgraph.steps import Concat, Move
from opgraph.types import DTYPES
from runtime.gpu.build.arena import lay_out_arena
from runtime.gpu.build.offers import unmade_offers
from runtime.gpu.cuda.pointwise import move
from runtime.gpu.problem.candidates import Offer, Target
from runtime.gpu.problem.layout import lay_out
from runtime.gpu.problem.moves import Shuffle
from runtime.gpu.problem.ranges import Ranges
from runtime.gpu.problem.varying import FIXED
from runtime.gpu.problem.views import View

JUNK = 99
COPIES = ("pointwise", "shuffle", "resample")


class Memory:
    """The arena and the ports, as NumPy arrays that views index."""

    def __init__(self, problems, point):
        arena = lay_out_arena([Touch((*p.sources, *p.operands, p.result)) for p in problems])
        self.point, self.bytes = point, np.full(arena.nbytes, JUNK, np.uint8)
        self.buffers = {buffer: self.bytes[point(at) :] for buffer, at in arena.offsets.items()}
        for offset, byte, length in arena.fills:
            self.bytes[point(offset) :][: point(length)] = byte

    def locate(self, view):
        size, each = self.point(view.buffer.nbytes), self.point.each
        memory = self.buffers.setdefault(view.buffer, np.full(size, JUNK, np.uint8))[:size]
        places = addresses(
            View(view.buffer, view.dtype, each(view.shape), each(view.strides), self.point(view.offset))
        )
        assert places.min() >= 0
        return memory.view(DTYPES[view.dtype]), places

    def read(self, view):
        memory, places = self.locate(view)
        return memory[places]

    def write(self, view, values):
        """As a kernel may, it first spoils the room after the channels."""
        margins = zip(view.margins or ((0, 0),) * view.rank, view.strides, strict=True)
        for target, written in (
            (view.grown([m if s == 1 else (0, 0) for m, s in margins]), JUNK),
            (view, values),
        ):
            memory, places = self.locate(target)
            memory[places] = written

    def check(self, view, values):
        np.testing.assert_array_equal(self.read(view), np.broadcast_to(values, self.point.each(view.shape)))
        if view.fill is not None:
            border = ((0, 0), (0, 0), *view.margins[2:])
            expected = np.pad(values, border, constant_values=view.fill)
            np.testing.assert_array_equal(self.read(view.grown(border)), expected)


class Touch:
    def __init__(self, views):
        self.views = views


def every_tensor(plan, dims):
    """By the CPU, which knows nothing of views."""
    names = [*(port.tensor for port in plan.inputs), *(step.result for step in plan.steps)]
    inputs = inputs_for(plan, **dims)
    found = runtime.execute(
        replace(plan, outputs=tuple(Port(n, n) for n in names[len(inputs) :])), inputs, "cpu"
    )
    return found | {
        p.tensor: np.moveaxis(inputs[p.name], -1, 1) if p.nhwc else inputs[p.name] for p in plan.inputs
    }


def working(problems):
    return [problem for problem in problems if not isinstance(problem.step.head, Move) or move(problem)]


def walk(plan, ranged):
    """Writes each step's values where its kernel would, and checks whatever a step or the caller reads."""
    dims, point = plan.dims, FIXED
    if ranged:
        dims, point = (ranges := Ranges(plan, SIZES)).dims, ranges.locate(plan.dims)[1]
    ports, problems = lay_out(plan, dims, {})
    problems = working(problems)
    tensors, memory = every_tensor(plan, plan.dims), Memory(problems, point)
    for port in plan.inputs:
        memory.write(ports[port.tensor], tensors[port.tensor])
    for problem in problems:
        step, values = problem.step, tensors[problem.step.result]
        reads = [
            (view, name) for view, name in zip((*problem.sources, *problem.operands), step.reads, strict=True)
        ]
        for view, name in reads:
            if not view.is_constant:
                memory.check(view, tensors[name])
        if isinstance(step.head, Concat | Shuffle):
            joined = np.concatenate([tensors[name] for name in step.sources], getattr(step.head, "axis", 1))
            values = joined[:, step.head.picks] if isinstance(step.head, Shuffle) else joined
        memory.write(problem.result, values)
        for view, name in reads:  # a kernel's blocks read while others write
            if not view.is_constant:
                memory.check(view, tensors[name])
    for port in plan.outputs:
        memory.check(ports[port.tensor], tensors[port.tensor])


@pytest.mark.parametrize("seed", range(20))
def test_every_read_finds_its_values_and_its_border(seed):
    walk(random_plan(seed), ranged=seed % 5 == 0)


def kernels_of(problems):
    """Those of the first candidates, for pairs of steps where there are any."""
    while problems:
        for count in (2, 1):
            found = unmade_offers(problems[:count], Target(), ["cuda"])
            if offer := next((offer for offer in found if isinstance(offer, Offer)), None):
                yield from (launch.kernel.name for launch in offer.make())
                problems = problems[count:]
                break


@pytest.mark.parametrize("name", CASES)
def test_only_what_must_be_copied_is(name):
    body, expected = CASES[name]
    walk(plan := plan_of(body), ranged=False)
    ranges = Ranges(plan, SIZES)
    for dims, point in (({"N": 2, "H": 41, "W": 150}, FIXED), (ranges.dims, ranges.points[-1])):
        problems = [replace(p, tuned=point) for p in working(lay_out(plan, dims, {})[1])]
        assert [name for name in kernels_of(problems) if name in COPIES] == expected


def test_tensors_that_depend_on_sizes_alone_are_constants_unless_those_vary():
    plan = plan_of("""input x: f32[N, 2, H, W]
        rows = range(H) |> add(0.5) |> reshape(shape=[1, H, 1]) |> expand(shape=[1, H, W])
        columns = range(W) |> mul(2.5) |> expand(shape=[1, H, W])
        output y = add(x, concat(rows, columns, axis=0))""")
    names = set()
    for height, width in ((3, 5), (5, 3)):
        (problem,) = working(lay_out(plan, {"N": 1, "H": height, "W": width}, {})[1])
        rows, columns = np.indices((height, width))
        np.testing.assert_array_equal(problem.operands[1].array(), [[rows + 0.5, columns * 2.5]])
        names.add(problem.operands[1].buffer.name)
    assert len(names) == 2  # equal names would share memory
    assert len(working(lay_out(plan, Ranges(plan, {"N": (1, 4)}).dims, {})[1])) == 1
    assert len(working(lay_out(plan, Ranges(plan, SIZES).dims, {})[1])) > 3
