"""Stores as i8 the u8 tensors that the caller never sees, and takes zero points off weights where they fit.

The real numbers do not change. Fast kernels want signed operands, and weights with no zero point.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import numpy as np

from opgraph.check import check
from opgraph.ir import Graph, Node, Param
from opgraph.ops import OPS
from opgraph.passes.pinned import pinned_values
from opgraph.types import Arrays, TensorType, ZeroPoint, grid


def sign_bytes(graph: Graph) -> Graph:
    arrays, readers, pinned = graph.arrays(), graph.readers(), pinned_values(graph)
    unsigned = _must_stay_unsigned(graph)

    def signed_node(node: Node) -> Node:
        type = graph.types[node.name]
        if (
            OPS[node.op].fusion != "rounds"
            or type.dtype != "u8"
            or type.scale is None
            or node.name in unsigned
        ):
            return node
        return replace(
            node, attributes={**node.attributes, "dtype": "i8", "zero_point": _less_128(type, arrays)}
        )

    def signed_param(param: Param) -> Param:
        type = graph.types[param.name]
        summed = all(isinstance(r, Node) and OPS[r.op].fusion == "head" for r in readers[param.name])
        if type.scale is None or type.dtype not in ("i8", "u8") or param.name in pinned or not summed:
            return param
        if type.dtype == "i8" and type.zero_point == 0:
            return param
        data = arrays[param.name].astype(np.int16)
        centred = data - grid(type, arrays)[1].astype(np.int16)
        if centred.min(initial=0) >= -128 and centred.max(initial=0) <= 127:
            data, type = centred, replace(type, zero_point=0)
        elif type.dtype == "u8":
            data, type = data - 128, replace(type, zero_point=_less_128(type, arrays))
        return Param(param.name, replace(type, dtype="i8"), place=param.place, data=np.asarray(data, np.int8))

    nodes, params = tuple(map(signed_node, graph.nodes)), tuple(map(signed_param, graph.params))
    if (nodes, params) == (graph.nodes, graph.params):
        return graph
    return check(replace(graph, nodes=nodes, params=params))


def _must_stay_unsigned(graph: Graph) -> set[str]:
    """The values that share their type with an output, or with a u8 input or param.

    The parts of any other concat all change alike, and so it still keeps their type.
    """
    linked: dict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if graph.types[node.name].scale is not None and OPS[node.op].fusion != "rounds":
            for name in node.reads:
                linked[name].append(node.name)
                linked[node.name].append(name)
    waiting = [output.value for output in graph.outputs]
    waiting += [value.name for value in graph.inputs + graph.params if graph.types[value.name].dtype == "u8"]
    found = set(waiting)
    while waiting:
        more = set(linked[waiting.pop()]) - found
        found |= more
        waiting += more
    return found


def _less_128(type: TensorType, arrays: Arrays) -> ZeroPoint:
    zero_point = grid(type, arrays)[1].astype(int) - 128
    return tuple(zero_point.ravel().tolist()) if zero_point.ndim else int(zero_point)
