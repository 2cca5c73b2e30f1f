"""Runs the float graph on the calibration data, and keeps running statistics of its values."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from opgraph.check import check
from opgraph.errors import Error
from opgraph.ir import Graph, Output
from opgraph.lowering import lower
from opgraph.passes import optimize
from opgraph.quantizer.moments import Moments, has_filters
from opgraph.quantizer.placement import Placement
from opgraph.quantizer.ranges import Grid, Histogram
from opgraph.types import FLOATS, Arrays, to_real


def channel_peaks(graph: Graph, names: list[str], batches: Iterable[Arrays], device: str) -> Arrays:
    """The largest magnitude in each channel of the named values."""
    peaks: dict[str, np.ndarray] = {}
    for values in _observe(graph, names, batches, device):
        for name, x in values.items():
            peak = np.abs(x).max((0, *range(2, x.ndim)), initial=0)
            peaks[name] = np.maximum(peaks.get(name, peak), peak)
    return peaks


def measure(
    graph: Graph, placement: Placement, batches: Iterable[Arrays], device: str
) -> tuple[list[Grid], dict[str, Moments]]:
    """A grid for each family, and the moments of the input of each product that has constant filters."""
    histograms = [Histogram() for _ in placement.families]
    filtered = [n for n in placement.products if (n.name, 1) in placement.weights and has_filters(graph, n)]
    moments = {node.name: Moments(graph, node) for node in filtered}
    names = [name for family in placement.families for name in family.sinks]
    for values in _observe(graph, names + [node.reads[0] for node in filtered], batches, device):
        for family, histogram in zip(placement.families, histograms, strict=True):
            for name in family.sinks:
                histogram.add(values[name])
        for node in filtered:
            moments[node.name].add(values[node.reads[0]])
    pairs = zip(placement.families, histograms, strict=True)
    return [histogram.best_grid(family.symmetric) for family, histogram in pairs], moments


def _observe(graph: Graph, names: list[str], batches: Iterable[Arrays], device: str) -> Iterator[Arrays]:
    """For each batch, the real values of `names`, in f32."""
    from runtime import Engine

    arrays = graph.arrays()
    outputs = tuple(Output(name, name) for name in dict.fromkeys(names))
    engine, count = None, 0
    for count, batch in enumerate(batches, 1):
        values = {}
        if outputs and engine is None:
            plan = lower(optimize(check(replace(graph, outputs=outputs))))
            dims = plan.read_dims({name: array.shape for name, array in batch.items()})
            engine = Engine(replace(plan, dims=dims), device, tune=False)
        for name, stored in (engine(batch) if engine else {}).items():
            type = graph.types[name]
            real = stored if type.dtype in FLOATS else to_real(stored, type, arrays)
            values[name] = real.astype(np.float32, copy=False)
            if not np.isfinite(values[name]).all():
                raise Error(f"cannot calibrate: {name} holds NaN or infinity on batch {count} of the data")
        yield values
    if not count:
        raise Error("cannot calibrate: the data is empty")
