"""ONNX in and out. docs/onnx.md says what is supported. The `onnx` package is imported at the first call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from opgraph.errors import Error, Place, blaming
from opgraph.files import is_onnx, path_of, place_of, replacing

if TYPE_CHECKING:
    from onnx import ModelProto

    from opgraph.dims import Shapes, ShapesOf
    from opgraph.ir import Graph
    from opgraph.weights import Weights

__all__ = ["from_model", "read", "tidy", "to_model", "write"]


def read(
    path: str | os.PathLike[str], weights: Weights = None, dims: Mapping[str, int] | None = None
) -> Graph:
    """The model in an ONNX file, as a checked graph with its weights bound.

    `weights`, a file or a dict of arrays, binds the inputs that it names to constants. `dims` gives the
    defaults of free sizes. Values have the names of the model's tensors: see `from_model`.
    """
    with _reporting(place_of(path)):
        from opgraph.onnx.files import load

        return _imported(load(path), path_of(path), weights, dims)


def read_for(
    path: str | os.PathLike[str] | ModelProto,
    weights: Weights,
    dims: Mapping[str, int] | None,
    shapes: ShapesOf | None,
) -> Graph:
    """As `read` or `from_model`, with free sizes taken from the data that the model is about to get."""
    if not isinstance(path, str | os.PathLike):
        return _imported(path, None, weights, dims, shapes)
    if shapes is None:
        return read(path, weights, dims)
    with _reporting(place_of(path)):
        from opgraph.onnx.files import load

        return _imported(load(path), path_of(path), weights, dims, shapes)


def from_model(model: ModelProto, weights: Weights = None, dims: Mapping[str, int] | None = None) -> Graph:
    """As `read`, for a model in memory.

    A node that has a tensor's name holds that tensor: its real numbers if the tensor is a float, and
    otherwise its stored values. An input or output with `layout=nhwc` is the tensor as the caller sees it.
    """
    with _reporting(None):
        import onnx

        if not isinstance(model, onnx.ModelProto):
            raise Error(
                f"from_model takes a ModelProto, not {type(model).__name__}", hint="read takes a path"
            )
        return _imported(model, None, weights, dims)


def tidy(graph: Graph, keep_names: bool = False) -> Graph:
    """An imported graph as `opgraph import` writes it: a statement for each step, named after its layer."""
    from opgraph.onnx import tidying
    from opgraph.weights import bind

    return tidying.tidy(bind(_checked(graph)), keep_names)


def to_model(graph: Graph, weights: Weights = None, *, signed_weights: bool = False) -> ModelProto:
    """`graph` as an ONNX model in the QDQ form. `weights` is as for `opgraph.compile`.

    A node's tensor has the node's name, and holds its stored values in its logical shape. An input or output
    is the array as the caller sees it. Where that is another tensor, the value's own is `NAME/value`.
    Only a product that is one ONNX node with its bias has no tensor.

    The i8 weights of a product are written as u8 of the same real values, which ONNX Runtime sums exactly on
    every CPU. `signed_weights` keeps them i8, for runtimes that take no others.
    """
    with _reporting(None):
        from opgraph.onnx.exporter import spell_out
        from opgraph.weights import bind

        return spell_out(bind(_checked(graph), weights), signed_weights=signed_weights)


def write(
    graph: Graph, path: str | os.PathLike[str], weights: Weights = None, *, signed_weights: bool = False
) -> None:
    """Writes what `to_model` gives to a file, atomically."""
    if not is_onnx(path):
        raise Error("a model is written to an .onnx file", place_of(path))
    model = to_model(graph, weights, signed_weights=signed_weights)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def data_files(path: str | os.PathLike[str]) -> list[str]:
    """The files that hold a model's external data, relative to its folder."""
    with _reporting(place_of(path)):
        from opgraph.onnx.files import external_files, load

        return external_files(load(path))


def _checked(graph: object) -> Graph:
    from opgraph.dims import with_dims
    from opgraph.ir.graph import graph_in

    if (held := graph_in(graph)) is None:
        raise Error(f"graph must be a Graph, not {type(graph).__name__}", hint="opgraph.read(path) gives one")
    return with_dims(held, None)


def _imported(
    proto: ModelProto,
    path: Path | None,
    weights: Weights,
    dims: Mapping[str, int] | None,
    shapes: ShapesOf | None = None,
) -> Graph:
    """Data that cannot be read, or does not fit, is left to its reader, whose message names the input."""
    from opgraph.dims import given_dims
    from opgraph.onnx.importer import translate
    from opgraph.onnx.model import unpack, with_constants

    model = with_constants(unpack(proto, path and path.absolute().parent), weights)
    arguments = model, path.stem if path else model.name, str(path or "<model>"), given_dims(dims)
    inputs = [port for port in model.inputs if port.name not in model.constants]
    data: Shapes = {}
    if shapes and any(port.shape is None or str in map(type, port.shape) for port in inputs):
        with suppress(Error):
            data = shapes([port.name for port in inputs])
    try:
        return translate(*arguments, data)
    except Error:
        if data:
            with suppress(Error):
                return translate(*arguments, {})
        raise


@contextmanager
def _reporting(place: Place | None) -> Iterator[None]:
    """Says so if the onnx package is missing, and gives `place` to the faults that have none."""
    try:
        with blaming(place):
            yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("onnx", "google"):
            raise
        raise Error("ONNX needs the onnx package", place, "pip install 'opgraph[onnx]'") from None
