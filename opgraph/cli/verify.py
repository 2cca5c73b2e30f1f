"""`opgraph verify`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import build_engine, load_plan
from opgraph.cli.options import engine_options, graph_argument, input_options, json_option, weight_options
from opgraph.cli.terminal import counted, note, progress, say, say_json, say_table

if TYPE_CHECKING:
    from opgraph.verify import OutputReport, StepReport


@click.command(short_help="Check each step against real-number arithmetic.")
@graph_argument
@input_options
@weight_options
@engine_options()
@json_option
def verify(
    source: Path,
    given: tuple[str, ...],
    seed: int,
    weights: Path | None,
    dims: dict[str, int],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Checks each step's result against real-number arithmetic.

    On a GPU it also compares the outputs with the CPU's. Inputs that are not given are random.
    """
    from opgraph.cli.feed import open_feed
    from opgraph.probes import exposed
    from opgraph.verify import compare_outputs, judge_steps

    feed = open_feed(load_plan(source, weights, dims, "without a file", seed)[0], given, seed)
    if feed.labels and feed.count > feed.batch_size:
        note(f"checking one batch: the first {feed.batch_size} of {feed.count} photos")
    inputs = feed.first()
    plan = feed.plan_for(inputs)
    engine = build_engine(exposed(plan), options)
    results = engine(inputs)
    steps = []
    with progress("checking steps") as report:
        for step in judge_steps(plan, inputs, results, options["allow_tf32"]):
            steps.append(step)
            report(len(steps), len(plan.steps))
    outputs = []
    if engine.device == "cuda":  # the plan as it is, since kernels may now span steps
        on_cpu = build_engine(plan, {"device": "cpu", "tune": False})(inputs)
        outputs = compare_outputs(plan, build_engine(plan, options)(inputs), on_cpu)

    wrong = [step.result for step in steps if not step.ok] + [out.name for out in outputs if not out.ok]
    if as_json:
        say_json(
            {"graph": plan.name, "device": engine.device_name, "ok": not wrong}
            | {"steps": [asdict(step) | {"ok": step.ok} for step in steps]}
            | {"against_cpu": [asdict(output) | {"ok": output.ok} for output in outputs]}
        )
    else:
        header = ("step", "type", "elements", "differ", "by at most", "verdict")
        say_table([header, *map(_row, steps)], right=(2, 3, 4))
        for output in outputs:
            say(_against_cpu(output))
        verdict = f"WRONG, first at {wrong[0]}" if wrong else "ok"
        say(f"{plan.name} on {engine.device_name}, {counted(len(steps), 'step')}: {verdict}")
    if wrong:
        raise click.exceptions.Exit(1)


def _row(step: StepReport) -> tuple[str, ...]:
    on_grid = step.grid_steps is not None
    if not step.ok:
        verdict = (
            f"WRONG: {step.unexplained:,} beyond {'ties' if on_grid and step.exact else 'the tolerance'}"
        )
    elif not step.differing:
        verdict = "equal"
    else:
        verdict = "ties" if on_grid and step.exact else f"within tolerance ({step.tolerance:.1g})"
    by = counted(step.grid_steps, "step") if step.grid_steps is not None else f"{step.largest_error:.2g}"
    return (
        step.result,
        step.dtype,
        f"{step.elements:,}",
        f"{step.differing:,}",
        by * bool(step.differing),
        verdict,
    )


def _against_cpu(output: OutputReport) -> str:
    if not output.differing:
        return f"output {output.name}: the CPU's bytes"
    verdict = "WRONG, since its steps are exact" if output.exact else "allowed, since it has inexact steps"
    differ = f"{output.differing:,} of {output.elements:,} differ from the CPU's"
    return f"output {output.name}: {differ}, by at most {output.largest_difference:.3g}: {verdict}"
