"""Engines for ranges of sizes give the CPU's results at any size in them, and build nothing at a call."""

import itertools
from dataclasses import replace

import float_problems
import judge
import numpy as np
import problems
import pytest
from commands import call
from networks import BLOCK, assert_as_on_cpu, compiled, inputs_for, require_hopper
from ranged_cases import CASES

import opgraph
import runtime


@pytest.fixture
def forbid_builds(monkeypatch):
    def forbid():
        from runtime.gpu.build.tuning import Tuner
        from runtime.gpu.cuda.launch import KernelLaunch

        monkeypatch.setattr(Tuner, "choose", lambda *_: pytest.fail("it tuned"))
        monkeypatch.setattr(KernelLaunch, "build_code", lambda *_: pytest.fail("it compiled"))

    return forbid


def assert_right(plan, inputs, outputs):
    if all(map(plan.is_exact, plan.steps)):
        return assert_as_on_cpu(plan, inputs, outputs)
    for name, expected in runtime.execute(plan, inputs, "cpu").items():
        got, expected = outputs[name].astype(np.float64), expected.astype(np.float64)
        assert np.linalg.norm(got - expected) <= 2e-3 * np.linalg.norm(expected), name


@pytest.mark.parametrize("name", CASES)
def test_any_size_in_the_ranges(name, forbid_builds, monkeypatch):
    """With the baselines, and with up to three candidates of the case's own kernel."""
    from runtime.gpu.build import program
    from runtime.gpu.device.driver import current_target

    if "hopper" in CASES[name].kernel:
        require_hopper()
    case, offers, engines = CASES[name], program.offers, []
    plan = case.plan()
    if case.is_crowded:
        target = replace(current_target(), multiprocessors=2)
        monkeypatch.setattr("runtime.gpu.device.driver.current_target", lambda: target)
    for rank in range(4 if case.kernel else 2):

        def chosen(problems, target, backends, rank=rank):
            found = offers(problems, target, backends)
            plain = found[-1:] if len(problems) == 1 else []
            others = found[: len(found) - len(plain)]
            mine = [o for o in others if o.name.startswith(case.kernel) and hasattr(o, "launches")]
            return [mine[(rank - 1) % len(mine)], *plain] if rank and mine else plain

        monkeypatch.setattr(program, "offers", chosen)
        # `max_plans` is in each recipe's key, and so keeps the engines from sharing one.
        engines.append(runtime.Engine(plan, "cuda", tune=False, max_plans=rank + 1, sizes=case.sizes))
    assert any(placement.kernel.startswith(case.kernel) for placement in engines[-1].explain())
    forbid_builds()
    for seed, dims in enumerate(case.samples(plan, 8)):
        for engine in engines:
            assert_right(plan, inputs := inputs_for(plan, seed, **dims), engine(inputs))


def has_names(problem):
    return problem.sizes and opgraph.parse(problem.text).dims


@pytest.mark.parametrize("turn", range(40))
@pytest.mark.parametrize("make", [problems.quantized, float_problems.inexact])
def test_random_graphs(make, turn):
    seeds = (problems if make is problems.quantized else float_problems).SEEDS
    problem = next(
        p for seed in itertools.count(seeds[turn * len(seeds) // 40]) if has_names(p := make(seed))
    )
    plan = judge.compiled(problem)
    sizes = {name: (1, 2 * size + 3) for name, size in problem.sizes.items() if name in plan.dims}
    engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"], sizes=sizes)
    outputs = judge.logical_outputs(problem, engine(problem.inputs))
    named = {problem.outputs[name][0].name: array for name, array in outputs.items()}
    exact = make is problems.quantized
    judge.assert_right(problem, plan, (judge.every_step(problem, plan) if exact else {}) | named, exact=exact)


def test_programs_share_an_arena_and_take_any_strides(forbid_builds, monkeypatch, cupy):
    from runtime.gpu.problem import ranges

    monkeypatch.setattr(ranges, "LEAST_WORK", 100_000)
    plan = compiled(BLOCK)
    engine = runtime.Engine(plan, "cuda", sizes={"N": (1, 24), "H": (4, 12)})
    assert len(engine._executor.programs.ahead) > 2
    forbid_builds()
    for seed, (n, h) in enumerate([(24, 12), (1, 4), (7, 9), (24, 12), (2, 11), (7, 9)]):
        x = cupy.asarray((inputs := inputs_for(plan, seed, N=n, H=h))["x"])
        out = {"p": cupy.empty((n, 32, h // 2, 6), np.int8)}
        for _ in range(5):
            assert_as_on_cpu(plan, inputs, engine({"x": x}, out))
        assert_as_on_cpu(plan, inputs, engine({"x": x.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)}))
    assert len(engine._executor.contexts.idle) == 1


def test_a_size_outside_the_ranges_is_built_and_the_ranges_stay():
    plan = compiled(BLOCK)
    engine = runtime.Engine(plan, "cuda", tune=False, sizes={"N": (6, 9)})
    for dims in ({"N": 7}, {"N": 40}, {"N": 0}, {"N": 7, "H": 5}, {"N": 9}):
        assert_as_on_cpu(plan, inputs := inputs_for(plan, **dims), engine(inputs))
    assert len(engine._executor.programs.built) == 3


def test_a_range_that_cannot_fit_is_an_error():
    with pytest.raises(opgraph.Error, match="out of GPU memory: at N=1000000000 one step needs"):
        runtime.Engine(compiled(BLOCK), "cuda", sizes={"N": (1, 10**9)})


@pytest.mark.usefixtures("in_a_new_folder", "empty_cache")
@pytest.mark.parametrize("how", ["--dim N=1..40", "--dim N=1..40 --target", "--dim N=17 --target"])
def test_a_plan_file_starts_with_nothing_compiled(how, forbid_builds, monkeypatch):
    from runtime.gpu.device.driver import current_target

    compiled(BLOCK).save("g.ogp")
    call(
        f"compile g.ogp -o g.ogp {how} "
        + (f"sm_{current_target().capability}" if "target" in how else "--tune")
    )
    monkeypatch.setenv("OPGRAPH_CACHE", "elsewhere")
    forbid_builds()
    engine = runtime.Engine("g.ogp", "cuda")
    assert_as_on_cpu(engine.plan, inputs := inputs_for(engine.plan, N=17), engine(inputs))
