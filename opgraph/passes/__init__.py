"""Rewrites from Graph to Graph. Each takes a checked graph with bound weights, and gives one."""

from collections.abc import Callable

from opgraph.check import check
from opgraph.errors import Error
from opgraph.ir import Graph
from opgraph.passes.drop_roundings import drop_roundings
from opgraph.passes.expand_composites import expand_composites
from opgraph.passes.expose_scales import expose_scales
from opgraph.passes.fix_sizes import fix_sizes
from opgraph.passes.fold_batch_norm import fold_batch_norm
from opgraph.passes.fold_constants import fold_constants
from opgraph.passes.fold_pad import fold_pad
from opgraph.passes.gather_scales import gather_scales
from opgraph.passes.hoist_over_concat import hoist_over_concat
from opgraph.passes.hoist_relu import hoist_relu
from opgraph.passes.hoist_slices import hoist_slices
from opgraph.passes.hoist_transposes import hoist_transposes
from opgraph.passes.join_siblings import join_siblings
from opgraph.passes.kept_types import changed_types
from opgraph.passes.prune import prune
from opgraph.passes.sign_bytes import sign_bytes
from opgraph.passes.skip_expands import skip_expands
from opgraph.passes.widen_operands import widen_operands

PASSES = (
    fix_sizes,
    prune,
    skip_expands,
    hoist_over_concat,
    hoist_relu,  # before drop_roundings, or a stored value could take the name of one that differs from it
    drop_roundings,
    fold_pad,
    hoist_transposes,
    hoist_slices,
    join_siblings,
    expand_composites,
    expose_scales,
    gather_scales,
    widen_operands,
    fold_constants,
    fold_batch_norm,
    sign_bytes,
    prune,
)
# These change how inner values are stored, or how their scales are spelt.
_RETYPING = ("hoist_relu", "drop_roundings", "join_siblings", "sign_bytes")
_OUR_FAULT = "this is a bug in opgraph, not in the graph"


def optimize(graph: Graph) -> Graph:
    for rewrite in PASSES:
        graph = apply_pass(rewrite, graph)
    return graph


def apply_pass(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """`rewrite(graph)`, or an error that names the pass if its result does not check or has other types."""
    name = rewrite.__name__
    try:
        if (rewritten := rewrite(graph)) is graph:
            return graph
        rewritten = check(rewritten)
    except Error as error:
        fault = error.diagnostics[0]
        raise Error(f"the pass {name} broke the graph: {fault.message}", fault.place, _OUR_FAULT) from None
    for change in changed_types(graph, rewritten, retypes=name in _RETYPING):
        raise Error(f"the pass {name} changed {change}", graph.place, _OUR_FAULT)
    return rewritten
