"""`opgraph explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource, build_engine
from opgraph.cli.options import engine_options, json_option, plan_source
from opgraph.cli.terminal import counted, duration, say, say_json

if TYPE_CHECKING:
    from opgraph.plan import Plan


@click.command(short_help="Say what each step fuses, and which kernel runs it.")
@plan_source
@engine_options()
@json_option
def explain(source: PlanSource, options: dict[str, Any], as_json: bool) -> None:
    """Says what each step fuses, why it ends there, and which kernel runs it."""
    from opgraph.plan.text import step_summary

    engine = build_engine(source.load("without a file").plan, options)
    from runtime.padding import padding_note, plan_as_run

    plan, padding = plan_as_run(engine), padding_note(engine)
    kernels: dict[str, list[dict[str, Any]]] = {step.result: [] for step in plan.steps}
    for placement in engine.explain():
        kernel: dict[str, Any] = {
            "backend": placement.backend,
            "kernel": placement.kernel,
            "steps": placement.steps,
            "microseconds": placement.microseconds,
            "passed_over": [{"candidate": name, "why": why} for name, why in placement.passed_over],
        }
        for name in placement.steps:
            kernels[name].append(kernel)
    steps = described_steps(plan)
    for described in steps:
        described["kernels"] = kernels[described["result"]]
    if as_json:
        report = {"graph": plan.name, "dims": dict(plan.dims), "device": engine.device_name, "steps": steps}
        say_json(report | ({"padding": padding} if padding else {}))
        return

    for step, described in zip(plan.steps, steps, strict=True):
        say(step_summary(plan, step))
        say(f"  reads        {', '.join(described['reads']) or 'only constants'}")
        say(f"  ends because {step.cut}")
        for kernel in described["kernels"]:
            if kernel["steps"][0] != step.result:
                say(f"  runs in      the kernel of {kernel['steps'][0]}")
                continue
            time = "" if kernel["microseconds"] is None else f", {duration(kernel['microseconds'] / 1e6)}"
            shared = f", with {', '.join(kernel['steps'][1:])}" if kernel["steps"][1:] else ""
            say(f"  runs on      {kernel['backend']}: {kernel['kernel']}{time}{shared}")
            for other in kernel["passed_over"]:
                say(f"  rejected     {other['candidate']}: {other['why']}")
        say()
    if padding:
        say(padding)
    say(f"{plan.name}: {counted(len(steps), 'step')} on {engine.device_name}")


def described_steps(plan: Plan) -> list[dict[str, Any]]:
    from opgraph.sizes import concrete

    return [
        {
            "result": step.result,
            "dtype": plan.tensors[step.result].dtype,
            "shape": concrete(plan.tensors[step.result].shape, plan.dims),
            "ops": [plan.graph.producers[name].op for name in step.nodes],
            "nodes": step.nodes,
            "reads": [name for name in dict.fromkeys(step.reads) if name not in plan.constants],
            "cut": step.cut,
            "exact": plan.is_exact(step),
        }
        for step in plan.steps
    ]
