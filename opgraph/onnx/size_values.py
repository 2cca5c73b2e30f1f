"""Makes values of named sizes, where a model computes with them and does not only shape tensors by them."""

from __future__ import annotations

import numpy as np

from opgraph.onnx.builder import Builder
from opgraph.onnx.tensors import Known, Tensor, Value
from opgraph.sizes import Size, names_in


def lifted(b: Builder, x: Tensor) -> Tensor:
    """`x`, as a value of the graph if it holds named sizes."""
    if not (isinstance(x, Known) and x.array.dtype == object and names_in(*x.array.flat)):
        return x
    b.spend(1024 * x.array.size)  # each is a node
    names = [size_value(b, size) for size in x.array.flat]
    if len(names) > 1:
        names = [b.emit("concat", *(b.emit("reshape", name, shape=(1,)) for name in names), axis=0)]
    fits = b.types[names[0]].shape == x.array.shape
    return Value(names[0] if fits else b.emit("reshape", names[0], shape=x.array.shape), "i64")


def size_value(b: Builder, size: Size) -> str:
    """An i64 scalar."""
    return (
        b.param(Known(np.array(size, np.int64))) if isinstance(size, int) else b.shared("scalar", value=size)
    )
