"""Graphs that travel without their weight matrices, and get seeded ones in their place."""

from __future__ import annotations

import shutil
import statistics
import zlib
from pathlib import Path

import numpy as np

import opgraph
from opgraph.ir import Graph
from opgraph.sizes import concrete
from opgraph.types import saturate
from opgraph.weights import bind, gather, missing, random_weights, write_arrays

LARGE = 2**14  # elements, from which a param is a matrix that `strip` leaves out
# The standard deviations of real matrices: in steps, with each row's peak at the type's limit, or in floats.
SPREADS = {"i8": 32.0, "f8": 110.0}
FLOAT_SPREAD = 0.04


def filled(graph: Graph) -> Graph:
    """`graph` with the weights that it has, and bell-shaped ones that use their type's range for the rest."""
    arrays = gather(graph)
    bell = np.array([statistics.NormalDist().inv_cdf((index + 0.5) / 2**16) for index in range(2**16)])
    for name in missing(graph, arrays):
        type = graph.types[name]
        if np.prod(shape := concrete(type.shape, graph.dims)) >= LARGE:
            picks = np.random.default_rng(zlib.crc32(name.encode())).integers(0, len(bell), shape, np.uint16)
            arrays[name] = saturate(bell * SPREADS.get(type.dtype, FLOAT_SPREAD), type.dtype)[picks]
    return bind(graph, random_weights(graph, given=arrays))


def strip(path: Path, folder: Path) -> None:
    graph = opgraph.read(path)
    if folder.resolve() == path.parent.resolve() or not graph.weights:
        raise SystemExit(f"{path} must name its weights, and lie outside {folder}")
    write_arrays(folder / graph.weights, {name: a for name, a in gather(graph).items() if a.size < LARGE})
    shutil.copy(path, folder)
