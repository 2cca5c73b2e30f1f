"""Rewrites from Graph to Graph. Each takes a checked graph with bound weights, and gives one."""

from opgraph.ir import Graph
from opgraph.passes.drop_roundings import drop_roundings
from opgraph.passes.fix_sizes import fix_sizes
from opgraph.passes.fold_batch_norm import fold_batch_norm
from opgraph.passes.fold_constants import fold_constants
from opgraph.passes.fold_pad import fold_pad
from opgraph.passes.hoist_relu import hoist_relu
from opgraph.passes.prune import prune
from opgraph.passes.sign_bytes import sign_bytes
from opgraph.passes.widen_operands import widen_operands

PASSES = (
    fix_sizes,
    prune,
    hoist_relu,  # before drop_roundings, or a stored value could take the name of one that differs from it
    drop_roundings,
    fold_pad,
    widen_operands,
    fold_constants,
    fold_batch_norm,
    sign_bytes,
    prune,
)


def optimize(graph: Graph) -> Graph:
    for rewrite in PASSES:
        graph = rewrite(graph)
    return graph
