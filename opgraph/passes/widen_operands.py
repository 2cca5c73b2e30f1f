"""Dequantizes the operands that an op cannot use as they are stored.

Examples are a conv of i8 with f16, a scale on the axis that is summed, and a concat of unlike types.
"""

from __future__ import annotations

from dataclasses import replace

from opgraph.check import check
from opgraph.ir import Graph, Node, fresh_name


def widen_operands(graph: Graph) -> Graph:
    taken = set(graph.types)
    wide: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        if not graph.settings[node.name].get("stored", True):
            for name in node.reads:
                if name not in wide and graph.types[name].dtype != "f32":
                    wide[name] = fresh_name(f"{name}.f32", taken)
                    taken.add(wide[name])
                    nodes.append(Node(wide[name], "dequantize", (name,), place=node.place))
            node = replace(node, operands=tuple(wide.get(name, name) for name in node.reads))
        nodes.append(node)
    return check(replace(graph, nodes=tuple(nodes))) if wide else graph
