"""Drops the nodes and params that no output depends on."""

from __future__ import annotations

from dataclasses import replace

from opgraph.check import check
from opgraph.ir import Graph
from opgraph.types import TensorType, grid_params


def prune(graph: Graph) -> Graph:
    live = {output.value for output in graph.outputs}
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(node.reads)
    types: list[TensorType | None] = [graph.types[name] for name in live]
    types += [value.type for value in graph.inputs + graph.outputs]
    live |= grid_params(types)
    nodes = tuple(node for node in graph.nodes if node.name in live)
    params = tuple(param for param in graph.params if param.name in live)
    if len(nodes) + len(params) == len(graph.nodes) + len(graph.params):
        return graph
    return check(replace(graph, nodes=nodes, params=params))
