"""What a graph means: each node computed on real numbers, in float64."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from opgraph.ir import Graph, Node
from opgraph.ops import OPS
from opgraph.sizes import concrete
from opgraph.types import Arrays


def real_result(graph: Graph, node: Node, reals: Arrays, dims: Mapping[str, int]) -> np.ndarray:
    """A node's result before any rounding to its type, from the real values of its operands."""
    operands = [reals[o] if isinstance(o, str) else np.asarray(o, np.float64) for o in node.operands]
    shape = concrete(graph.types[node.name].shape, dims)
    with np.errstate(all="ignore"):
        return np.asarray(OPS[node.op].meaning(graph.settings[node.name], shape, *operands))
