"""From a float graph, its weights and calibration data to an int8 graph. docs/quantize.md has the method."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from opgraph.errors import Error
from opgraph.ir import Graph
from opgraph.passes.fix_sizes import fix_sizes
from opgraph.passes.fold_batch_norm import fold_batch_norm
from opgraph.passes.fold_constants import fold_constants
from opgraph.passes.prune import prune
from opgraph.quantizer.calibration import channel_peaks, measure
from opgraph.quantizer.equalization import channel_sets, equalize
from opgraph.quantizer.placement import place
from opgraph.quantizer.rewriting import rewrite
from opgraph.types import Arrays


def quantize(graph: Graph, batches: Callable[[str], Iterable[Arrays]], device: str = "auto") -> Graph:
    """The int8 form of `graph`. Both have their weights bound, and the same inputs and outputs.

    `batches(purpose)` gives the calibration data, as inputs by name. It is called once or twice.
    """
    graph = prune(fold_batch_norm(fold_constants(prune(fix_sizes(graph)))))
    placement = place(graph)
    if not placement.products:
        raise Error("the graph has no float conv, linear or matmul that int8 could take", graph.place)
    arrays = graph.arrays()
    for name in dict.fromkeys(name for node in placement.products for name in node.reads):
        if name in arrays and not np.isfinite(arrays[name]).all():
            raise Error(f"cannot quantize {name}: it holds NaN or infinity")

    if sets := channel_sets(graph, placement):
        watched = [name for found in sets for name in found.stored]
        graph = equalize(graph, sets, channel_peaks(graph, watched, batches("balancing channels"), device))
    grids, moments = measure(graph, placement, batches("calibrating"), device)
    return rewrite(graph, placement, grids, moments)
