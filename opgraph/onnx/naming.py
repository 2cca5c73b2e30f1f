"""Renames a graph's values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from opgraph.check import check
from opgraph.ir import Graph


def renamed(graph: Graph, names: Mapping[str, str]) -> Graph:
    def name(value: Any) -> Any:
        return names.get(value, value) if isinstance(value, str) else value

    def retyped(value: Any) -> Any:
        type = value.type
        return replace(
            value, type=type and replace(type, scale=name(type.scale), zero_point=name(type.zero_point))
        )

    nodes = (
        replace(
            node,
            name=name(node.name),
            operands=tuple(map(name, node.operands)),
            attributes={
                k: name(v) if k in ("scale", "zero_point") else v for k, v in node.attributes.items()
            },
        )
        for node in graph.nodes
    )
    return check(
        replace(
            graph,
            inputs=tuple(replace(retyped(value), name=name(value.name)) for value in graph.inputs),
            params=tuple(replace(retyped(value), name=name(value.name)) for value in graph.params),
            nodes=tuple(nodes),
            outputs=tuple(replace(retyped(output), value=name(output.value)) for output in graph.outputs),
        )
    )
