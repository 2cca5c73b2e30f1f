"""`opgraph verify`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from opgraph.cli.loading import build_engine, load_plan, locate
from opgraph.cli.options import (
    PATH,
    engine_options,
    gpu_code_option,
    graph_argument,
    input_options,
    json_option,
    weight_options,
)
from opgraph.cli.terminal import counted, note, progress, say, say_json, say_table
from opgraph.errors import Error, did_you_mean, printable
from opgraph.files import is_onnx

if TYPE_CHECKING:
    from opgraph import Graph, Plan
    from opgraph.types import Arrays
    from opgraph.verify.float_graph import FloatReport
    from opgraph.verify.runs import OutputReport, TensorReport
    from opgraph.verify.steps import StepReport

Report = TypeVar("Report")
RUNS = ("reference", "onnxruntime", "cpu")
MIN_SNR = 15.0
_COLUMNS = ("step", "type", "elements", "differ", "by at most")
_WIDEST = 56  # of a name in the table: converters chain the names of all the ops that they fuse
_CPU = {"device": "cpu", "tune": False}


@dataclass
class _Findings:
    """`steps` is for JSON and `table` for people. `wrong` names what fails, in order."""

    steps: list[dict[str, Any]]
    table: list[tuple[str, ...]]
    wrong: list[str]
    remarks: list[str] = field(default_factory=list)
    outputs: list[OutputReport] = field(default_factory=list)


@dataclass
class _Ours:
    """Our side of a comparison. `run` notes where it ran."""

    plan: Plan
    inputs: Arrays
    options: dict[str, Any]
    device: str = ""
    device_name: str = ""

    def run(self, plan: Plan, inputs: Arrays) -> Arrays:
        engine = build_engine(plan, self.options)
        self.device, self.device_name = engine.device, engine.device_name
        return engine(inputs)

    def each_step(self) -> Arrays:
        from opgraph.probes import exposed

        return self.run(exposed(self.plan), self.inputs)

    def outputs_against_cpu(self) -> list[OutputReport]:
        """With the plan as it is, since kernels may then span steps."""
        from opgraph.verify import compare_outputs

        if self.device != "cuda":
            return []
        on_cpu = build_engine(self.plan, _CPU)(self.inputs)
        return compare_outputs(self.plan, self.run(self.plan, self.inputs), on_cpu)


@click.command(short_help="Find where a run parts from real-number arithmetic or another run.")
@graph_argument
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
@weight_options
@gpu_code_option
@engine_options()
@json_option
def verify(
    source: Path,
    against: str | None,
    float_weights: Path | None,
    min_snr: float | None,
    given: tuple[str, ...],
    seed: int,
    weights: Path | None,
    dims: dict[str, int],
    gpu_code: bool,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Checks each step against real-number arithmetic, ONNX Runtime, the CPU or the float graph.

    It names the first tensor that differs, by how much, and whether rounding ties explain it. Inputs that are
    not given are random.
    """
    from opgraph.feed import open_feed

    against = against or ("onnxruntime" if is_onnx(source) else "reference")
    if against not in RUNS and not Path(against).suffix:
        message = (
            f"{against!r} is not {', '.join(RUNS)} or a graph's file; {did_you_mean(against, RUNS) or ''}"
        )
        raise click.BadParameter(printable(message.rstrip("; ")), param_hint="'--against'")
    if against in RUNS and (float_weights or min_snr is not None):
        raise click.UsageError("--float-weights and --min-snr need --against with a float graph's file")
    if against not in RUNS and not given:
        raise click.UsageError(
            "--against a float graph needs --input: the grids fit real data, not random values"
        )

    loaded = load_plan(
        source, weights, dims, "without a file" if against in RUNS else "never", seed, gpu_code
    )
    feed = open_feed(loaded.plan, given, seed)
    if feed.labels and feed.count > feed.batch_size:
        note(f"checking one batch: the first {feed.batch_size} of {feed.count} photos")
    inputs = feed.first()
    ours = _Ours(feed.plan_for(inputs), inputs, options)
    if against == "reference":
        found = _against_reference(ours)
    elif against == "cpu":
        found = _against_cpu(ours)
    elif against == "onnxruntime":
        found = _against_onnx_runtime(ours, source, loaded.written, weights)
    else:
        found = _against_float(ours, Path(against), float_weights, MIN_SNR if min_snr is None else min_snr)

    wrong = found.wrong + [output.name for output in found.outputs if not output.ok]
    if as_json:
        first = next((step["result"] for step in found.steps if step["differing"]), None)
        say_json(
            {"graph": ours.plan.name, "device": ours.device_name, "against": against, "ok": not wrong}
            | {"first_difference": first, "first_wrong": wrong[0] if wrong else None, "steps": found.steps}
            | {"against_cpu": [asdict(output) | {"ok": output.ok} for output in found.outputs]}
        )
    else:
        say_table(found.table, right=range(2, len(found.table[0]) - 1))
        for line in (*found.remarks, *map(_output_line, found.outputs)):
            say(line)
        count, total = len(found.steps), counted(len(ours.plan.steps), "step")
        checked = total if count == len(ours.plan.steps) else f"{count} of {total}"
        verdict = f"WRONG, first at {wrong[0]}" if wrong else "ok"
        say(f"{ours.plan.name} on {ours.device_name}, {checked}: {verdict}")
    if wrong:
        raise click.exceptions.Exit(1)


def _against_reference(ours: _Ours) -> _Findings:
    from opgraph.verify import judge_steps

    def verdict(step: StepReport) -> str:
        by_ties = step.grid_steps is not None and step.exact
        if not step.ok:
            return f"WRONG: {step.unexplained:,} beyond {'ties' if by_ties else 'the tolerance'}"
        return (
            "equal"
            if not step.differing
            else "ties"
            if by_ties
            else f"within tolerance ({step.tolerance:.1g})"
        )

    steps = _gathered(judge_steps(ours.plan, ours.inputs, ours.each_step(), ours.options["allow_tf32"]), ours)
    return _Findings(
        [asdict(step) | {"ok": step.ok} for step in steps],
        [(*_COLUMNS, "verdict"), *((*_cells(step, step.largest_error), verdict(step)) for step in steps)],
        [step.result for step in steps if not step.ok],
        outputs=ours.outputs_against_cpu(),
    )


def _against_cpu(ours: _Ours) -> _Findings:
    from opgraph.probes import exposed

    if ours.options["device"] == "cpu":
        raise click.UsageError("--against cpu compares the GPU with it, so it cannot go with --device cpu")
    ours.options = ours.options | {"device": "cuda"}
    on_gpu = ours.each_step()
    on_cpu = build_engine(exposed(ours.plan), _CPU)(ours.inputs)
    return replace(_against_run(ours, on_gpu, on_cpu, "the CPU", None), outputs=ours.outputs_against_cpu())


def _against_onnx_runtime(ours: _Ours, source: Path, written: Graph, weights: Path | None) -> _Findings:
    from opgraph.verify.onnx_runtime import exported_results, model_results

    results = ours.each_step()
    if is_onnx(source):
        theirs = model_results(ours.plan, source, weights, ours.inputs, results)
    else:
        theirs = exported_results(ours.plan, written, ours.inputs)
    return _against_run(ours, results, theirs, "ONNX Runtime", written)


def _against_run(ours: _Ours, results: Arrays, theirs: Arrays, them: str, foreign: Graph | None) -> _Findings:
    from opgraph.verify import compare_runs

    def verdict(step: TensorReport) -> str:
        beyond = "ties" if step.grid_steps is not None else "the tolerance"
        return {
            "tolerance": "within tolerance",
            "ours": f"WRONG: {step.unexplained:,} of ours beyond {beyond}",
            "theirs": f"WRONG: {step.unexplained:,} of {them}'s beyond {beyond}",
            "bytes": "WRONG: ties, which both devices must break alike",
        }.get(step.cause, step.cause)

    runs = compare_runs(ours.plan, ours.inputs, results, theirs, foreign, ours.options["allow_tf32"])
    steps = _gathered(runs, ours)
    remark = f"every tensor equals {them}'s"
    if first := next((step for step in steps if step.differing), None):
        why = {
            "ties": "rounding ties explain it",
            "bytes": "rounding ties explain it, but an exact step must give the same bytes",
            "tolerance": "float rounding explains it",
            "inherited": "it comes from a step whose result has no counterpart",
        }.get(first.cause, "rounding ties do not explain it")
        remark = f"first difference from {them}: {_difference(first)}; {why}"
    return _Findings(
        [asdict(step) | {"ok": step.ok} for step in steps],
        [(*_COLUMNS, "verdict"), *((*_cells(s, s.largest_difference), verdict(s)) for s in steps)],
        [step.result for step in steps if not step.ok],
        [remark],
    )


def _against_float(ours: _Ours, source: Path, weights: Path | None, min_snr: float) -> _Findings:
    from opgraph.quantizer.api import float_graph
    from opgraph.verify.float_graph import compare_with_float

    def row(step: FloatReport) -> tuple[str, ...]:
        verdict = "equal" if not step.differing else "ties" if step.ties else "noise"
        verdict = verdict if step.snr >= min_snr else f"WRONG: under {min_snr:g} dB"
        ratios = f"{step.snr:.1f}", f"{step.snr_in_graph:.1f}"
        return *_cells(step, step.largest_difference), *ratios, verdict + ", gains fitted" * step.balanced

    try:
        graph = float_graph(locate(source), weights, None)
    except Error as error:
        hints = (
            f.hint and f.hint.replace("--weights or weights=", "--float-weights") for f in error.diagnostics
        )
        raise Error(replace(f, hint=hint) for f, hint in zip(error.diagnostics, hints, strict=True)) from None
    steps = _gathered(
        compare_with_float(ours.plan, graph, ours.inputs, ours.run, ours.options["device"]), ours
    )
    remark = "every tensor equals the float graph's, rounded"
    if first := next((step for step in steps if step.differing), None):
        why = "rounding ties explain it" if first.ties else "rounding ties do not explain it"
        remark = f"first difference from the float graph: {_difference(first)}; {why}"
    return _Findings(
        [asdict(step) | {"ok": step.snr >= min_snr} for step in steps],
        [(*_COLUMNS, "SNR, dB", "in graph", "verdict"), *map(row, steps)],
        [step.result for step in steps if not step.snr >= min_snr],
        [remark],
    )


def _gathered(reports: Iterable[Report], ours: _Ours) -> Sequence[Report]:
    found = []
    with progress("checking steps") as done:
        for report in reports:
            found.append(report)
            done(len(found), len(ours.plan.steps))
    return found


def _cells(step: StepReport | TensorReport | FloatReport, largest: float) -> tuple[str, ...]:
    by = counted(step.grid_steps, "step") if step.grid_steps is not None else f"{largest:.2g}"
    name = (
        step.result if len(step.result) <= _WIDEST else f"{step.result[: _WIDEST - 21]}…{step.result[-20:]}"
    )
    return name, step.dtype, f"{step.elements:,}", f"{step.differing:,}", by * bool(step.differing)


def _difference(step: TensorReport | FloatReport) -> str:
    by = (
        f"{step.largest_difference:.2g}" if step.grid_steps is None else counted(step.grid_steps, "grid step")
    )
    return f"{step.result}, in {step.differing:,} of {counted(step.elements, 'element')}, by at most {by}"


def _output_line(output: OutputReport) -> str:
    if not output.differing:
        return f"output {output.name}: the CPU's bytes"
    verdict = "WRONG, since its steps are exact" if output.exact else "allowed, since it has inexact steps"
    differ = f"{output.differing:,} of {output.elements:,} differ from the CPU's"
    return f"output {output.name}: {differ}, by at most {output.largest_difference:.3g}: {verdict}"
