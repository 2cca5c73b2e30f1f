"""`opgraph quantize`."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from opgraph.cli.loading import check_target, is_plan, load_plan, read_graph, weights_file
from opgraph.cli.options import PATH, device_option, graph_argument, json_option, weight_options
from opgraph.cli.shadowing import require_our_runtime
from opgraph.cli.terminal import counted, progress, say, say_json

if TYPE_CHECKING:
    from opgraph import Graph
    from opgraph.types import Arrays

BATCH = 4  # calibration holds every step's result for a whole batch


@click.command(short_help="Make an int8 graph from a float one.")
@graph_argument
@click.option(
    "--data",
    metavar="[NAME=]PATH",
    multiple=True,
    required=True,
    help="Typical inputs: a folder of photos, an .npz with an array for each input, or a .npy file.",
)
@click.option("--limit", type=click.IntRange(1), metavar="N", help="Calibrate on the first N samples only.")
@click.option(
    "-o", "--output", type=PATH, required=True, help="The .og or .json to write. Its weights go beside it."
)
@weight_options
@device_option
@json_option
def quantize(
    source: Path,
    data: tuple[str, ...],
    limit: int | None,
    output: Path,
    weights: Path | None,
    dims: dict[str, int],
    device: str,
    as_json: bool,
) -> None:
    """Makes an int8 graph from a float one, calibrated on your data."""
    import opgraph
    from opgraph import quantizer
    from opgraph.cli.feed import open_feed
    from opgraph.weights import bind

    require_our_runtime()
    graph = load_plan(source, weights, dims)[0].graph if is_plan(source) else read_graph(source, dims)
    beside = output.with_suffix(".safetensors") if output.name else output
    read = [source, weights_file(graph, weights), *(Path(d.partition("=")[2] or d) for d in data)]
    check_target(output, (".og", ".json"), read)
    check_target(beside, (".safetensors",), read)
    graph = bind(graph, weights)
    feed = open_feed(opgraph.compile(graph), data, limit=limit, option="--data")
    size = BATCH if feed.any_batch_size else feed.batch_size

    def batches(purpose: str) -> Generator[Arrays, None, None]:
        done = 0
        with progress(purpose) as report:
            report(done, feed.count)
            for inputs, count in feed.batches(size, fill=not feed.any_batch_size):
                yield inputs
                done += count
                report(done, feed.count)

    with ExitStack() as passes:  # takes the bar down if a pass ends early
        quantized = quantizer.quantize(graph, lambda why: passes.enter_context(closing(batches(why))), device)
    _write(replace(quantized, weights=beside.name), output, beside)
    in_int8, in_float = _products(quantized)
    if as_json:
        files = {"graph": str(output), "weights": str(beside)}
        say_json(files | {"samples": feed.count, "int8": in_int8, "float": in_float})
        return
    total = len(in_int8) + len(in_float)
    say(f"{len(in_int8)} of {total} convs and matmuls in int8, calibrated on {counted(feed.count, 'sample')}")
    if in_float:
        say(f"left as they were: {', '.join(in_float)}")
    say(f"wrote {output} and {beside} ({beside.stat().st_size / 1e6:.1f} MB)")


def _write(graph: Graph, output: Path, beside: Path) -> None:
    from opgraph import syntax
    from opgraph.files import replacing
    from opgraph.weights import write_arrays

    in_text = {param.name for param in graph.params if param.value is not None}
    text = syntax.json_text(graph) if output.suffix.lower() == ".json" else syntax.to_text(graph)
    # Scales in the text belong to these weights, so neither file is replaced until both are written.
    with replacing(output) as file:
        file.write(text.encode())
        file.flush()
        write_arrays(beside, {name: a for name, a in graph.arrays().items() if name not in in_text})


def _products(graph: Graph) -> tuple[list[str], list[str]]:
    """The results of the steps whose product is in int8, and of those whose product is not."""
    from opgraph.lowering.fusion import fuse

    found: tuple[list[str], list[str]] = [], []
    for group in fuse(graph):
        if group.head and group.head.op.startswith(("conv", "linear", "matmul")):
            wide = any(graph.types[name].dtype not in ("i8", "u8") for name in group.head.reads)
            found[wide].append(group.nodes[-1].name)
    return found
