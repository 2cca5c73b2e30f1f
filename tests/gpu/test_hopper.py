"""Every candidate for the shapes that the Hopper kernels take, ragged ones too, gives the CPU's bytes."""

from dataclasses import replace

import conv_cases
import numpy as np
import pytest
from hopper_cases import CASES, UNIT
from networks import assert_as_on_cpu, compiled, inputs_for, require_hopper

import runtime


@pytest.mark.parametrize("name", [*CASES, *conv_cases.CASES])
def test_every_candidate_gives_the_cpus_bytes(name, monkeypatch):
    from runtime.gpu.build import program
    from runtime.gpu.device import driver

    require_hopper()
    kernel, body = (CASES | conv_cases.CASES)[name]
    plan = compiled(f"{UNIT}graph g() {{\n{body}\n}}")
    inputs = inputs_for(plan)
    assert len(np.unique(runtime.execute(plan, inputs, "cpu")["y"])) > 30
    offers, card, seen = program.offers, driver.current_target(), set()

    def only(rank):
        """Leaves the `rank`-th candidate of this kernel where there is one, and else the plain kernel."""

        def chosen(problems, target, backends):
            found = offers(problems, target, backends)
            mine = [offer for offer in found if offer.name.startswith(kernel) and hasattr(offer, "launches")]
            return (
                [replace(mine[rank % len(mine)], fallback=False)]
                if mine
                else found[-1:] * (len(problems) == 1)
            )

        return chosen

    for rank in range(6 if name in CASES else 2):
        monkeypatch.setattr(program, "offers", only(rank))
        # With few multiprocessors to fill, each block goes round its loops many times.
        target = replace(card, multiprocessors=2) if rank % 2 else card
        monkeypatch.setattr(driver, "current_target", lambda target=target: target)
        engine = runtime.Engine(plan, "cuda", tune=False, backends=["cuda"])
        assert not [why for placement in engine.explain() for _, why in placement.passed_over]
        assert_as_on_cpu(plan, inputs, engine(inputs))
        seen |= {placement.kernel for placement in engine.explain() if placement.kernel.startswith(kernel)}
    assert seen
    if name.startswith("joined"):
        sums = {step.result for step in plan.steps if step.head is None}
        assert any(len(p.steps) > 1 and sums.intersection(p.steps) for p in engine.explain())
