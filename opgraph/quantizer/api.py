"""`opgraph.quantize`, and its result."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any
from warnings import warn

from opgraph import graphfile, onnx, tracing
from opgraph.compiler import compile
from opgraph.dims import ShapesOf
from opgraph.errors import Error, Place
from opgraph.files import is_onnx, is_plan, path_of, place_of
from opgraph.ir import Graph
from opgraph.ir.graph import graph_in
from opgraph.plan import Plan
from opgraph.quantizer import quantize_with_report
from opgraph.quantizer.fallback import Fallback
from opgraph.quantizer.noise import Layer
from opgraph.quantizer.recipe import DEFAULT, HALVES, Recipe
from opgraph.quantizer.samples import Upcoming, from_python
from opgraph.sources import bound_graph, is_model_proto
from opgraph.weights import Weights
from opgraph.weights.binding import named_file


@dataclass(frozen=True)
class Quantized:
    """A quantized `graph`, which holds its weights, and the noise in its `layers`, worst first.

    `fallbacks` are the values that were left in float, and `warnings` tell of outputs that are still poor.
    """

    graph: Graph = field(repr=False)
    layers: tuple[Layer, ...] = field(repr=False)
    samples: int
    _sources: tuple[Path, ...] = field(default=(), repr=False)
    fallbacks: tuple[Fallback, ...] = field(default=(), repr=False, kw_only=True)
    warnings: tuple[str, ...] = field(default=(), repr=False, kw_only=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an `.og` or `.json` file, and a `.safetensors` beside it, but over no file that was read."""
        target = path_of(path)
        if target.suffix.lower() not in (".og", ".json"):
            raise Error("a graph is saved to an .og or .json file", place_of(path))
        for file in filter(os.path.exists, (target, target.with_suffix(".safetensors"))):
            if any(os.path.exists(source) and file.samefile(source) for source in self._sources):
                raise Error(
                    "was read to quantize, and would be lost", Place(str(file)), "choose another name"
                )
        graphfile.save(self.graph, target)


def quantize(
    source: Any,
    data: str | os.PathLike[str] | Iterable[Any] | None = None,
    weights: Weights = None,
    dims: Mapping[str, int] | None = None,
    *,
    limit: int | None = None,
    device: str = "auto",
    dtype: str = DEFAULT.dtype,
    ranges: str = DEFAULT.ranges,
    percentile: float | None = None,
    symmetric: bool = DEFAULT.symmetric,
    balance: bool = DEFAULT.balance,
    bias_correction: bool = DEFAULT.bias_correction,
    f16: str | Iterable[str] = (),
    fallback: bool = DEFAULT.fallback,
) -> Quantized:
    """Makes an 8-bit or 16-bit graph from a float one. `source`, `weights` and `dims` are as for `compile`.

    `data` is a folder, a file of arrays, one batch, or an iterable of batches, which is read only once. A
    batch is a dict of arrays by input name, a tuple that starts with the inputs, or an array for a graph's
    one input. Labels are ignored. `limit` stops it at that many samples. The other options are those of
    `opgraph quantize`. A poor output gives a `UserWarning`. The dtypes `f16` and `bf16` need no data.
    `source` may also be a PyTorch module, whose example is then the first batch.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1):
        raise Error(f"limit must be a whole number, 1 or more, not {limit!r}")
    names = tuple(f16) if isinstance(f16, Iterable) and not isinstance(f16, str) else (f16,)
    share = DEFAULT.percentile if percentile is None else percentile
    recipe = Recipe(dtype, ranges, share, symmetric, balance, bias_correction, names, fallback)
    if percentile is not None and ranges != "percentile":
        raise Error('percentile needs ranges="percentile"')

    if data is None and dtype not in HALVES:
        raise Error(f"dtype {dtype} needs data to calibrate on", hint="f16 and bf16 need none")

    upcoming = Upcoming(data)
    if data is not None and tracing.is_module(source) and not graph_in(source):
        source = _traced(source, upcoming)
    graph = float_graph(source, weights, dims, None if data is None else upcoming.shapes)
    files = [
        Path(f).absolute()
        for f in (source, weights, data, named_file(graph))
        if isinstance(f, str | os.PathLike)
    ]
    if data is None:
        halved, _ = quantize_with_report(graph, None, device, recipe)
        return Quantized(replace(halved, weights=None), (), 0, tuple(files))
    with from_python(compile(graph), upcoming.data, limit) as samples:
        quantized, report = quantize_with_report(
            graph, lambda _: (inputs for inputs, _ in samples.batches()), device, recipe
        )
    for message in report.warnings:
        warn(message, stacklevel=2)
    return Quantized(
        replace(quantized, weights=None),
        report.layers,
        samples.count,
        (*files, *(f.absolute() for f in samples.files)),
        fallbacks=report.fallbacks,
        warnings=report.warnings,
    )


def float_graph(
    source: Any, weights: Weights, dims: Mapping[str, int] | None, shapes: ShapesOf | None = None
) -> Graph:
    """The bound graph, as it was written: a compiled one has casts that would stand in the way.

    An ONNX model's values get the names that `opgraph import` gives them, and its free sizes `shapes`.
    """
    is_path = isinstance(source, str | os.PathLike)
    if isinstance(source, Plan) or (is_path and is_plan(source)):
        return compile(source, weights, dims).graph
    if is_model_proto(source) or (is_path and is_onnx(source)):
        return onnx.tidy(onnx.read_for(source, weights, dims, shapes))
    return bound_graph(graphfile.read(source) if is_path else source, weights, dims)


def _traced(model: Any, upcoming: Upcoming) -> Graph:
    """A PyTorch module's graph, with the first batch as its example."""
    tracing.require_packages()
    from opgraph.tracing.calls import example_in
    from opgraph.tracing.export import choices_of_axes, warn_of_training
    from opgraph.tracing.trace import trace

    warn_of_training(model)
    example, upcoming.data = example_in(model, upcoming.data)
    return trace(model, example, choices_of_axes(example.tensors, image_sizes=True)).graph
