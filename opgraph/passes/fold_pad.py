"""Moves a pad of zeros around an image into the convs that read it. A conv pads with real zero, too."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from opgraph.check import check
from opgraph.ir import Graph, Node
from opgraph.passes.prune import prune
from opgraph.sizes import concrete


def fold_pad(graph: Graph) -> Graph:
    bordered: dict[str, tuple[str, np.ndarray]] = {}  # a pad's result: the image inside, and the zeros around
    nodes: list[Node] = []
    for node in graph.nodes:
        given = graph.settings[node.name]
        if node.op == "pad" and given["mode"] == "constant" and not given["value"]:
            pads, (x,) = np.array(given["pad"]), node.reads
            if not pads[:2].any() and all(concrete(graph.types[x].shape[2:], graph.dims)):
                image, inner = bordered.get(x, (x, 0))
                bordered[node.name] = image, pads[2:] + inner
        elif node.op == "conv" and node.reads[0] in bordered and given["slide"].pad != "same":
            image, pads = bordered[node.reads[0]]
            total = tuple(map(tuple, (pads + given["slide"].pad).tolist()))
            node = replace(
                node, operands=(image, node.reads[1]), attributes={**node.attributes, "pad": total}
            )
        nodes.append(node)
    return graph if tuple(nodes) == graph.nodes else prune(check(replace(graph, nodes=tuple(nodes))))
