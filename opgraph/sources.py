"""Models that are given in memory: a Graph, a JSON document, or another library's object."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from opgraph import onnx, syntax, tracing
from opgraph.dims import with_dims
from opgraph.errors import Error
from opgraph.ir import Graph
from opgraph.ir.graph import graph_in
from opgraph.weights import Weights, bind

KINDS = "a path, a dict, a Graph, a Quantized, a ModelProto or an ExportedProgram"


def bound_graph(source: object, weights: Weights, dims: Mapping[str, int] | None) -> Graph:
    """The graph that `source` is or holds."""
    if is_model_proto(source):
        return bind(onnx.read_for(source, weights, dims, None))
    if tracing.is_program(source):
        if weights is not None:
            raise Error("an ExportedProgram holds its own weights", hint="load the others before you export")
        tracing.require_packages()
        from opgraph.tracing.translation import from_program

        return from_program(source, dims)
    graph = syntax.from_json(source) if isinstance(source, dict) else held_graph(source)
    return bind(with_dims(graph, dims), weights)


def held_graph(source: object) -> Graph:
    if graph := graph_in(source):
        return graph
    if tracing.is_module(source):
        hint = "opgraph.torch.compile(model, (example,)) gives a module, and its .plan is the plan"
        raise Error(f"{type(source).__name__} is a PyTorch module, which needs an example input", hint=hint)
    raise Error(f"a model must be {KINDS}, not {type(source).__name__}")


def is_model_proto(source: object) -> bool:
    return "onnx" in sys.modules and isinstance(source, sys.modules["onnx"].ModelProto)


@dataclass(frozen=True)
class _Same:
    """Equal only for one object, which it keeps alive so that no other gets its id."""

    id: int
    held: object = field(compare=False)


def identity(source: Any) -> Hashable:
    """What tells one model from another. One that can change is known by its contents."""
    if isinstance(source, dict):
        return repr(source)
    if is_model_proto(source):
        graph = source.graph
        parts = (*source.opset_import, *source.functions, *graph.input, *graph.output, *graph.node)
        digest = hashlib.sha256()
        for part in (*parts, *graph.initializer):  # the whole may be over protobuf's limit
            digest.update(part.SerializeToString())
        return digest.digest()
    if tracing.is_program(source):
        from opgraph.tracing.digests import digest_of

        weights = (*source.state_dict.values(), *source.constants.values())
        return _Same(id(source), source), *map(digest_of, weights)
    graph = held_graph(source)
    return _Same(id(graph), graph)
