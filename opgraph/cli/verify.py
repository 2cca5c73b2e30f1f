"""`opgraph verify`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource
from opgraph.cli.options import PATH, engine_options, input_options, json_option, plan_source
from opgraph.cli.terminal import say_json
from opgraph.cli.verdicts import say_report
from opgraph.errors import did_you_mean, printable
from opgraph.files import is_onnx, is_plan

if TYPE_CHECKING:
    from opgraph.inputs.feed import Feed

RUNS = ("reference", "onnxruntime", "cpu")
MIN_SNR = 15.0


@click.command(short_help="Find where results diverge from real-number arithmetic or another run.")
@click.option(
    "--against",
    metavar="WHAT",
    help="reference (the default), onnxruntime (the default for .onnx), cpu, or a float graph's file.",
)
@click.option(
    "--float-weights", type=PATH, help="The float graph's weights. Default: the file that it names."
)
@click.option(
    "--min-snr",
    type=float,
    metavar="DB",
    help=f"Against a float graph, the least signal-to-noise ratio that passes. Default: {MIN_SNR:g}.",
)
@input_options
@plan_source
@engine_options()
@json_option
def verify(
    source: PlanSource,
    against: str | None,
    float_weights: Path | None,
    min_snr: float | None,
    given: tuple[str, ...],
    seed: int,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Checks each step against real-number arithmetic, ONNX Runtime, the CPU or the float graph.

    The last line says PASS or FAIL. Inputs that are not given are random.
    """
    from opgraph.check import require_types
    from opgraph.cli import comparisons
    from opgraph.inputs.feed import open_feed

    against = against or ("onnxruntime" if is_onnx(source.path) else "reference")
    if against not in RUNS and not Path(against).suffix:
        message = (
            f"{against!r} is not {', '.join(RUNS)} or a graph's file; {did_you_mean(against, RUNS) or ''}"
        )
        raise click.BadParameter(printable(message.rstrip("; ")), param_hint="'--against'")
    if against in RUNS and (float_weights or min_snr is not None):
        raise click.UsageError("--float-weights and --min-snr need --against with a float graph's file")
    if against not in RUNS and not given:
        raise click.UsageError(
            "--against a float graph needs --input: the scales fit real data, not random values"
        )

    preparation = source.preparation
    if against not in RUNS and preparation:  # it may be for the float graph alone
        source = replace(source, preparation=replace(preparation, if_needed=True))
    loaded = source.load("without a file" if against in RUNS else "never", seed)
    require_types(loaded.plan.graph, "be verified")
    feed = open_feed(loaded.plan, given, seed)
    inputs = feed.first()
    ours = comparisons.Ours(feed.plan_for(inputs), loaded.written, inputs, options)
    if against == "reference":
        found = comparisons.against_reference(ours)
    elif against == "cpu":
        found = comparisons.against_cpu(ours)
    elif against == "onnxruntime":
        found = comparisons.against_onnx_runtime(ours, source, loaded.original)
    else:
        limit = MIN_SNR if min_snr is None else min_snr
        found = comparisons.against_float(ours, Path(against), float_weights, limit, preparation)

    wrong, compared = found.failures, {step["result"] for step in found.steps}
    left_out = [step.result for step in ours.plan.steps if step.result not in compared]
    checks_passes = against in ("reference", "onnxruntime") and not is_plan(source.path)
    if as_json:
        first = next((step["result"] for step in found.steps if step["differing"]), None)
        say_json(
            {"graph": ours.plan.name, "device": ours.device_name, "against": against, "ok": not wrong}
            | {"passes_checked": checks_passes}
            | {"first_difference": first, "first_wrong": wrong[0] if wrong else None, "steps": found.steps}
            | {"not_compared": left_out}
            | {"against_cpu": [asdict(output) | {"ok": output.ok} for output in found.outputs]}
        )
    else:
        facts = [("inputs", _inputs_used(feed, given, seed))]
        if loaded.stand_ins:
            facts.append(("weights", "random, as none were given"))
        if is_plan(source.path) and against in RUNS:
            scope = "a plan file holds only the graph after the passes: to check those, verify its source"
            facts.append(("scope", scope))
        say_report(found, f"{ours.plan.name} on {ours.device_name}", left_out, facts)
    if wrong:
        raise click.exceptions.Exit(1)


def _inputs_used(feed: Feed, given: Sequence[str], seed: int) -> str:
    parts = [", ".join(given)] * bool(given)
    if feed.labels and feed.count > feed.batch_size:
        parts.append(f"one batch, the first {feed.batch_size} of {feed.count:,} photos")
    if feed.random:
        parts.append(f"random values for {', '.join(feed.random)}, from seed {seed}")
    return "; ".join(parts) or "none"
