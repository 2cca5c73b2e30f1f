"""From a graph and its weights to a Plan."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opgraph import graphfile, onnx
from opgraph.check import is_fully_typed
from opgraph.dims import merged_dims, with_dims
from opgraph.errors import Error
from opgraph.files import is_onnx, is_plan
from opgraph.lowering import lower
from opgraph.padding import with_padding_zeroed
from opgraph.passes import optimize
from opgraph.plan import Plan
from opgraph.plan.file import load
from opgraph.sizes import concrete
from opgraph.sources import bound_graph


def compile(
    source: Any,
    weights: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    *,
    zero_padding: bool = False,
) -> Plan:
    """Compiles a graph or ONNX file, a JSON document, a Graph, Quantized, ModelProto or ExportedProgram.

    `weights` is a `.safetensors` or `.npz` file or a dict of arrays; by default, the file that the graph
    names. `dims` replaces the defaults of named sizes, which are the sizes that an engine builds ahead.
    An ONNX model holds its own weights, and there `weights` binds inputs to constants. Needs no GPU.

    `zero_padding` puts zeros where an encoder's outputs have padded tokens, so that a GPU can skip those.
    """
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, Plan) or (is_path and is_plan(source)):
        if zero_padding:
            raise Error(
                "a plan's padding cannot be zeroed now", hint="compile its graph again with that option"
            )
        return _reopen(source, weights, dims)
    if isinstance(source, str) and "\n" in source:
        raise Error("compile takes a path, not a graph's text", hint="pass opgraph.parse(text)")
    if is_path and is_onnx(source):
        source, weights, dims = onnx.read(source, weights, dims), None, None
    elif is_path:
        source = graphfile.read(source)
    graph = bound_graph(source, weights, dims)
    return lower(optimize(with_padding_zeroed(graph) if zero_padding else graph))


def _reopen(source: Plan | str | os.PathLike[str], weights: object, dims: Mapping[str, int] | None) -> Plan:
    if weights is not None:
        subject = "a Plan" if isinstance(source, Plan) else source
        raise Error(f"{subject} holds its own weights", hint="compile the graph again to use other weights")
    plan = source if isinstance(source, Plan) else load(source)
    merged = merged_dims(plan.dims, dims)
    plan.read_dims({port.name: concrete(plan.port_shape(port), merged) for port in plan.inputs})
    graph = with_dims(plan.graph, dims) if is_fully_typed(plan.graph) else replace(plan.graph, dims=merged)
    return replace(plan, dims=merged, graph=graph)
