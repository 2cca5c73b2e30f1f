"""Computes the nodes that read only params, and makes params of them."""

from __future__ import annotations

import math
from dataclasses import replace

from opgraph.check import check
from opgraph.ir import Graph, Param
from opgraph.reference import wrapped_result
from opgraph.sizes import concrete, names_in
from opgraph.types import to_real, to_stored

MAX_GROWTH = 1 << 24  # a result that outgrows its operands by more elements is left to run time


def fold_constants(graph: Graph) -> Graph:
    arrays = graph.arrays()
    folded: dict[str, Param] = {}
    nodes = []
    for node in graph.nodes:
        type = graph.types[node.name]
        known = all(name in arrays for name in node.reads) and not names_in(*type.shape)
        if (
            known
            and math.prod(concrete(type.shape, {})) <= sum(arrays[n].size for n in node.reads) + MAX_GROWTH
        ):
            reals = {name: to_real(arrays[name], graph.types[name], arrays) for name in node.reads}
            arrays[node.name] = to_stored(wrapped_result(graph, node, reals, {}), type, arrays)
            folded[node.name] = Param(node.name, type, place=node.place, data=arrays[node.name])
        elif node.op == "bias" and node.operands[0] in folded:  # its axis came from the op that is gone
            nodes.append(replace(node, attributes=dict(graph.settings[node.name])))
        else:
            nodes.append(node)
    if not folded:
        return graph
    return check(replace(graph, nodes=tuple(nodes), params=(*graph.params, *folded.values())))
