"""Graphs in files of every form, and the weights beside them."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from opgraph import onnx, syntax
from opgraph.arrayfiles import write_arrays
from opgraph.errors import Error
from opgraph.files import is_onnx, is_plan, path_of, place_of, replacing
from opgraph.ir import Graph


def read(path: str | os.PathLike[str]) -> Graph:
    """The graph in a text or JSON file, whatever its suffix; or in an .onnx file, weights and all."""
    if is_onnx(path):
        return onnx.read(path)
    graph = syntax.parse(syntax.read_text(path), place_of(path).file)
    return replace(graph, folder=path_of(path).absolute().parent)


def weights_files(path: str | os.PathLike[str]) -> list[str]:
    """The files of weights that a graph, model or plan names, relative to its folder."""
    if is_onnx(path):
        return onnx.data_files(path)
    named = None if is_plan(path) else read(path).weights
    return [named] if named else []


def weights_beside(path: Path) -> Path:
    """Where `save` puts the weights. The caller never named that file, so it must be new or the graph's."""
    beside = path.with_suffix(".safetensors")
    if os.path.lexists(beside):
        with suppress(Error):
            if path.is_file() and (named := read(path).weights) and Path(named) == Path(beside.name):
                return beside
        message = f"would be lost, as the weights of {path.name} go there"
        raise Error(message, place_of(beside), "choose another name for the graph, or delete this file")
    return beside


def save(graph: Graph, path: Path) -> None:
    """Writes a bound graph as text or JSON, by the suffix. It names the `.safetensors` of the same stem."""
    beside = weights_beside(path)
    graph = replace(graph, weights=beside.name)
    text = syntax.json_text(graph) if path.suffix.lower() == ".json" else syntax.to_text(graph)
    arrays = {p.name: p.data for p in graph.params if p.value is None and p.data is not None}
    # Scales in the text belong to these weights, so neither file is replaced until both are written.
    with replacing(path) as file:
        file.write(text.encode())
        file.flush()
        write_arrays(beside, arrays)
