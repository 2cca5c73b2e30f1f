"""Writes a graph with its weights beside it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from opgraph import syntax
from opgraph.arrayfiles import write_arrays
from opgraph.files import replacing
from opgraph.ir import Graph


def save(graph: Graph, path: Path) -> None:
    """Writes a bound graph as text or JSON, by the suffix. It names the `.safetensors` of the same stem."""
    beside = path.with_suffix(".safetensors")
    graph = replace(graph, weights=beside.name)
    text = syntax.json_text(graph) if path.suffix.lower() == ".json" else syntax.to_text(graph)
    arrays = {p.name: p.data for p in graph.params if p.value is None and p.data is not None}
    # Scales in the text belong to these weights, so neither file is replaced until both are written.
    with replacing(path) as file:
        file.write(text.encode())
        file.flush()
        write_arrays(beside, arrays)
