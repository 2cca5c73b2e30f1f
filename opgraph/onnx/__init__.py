"""ONNX in and out. docs/onnx.md says what is supported. The `onnx` package is imported at the first call."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from opgraph.errors import Error, Place

if TYPE_CHECKING:
    from onnx import ModelProto

    from opgraph.ir import Graph
    from opgraph.weights import Weights

__all__ = ["from_model", "is_onnx", "read", "tidy", "to_model", "write"]


def is_onnx(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def read(
    path: str | os.PathLike[str], weights: Weights = None, dims: Mapping[str, int] | None = None
) -> Graph:
    """The model in an ONNX file, as a checked graph with its weights bound.

    `weights`, a file or a dict of arrays, binds the inputs that it names to constants. `dims` gives the
    defaults of free sizes. Values have the names of the model's tensors: see `from_model`.
    """
    with _reporting(Place(os.fspath(path))):
        from opgraph.onnx.files import load

        return _imported(load(path), Path(path), weights, dims)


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

    return tidying.tidy(graph, keep_names)


def to_model(graph: Graph, weights: Weights = None) -> ModelProto:
    """`graph` as an ONNX model in the QDQ form. `weights` is as for `opgraph.compile`.

    A node's tensor has the node's name, and holds its stored values in its logical shape. An input or output
    is the array as the caller sees it. Where that is another tensor, the value's own is `NAME/value`.
    Only a product that is one ONNX node with its bias has no tensor.
    """
    with _reporting(None):
        from opgraph.onnx.exporter import spell_out
        from opgraph.weights import bind

        return spell_out(bind(graph, weights))


def write(graph: Graph, path: str | os.PathLike[str], weights: Weights = None) -> None:
    """Writes `to_model(graph, weights)` to a file, atomically."""
    from opgraph.files import replacing

    model = to_model(graph, weights)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _imported(
    proto: ModelProto, path: Path | None, weights: Weights, dims: Mapping[str, int] | None
) -> Graph:
    from opgraph.onnx.importer import translate
    from opgraph.onnx.model import unpack, with_constants

    model = with_constants(unpack(proto, path and path.absolute().parent), weights)
    return translate(model, path.stem if path else model.name, str(path or "<model>"), dims or {})


@contextmanager
def _reporting(place: Place | None) -> Iterator[None]:
    """Gives `place` to the faults that have none."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in ("onnx", "google"):
            raise
        raise Error("ONNX needs the onnx package", place, "pip install 'opgraph[onnx]'") from None
    except Error as error:
        raise Error(replace(fault, place=fault.place or place) for fault in error.diagnostics) from None
