"""Every head states all its facts, they are true of what the CPU computes, and every back end has it."""

from dataclasses import dataclass, is_dataclass, replace

import float_problems
import index_problems
import numpy as np
import problems
import pytest

import opgraph
from opgraph.ops import OPS
from opgraph.plan import Port
from opgraph.sizes import concrete
from opgraph.steps import HEADS, Head, Move, Step
from opgraph.types import DTYPES
from runtime import cpu
from runtime.cpu.heads import MOVES, RUNNERS
from runtime.gpu.build.baselines import BASELINES
from runtime.gpu.problem.moves import Shuffle
from runtime.gpu.problem.packed_heads import PackedAttention, Packing

EACH_HEAD = pytest.mark.parametrize("kind", HEADS, ids=lambda kind: kind.__name__)


def subclasses(kind):
    for each in kind.__subclasses__():
        yield each
        yield from subclasses(each)


def test_every_head_is_listed():
    ours = {kind for kind in subclasses(Head) if is_dataclass(kind) and kind.__module__.startswith("opgraph")}
    assert ours == set(HEADS)


def test_the_cpu_runs_every_head():
    assert MOVES.keys() == {kind for kind in HEADS if issubclass(kind, Move)}
    assert RUNNERS.keys() == set(HEADS) - MOVES.keys()


def test_the_gpu_has_a_baseline_for_every_head():
    assert BASELINES.keys() == {*HEADS, Shuffle, Packing, PackedAttention}


def test_a_head_that_leaves_out_a_fact_cannot_be_made():
    @dataclass(frozen=True)
    class Norm(Head):
        arity = 1

    with pytest.raises(TypeError, match=r"fastest_axis.*independent_axes.*is_exact.*text.*work"):
        Norm()


def test_an_op_that_starts_a_step_must_have_its_rules():
    with pytest.raises(TypeError, match="softmax must have head rules"):
        replace(OPS["softmax"], head=None)


@pytest.fixture(scope="module")
def steps():
    """Steps of one random graph of each family, with their plans, by the class of their head."""
    made = [
        make(seed)
        for module, make in ((problems, problems.quantized), (float_problems, float_problems.inexact))
        for seed in {module.family_of(seed): seed for seed in module.SEEDS}.values()
    ]
    made += map(index_problems.indexed, index_problems.SEEDS[: 2 * len(index_problems.FAMILIES)])
    found = {kind: [] for kind in HEADS}
    for problem in made:
        plan = opgraph.compile(opgraph.parse(problem.text), problem.weights)
        for step in plan.steps:
            if step.head:
                found[type(step.head)].append((plan, step))
    return found


def alone(plan, step):
    """A plan of the head by itself, in which each source is an input of its own."""
    sources = {f"source {index}": plan.tensors[name] for index, name in enumerate(step.sources)}
    result = plan.tensors[step.result]
    return replace(
        plan,
        inputs=tuple(Port(name, name) for name in sources),
        outputs=(Port("s", "s"),),
        tensors={**sources, "s": result if isinstance(step.head, Move) else replace(result, dtype="f32")},
        constants={},
        steps=(Step("s", step.head, tuple(sources)),),
    )


def with_all_but_the_first_block_drawn_again(x, axis, blocks, draw):
    if axis is None or x.shape[axis] == 1:
        return x
    return np.concatenate([np.split(x, blocks, axis)[0], *np.split(draw(x), blocks, axis)[1:]], axis)


@EACH_HEAD
def test_nothing_is_mixed_along_an_independent_axis(kind, steps):
    random, tried = np.random.default_rng(0), 0

    def draw(like):
        return random.integers(0, 9, like.shape).astype(like.dtype)

    for whole, step in steps[kind]:
        plan = alone(whole, step)
        *sources, result = (concrete(tensor.shape, plan.dims) for tensor in plan.tensors.values())
        if not all(map(all, [*sources, result])):
            continue
        program, names = cpu.Program(plan), plan.steps[0].sources
        arrays = [
            draw(np.empty(s, DTYPES[plan.tensors[n].dtype])) for n, s in zip(names, sources, strict=True)
        ]
        before = program.run(dict(zip(names, arrays, strict=True)), plan.dims)["s"]
        for axis, along in step.head.independent_axes(sources, result).items():
            sizes = [shape[a] for shape, a in zip(sources, along, strict=True) if a is not None]
            blocks = np.gcd.reduce([result[axis], *(size for size in sizes if size > 1)])
            changed = {
                name: with_all_but_the_first_block_drawn_again(x, a, blocks, draw)
                for name, x, a in zip(names, arrays, along, strict=True)
            }
            after = program.run(changed, plan.dims)["s"]
            first, again = (np.split(s, blocks, axis)[0] for s in (before, after))
            assert first.tobytes() == again.tobytes(), (step.head, sources, axis)
            tried += before.tobytes() != after.tobytes()
    assert tried or not any(step.head.independent_axes(*shapes(plan, step)) for plan, step in steps[kind])


def shapes(plan, step):
    *sources, result = (concrete(plan.tensors[n].shape, plan.dims) for n in (*step.sources, step.result))
    return sources, result


@EACH_HEAD
def test_the_random_graphs_use_it_with_its_arity_and_it_reads_no_more_than_there_is(kind, steps):
    assert steps[kind], "use it in tests/support/problems.py or float_problems.py"
    for plan, step in steps[kind]:
        sources, result = shapes(plan, step)
        assert step.head.arity in (None, len(sources))
        if all(result):
            reads = step.head.work(sources, result).reads
            assert all(read <= np.prod(shape) for read, shape in zip(reads, sources, strict=True))


def test_no_two_kinds_of_head_print_alike(steps):
    names = [name for kind in HEADS for name in {step.head.text()[0] for _, step in steps[kind]}]
    assert len(names) == len(set(names))
