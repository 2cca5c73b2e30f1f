"""`opgraph compile`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from opgraph.cli.loading import PlanSource, build_engine, compiled_graph, has_weights, read_graph
from opgraph.cli.options import PATH, engine_options, json_option, plan_source
from opgraph.cli.shadowing import require_our_runtime
from opgraph.cli.targets import check_target
from opgraph.cli.terminal import counted, note, say, say_json
from opgraph.errors import Error, Place
from opgraph.files import is_onnx, is_plan

if TYPE_CHECKING:
    from opgraph.plan import Plan


@click.command(short_help="Print a graph's fused steps, or save its plan.")
@click.option("-o", "--output", type=PATH, help="Write the plan, with its weights, to an .ogp file.")
@click.option(
    "--emit",
    type=click.Choice(["ir", "plan", "cudnn"]),
    help="Print the graph after the passes, each step's formula, or each step's cuDNN graph.",
)
@click.option(
    "--target",
    "targets",
    metavar="sm_XY",
    multiple=True,
    help="Compile kernels for a GPU architecture, such as sm_90. Needs no GPU. May be repeated.",
)
@plan_source
@engine_options(tune=False)
@json_option
def compile(
    source: PlanSource,
    output: Path | None,
    emit: str | None,
    targets: tuple[str, ...],
    options: dict[str, Any],
    as_json: bool,
) -> None:
    """Compiles a graph into fused steps, and prints them.

    With a GPU it also builds their kernels, which the plan file then carries.
    """
    from opgraph.cli.explain import described_steps
    from opgraph.plan.text import step_summary

    if targets and (options["tune"] or "cuda" not in (options["backends"] or ["cuda"])):
        raise click.UsageError(
            "--target picks opgraph's own kernels with no GPU, so it takes no --tune or cuDNN"
        )
    if output:
        check_target(output, (".ogp",), [])
        path = source.path
        if not (is_plan(path) or is_onnx(path) or has_weights(read_graph(path, source.dims), source.weights)):
            hint = "give them with --weights, or leave out -o to see the steps"
            raise Error("has no weights, and a plan file holds them", Place(str(path)), hint)
    loaded = source.load("without a file")
    plan, stand_ins = loaded.plan, loaded.stand_ins
    listing = _listing(plan, emit) if emit else None
    # A listing is for reading, and is not worth the wait for kernels that nobody keeps.
    wanted = output or options["tune"] or options["device"] == "cuda" or not (emit or stand_ins)
    gpu = _build(plan, source, targets, options) if wanted or targets else None
    if options["tune"] and not gpu:
        note("there is nothing to tune without a GPU")
    if output:
        plan.save(output)

    if as_json:
        built = {"gpu": gpu, "tuned": bool(gpu and options["tune"]), "output": output and str(output)}
        steps = {"steps": described_steps(plan), "listing": listing}
        say_json({"graph": plan.name, "dims": dict(plan.dims), "stand_ins": stand_ins} | built | steps)
    elif listing is not None:
        click.echo(listing.rstrip("\n"))
    else:
        for step in plan.steps:
            say(step_summary(plan, step))
        built_for = f", {'tuned' if options['tune'] else 'finalized'} for {gpu}" if gpu else ""
        say(
            f"{plan.name}: {counted(len(plan.steps), 'step')}{built_for}" + f"; wrote {output}" * bool(output)
        )


def _build(plan: Plan, source: PlanSource, targets: tuple[str, ...], options: dict[str, Any]) -> str | None:
    """Adds kernels to the plan's cache, and says for which GPU, if for any."""
    require_our_runtime()
    from runtime.sizes import checked_sizes, note_sizes

    if source.dims and not source.ranges:
        note_sizes(plan, {})
    sizes = checked_sizes(plan, None)
    if targets or options["tune"]:
        from runtime.gpu import ahead

        for target in [ahead.target_named(name) for name in targets]:
            ahead.compile_for(plan, target if options["hopper"] else target.without_hopper(), sizes)
        if targets:
            return ", ".join(targets)
        ahead.forget_untimed(plan)
    engine = build_engine(plan, {**options, "sizes": sizes} if sizes else options)
    return engine.device_name if engine.device == "cuda" else None


def _listing(plan: Plan, emit: str) -> str:
    if emit == "ir":
        from opgraph.syntax import to_text

        return to_text(compiled_graph(plan))
    if emit == "plan":
        from opgraph.plan.text import plan_text

        return plan_text(plan)
    require_our_runtime()
    from runtime.gpu.build.listing import listing

    return listing(plan)
