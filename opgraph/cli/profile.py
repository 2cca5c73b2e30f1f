"""`opgraph profile`."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource, build_engine, locate
from opgraph.cli.options import PATH, engine_options, input_options, json_option, plan_source
from opgraph.cli.targets import check_target
from opgraph.cli.terminal import duration, note, say, say_json, say_table
from opgraph.files import replacing

if TYPE_CHECKING:
    from opgraph.types import Arrays
    from runtime import Engine

SECONDS = 0.5  # how long to measure calls, and then steps, when the number of calls is not given


@click.command(short_help="Time each step, and compare it with its roofline.")
@input_options
@click.option("--trace", type=PATH, metavar="FILE", help="Also write a .json trace for Perfetto.")
@click.option("--repeats", type=click.IntRange(1), metavar="N", help="Calls to time. Default: 3 to 100.")
@plan_source
@engine_options()
@json_option
def profile(
    source: PlanSource,
    given: tuple[str, ...],
    seed: int,
    trace: Path | None,
    repeats: int | None,
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Gives each step's kernel, time, TOPS, GB/s and share of its roofline, inside the whole network.

    Inputs that are not given are random.
    """
    from opgraph.inputs.feed import open_feed

    if trace:
        check_target(trace, (".json",), [locate(source.path), source.weights], "--trace")
    plan = source.load("without a file", seed).plan
    feed = open_feed(plan, given, seed)
    inputs = feed.first()
    report = _measure(build_engine(feed.plan_for(inputs), options), inputs, repeats, options["allow_tf32"])
    if trace:
        with replacing(trace) as file:
            file.write(json.dumps(_trace(report)).encode())
        note(f"wrote {trace}, which ui.perfetto.dev opens")
    if as_json:
        say_json(report)
    else:
        _show(report)


def _measure(engine: Engine, inputs: Arrays, repeats: int | None, allow_tf32: bool) -> dict[str, Any]:
    from opgraph.plan.work import work_of
    from runtime import timing
    from runtime.padding import plan_as_run

    plan, peaks = plan_as_run(engine), timing.peaks(engine)
    if allow_tf32 and "f16" in peaks:  # tensor cores take TF32 at half the rate of f16
        peaks["f32"] = peaks["f16"] / 2
    if repeats is None:
        repeats = min(max(round(SECONDS / max(timing.latencies(engine, inputs, 1)[0], 1e-6)), 3), 100)
    latency = statistics.median(timing.latencies(engine, inputs, repeats))
    kernels: list[dict[str, Any]] = []
    placements, times = engine.explain(), timing.step_times(engine, inputs, repeats)
    works = work_of(plan, (() if placement.kernel == "view" else placement.steps for placement in placements))
    for placement, seconds, work in zip(placements, times, works, strict=True):
        figures = _figures(seconds, sum(work.operations.values()), work.bytes, work.roofline(peaks))
        kernels.append({"steps": placement.steps, "backend": placement.backend, "kernel": placement.kernel})
        kernels[-1] |= figures
    rooflines = [kernel["roofline_seconds"] for kernel in kernels]
    seconds, operations, moved = (sum(k[key] for k in kernels) for key in ("seconds", "operations", "bytes"))
    roofline = None if None in rooflines else sum(rooflines)
    return {
        "graph": plan.name,
        "dims": dict(plan.dims),
        "device": engine.device_name,
        "repeats": repeats,
        "peaks": peaks,
        "kernels": kernels,
        "sum": _figures(seconds, operations, moved, roofline),
        "call": _figures(latency, operations, moved, roofline),
    }


def _figures(seconds: float, operations: int, moved: int, roofline: float | None) -> dict[str, Any]:
    def over_time(amount: float | None) -> float | None:
        return amount / seconds if amount and seconds else None

    return {
        "seconds": seconds,
        "operations": operations,
        "bytes": moved,
        "tops": over_time(operations / 1e12),
        "gb_per_second": over_time(moved / 1e9),
        "roofline_seconds": roofline,
        "roofline_share": over_time(roofline),
    }


def _show(report: dict[str, Any]) -> None:
    total, columns = report["sum"]["seconds"], 7 if report["peaks"] else 6

    def row(name: str, kernel: str, figures: dict[str, Any]) -> list[str]:
        seconds, share = figures["seconds"], figures["roofline_share"]
        rates = map(_rate, (figures["tops"], figures["gb_per_second"]))
        time = f"{seconds * 1e6:,.1f}", f"{seconds / total:.1%}" if total and kernel else ""
        return [name, kernel, *time, *rates, f"{share:.0%}" if share else "-"]

    rows = [["step", "kernel", "µs", "of time", "TOPS", "GB/s", "of roofline"]]
    rows += [row(" + ".join(k["steps"]), f"{k['backend']}: {k['kernel']}", k) for k in report["kernels"]]
    rows += [row("sum of the steps", "", report["sum"]), row("whole call", "", report["call"])]
    say_table([cells[:columns] for cells in rows], right=range(2, columns))
    sizes = ", ".join(f"{name}={size}" for name, size in report["dims"].items())
    call = f"{duration(report['call']['seconds'])} a call, median of {report['repeats']}"
    say(f"{report['graph']}({sizes}) on {report['device']}: {call}")


def _rate(value: float | None) -> str:
    return "-" if not value else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _trace(report: dict[str, Any]) -> dict[str, Any]:
    """In Chrome's trace format. One track has the whole call, and one the steps' medians, end to end."""

    def label(kind: str, track: int, name: str) -> dict[str, Any]:
        return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}

    def span(track: int, name: str, start: int, figures: dict[str, Any]) -> dict[str, Any]:
        times = {"ts": start / 1000, "dur": nanoseconds(figures) / 1000}
        return {"ph": "X", "name": name, "pid": 1, "tid": track, **times, "args": figures}

    def nanoseconds(figures: dict[str, Any]) -> int:
        """Whole, as Perfetto keeps them, so that no span seems to overlap the next."""
        return round(figures["seconds"] * 1e9)

    events = [label("process_name", 1, report["device"])]
    events += [label("thread_name", 1, "whole call"), label("thread_name", 2, "steps")]
    events.append(span(1, report["graph"], 0, report["call"]))
    start = 0
    for kernel in report["kernels"]:
        events.append(span(2, " + ".join(kernel["steps"]), start, kernel))
        start += nanoseconds(kernel)
    return {"traceEvents": events, "displayTimeUnit": "ns"}
