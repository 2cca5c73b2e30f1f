"""Tensors that share buffers never disturb each other or a border, and moves cost what they should."""

import random
from dataclasses import replace

import numpy as np
import pytest
from move_graphs import CASES, SIZES, plan_of, random_plan
from networks import addresses, inputs_for

import runtime
from opgraph.plan import Port
from opgraph.steps import Concat, Move
from opgraph.types import DTYPES
from runtime.gpu.build import branches
from runtime.gpu.build.choices import Choice
from runtime.gpu.build.offers import unmade_offers
from runtime.gpu.build.program import Piece, assemble
from runtime.gpu.cuda.launch import FENCE
from runtime.gpu.cuda.pointwise import move
from runtime.gpu.problem.candidates import Offer, Target
from runtime.gpu.problem.layout import lay_out
from runtime.gpu.problem.moves import Shuffle
from runtime.gpu.problem.ranges import Ranges
from runtime.gpu.problem.varying import FIXED
from runtime.ports import logical

JUNK = 99
COPIES = ("pointwise", "shuffle", "resample")


class Memory:
    """An arena and the ports, as NumPy arrays that views index."""

    def __init__(self, arena, point):
        self.point, self.bytes = point, np.full(arena.nbytes, JUNK, np.uint8)
        self.buffers = {buffer: self.bytes[point(at) :] for buffer, at in arena.offsets.items()}
        for offset, byte, length in arena.fills:
            self.bytes[point(offset) :][: point(length)] = byte

    def locate(self, view):
        size, each = self.point(view.buffer.nbytes), self.point.each
        memory = self.buffers.setdefault(view.buffer, np.full(size, JUNK, np.uint8))[:size]
        sized = replace(
            view, shape=each(view.shape), strides=each(view.strides), offset=self.point(view.offset)
        )
        places = addresses(sized)
        assert places.min() >= 0
        return memory.view(DTYPES[view.dtype]), places

    def write(self, view, values):
        """As a kernel may, it first spoils the room after the channels."""
        margins = zip(view.margins or ((0, 0),) * view.rank, view.strides, strict=True)
        np.put(*self.locate(view.grown([pair if stride == 1 else (0, 0) for pair, stride in margins])), JUNK)
        np.put(*self.locate(view), values)

    def check(self, view, values):
        if view.fill is not None:
            border = ((0, 0), (0, 0), *view.margins[2:])
            view, values = view.grown(border), np.pad(values, border, constant_values=view.fill)
        assert (np.take(*self.locate(view)) == values).all()


def every_tensor(plan):
    """By the CPU, which knows nothing of views."""
    inputs, outputs = inputs_for(plan), tuple(Port(step.result, step.result) for step in plan.steps)
    given = {port.tensor: logical(inputs[port.name], port) for port in plan.inputs}
    return given | runtime.execute(replace(plan, outputs=outputs), inputs, "cpu")


def working(problems):
    return [problem for problem in problems if not isinstance(problem.step.head, Move) or move(problem)]


def program_of(problems):
    """With one stand-in for a launch for each problem."""
    launches = [replace(FENCE, pointers=(*p.sources, *p.operands, p.result)) for p in problems]
    return assemble([], problems, [Piece((i,), Choice("cuda"), (each,)) for i, each in enumerate(launches)])


def in_order(waits, pick):
    """The launches in an order that the GPU may take. `pick` chooses among those that are ready."""
    done = []
    while ready := [i for i, before in enumerate(waits) if i not in done and set(before) <= set(done)]:
        done.append(pick(ready))
    return done


def walk(plan, dims, point, pick):
    """Writes each step's values where its kernel would, and checks whatever a step or the caller reads."""
    ports, problems = lay_out(plan, dims, {})
    program = program_of(problems := [replace(problem, tuned=point) for problem in working(problems)])
    tensors, memory = every_tensor(plan), Memory(program.arena, point)

    def check_reads(problem):
        for view, name in zip((*problem.sources, *problem.operands), problem.step.reads, strict=True):
            if not view.is_constant:
                memory.check(view, tensors[name])

    for port in plan.inputs:
        memory.write(ports[port.tensor], tensors[port.tensor])
    for problem in (problems[index] for index in in_order(program.waits, pick)):
        step, values = problem.step, tensors[problem.step.result]
        if isinstance(step.head, Concat | Shuffle):
            joined = np.concatenate([tensors[name] for name in step.sources], getattr(step.head, "axis", 1))
            values = joined[:, step.head.picks] if isinstance(step.head, Shuffle) else joined
        check_reads(problem)
        memory.write(problem.result, values)
        check_reads(problem)  # a kernel's blocks read while others write
    for port in plan.outputs:
        memory.check(ports[port.tensor], tensors[port.tensor])


@pytest.mark.parametrize("seed", range(12))
def test_every_read_finds_its_values_and_its_border_in_any_order_of_branches(seed, monkeypatch):
    monkeypatch.setattr(branches, "WINDOW", 4 if seed % 3 == 0 else branches.WINDOW)
    plan, pick = random_plan(seed), max if seed % 2 else random.Random(seed).choice
    if seed % 5:
        walk(plan, plan.dims, FIXED, pick)
    else:
        walk(plan, (ranges := Ranges(plan, SIZES)).dims, ranges.locate(plan.dims)[1], pick)


def waits_of(body, **dims):
    plan = plan_of(body, **dims)
    return [set(before) for before in program_of(working(lay_out(plan, plan.dims, {})[1])).waits]


def test_small_branches_run_side_by_side_and_large_ones_in_turn():
    assert waits_of(CASES["branches"][0]) == [set(), {0}, {0}, {2}, {0}, {1, 3, 4}]
    assert waits_of(CASES["branches"][0], N=256, H=100, W=100) == [set(), *({i} for i in range(5))]


def test_a_step_that_may_overwrite_an_input_waits_for_its_other_readers():
    body = "input x: f32[N, 8, H, W]\noutput p = max_pool(x, window=2)\noutput y = "
    assert waits_of(body + "relu(x)") == [set(), {0}]
    assert waits_of(body + "avg_pool(x, window=2)") == [set(), set()]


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
    walk(plan := plan_of(body), plan.dims, FIXED, max)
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
