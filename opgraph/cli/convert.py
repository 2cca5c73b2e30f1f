"""`opgraph import` and `opgraph export`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from opgraph import onnx
from opgraph.cli.loading import check_target, is_plan, load_plan, read_graph, weights_file
from opgraph.cli.options import PATH, graph_argument, json_option, weight_options
from opgraph.cli.terminal import counted, say, say_json, say_table

if TYPE_CHECKING:
    from opgraph import Graph


@click.command("import", short_help="Write an ONNX model as a graph that you can read and edit.")
@click.argument("source", metavar="MODEL", type=PATH)
@click.option(
    "-o", "--output", type=PATH, required=True, help="The .og or .json to write. Its weights go beside it."
)
@click.option("--keep-names", is_flag=True, help="Name values as the model does, however long that is.")
@weight_options
@json_option
def import_(
    source: Path, output: Path, keep_names: bool, weights: Path | None, dims: dict[str, int], as_json: bool
) -> None:
    """Writes an ONNX model as a graph, with its weights beside it.

    --weights binds the inputs that it names to constants.
    """
    beside = output.with_suffix(".safetensors") if output.name else output
    check_target(output, (".og", ".json"), [source, weights])
    check_target(beside, (".safetensors",), [source, weights])
    graph = onnx.tidy(onnx.read(source, weights, dims), keep_names)
    _write(replace(graph, weights=beside.name), output, beside)
    inputs = {value.name: str(value.type) for value in graph.inputs}
    outputs = {out.name: str(out.type or graph.types[out.value]) for out in graph.outputs}
    if as_json:
        files = {"graph": str(output), "weights": str(beside)}
        say_json(files | {"dims": dict(graph.dims), "inputs": inputs, "outputs": outputs})
        return
    say_table(
        [*(("input", *port) for port in inputs.items()), *(("output", *port) for port in outputs.items())]
    )
    size = f"{beside.stat().st_size / 1e6:.1f} MB"
    say(f"wrote {output} ({counted(len(graph.nodes), 'op')}) and {beside} ({size})")


@click.command(short_help="Write a graph as an ONNX model, in the QDQ form.")
@graph_argument
@click.option("-o", "--output", type=PATH, required=True, help="The .onnx file to write.")
@weight_options
@json_option
def export(source: Path, output: Path, weights: Path | None, dims: dict[str, int], as_json: bool) -> None:
    """Writes a graph and its weights as an ONNX model. Scales become QuantizeLinear and DequantizeLinear."""
    graph = (
        load_plan(source, weights, dims)[0].graph if is_plan(source) else read_graph(source, dims, weights)
    )
    check_target(output, (".onnx",), [source, weights_file(graph, weights)])
    onnx.write(graph, output, weights)
    if as_json:
        say_json({"model": str(output), "bytes": output.stat().st_size})
    else:
        say(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")


def _write(graph: Graph, output: Path, beside: Path) -> None:
    from opgraph import syntax
    from opgraph.files import replacing
    from opgraph.weights import write_arrays

    text = syntax.json_text(graph) if output.suffix.lower() == ".json" else syntax.to_text(graph)
    arrays = {p.name: p.data for p in graph.params if p.value is None and p.data is not None}
    # Scales in the text belong to these weights, so neither file is replaced until both are written.
    with replacing(output) as file:
        file.write(text.encode())
        file.flush()
        write_arrays(beside, arrays)
