"""Computes ops whose operands are all known, which is how shape arithmetic goes away."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from opgraph.errors import Error
from opgraph.onnx.builder import Builder
from opgraph.onnx.model import numpy_type
from opgraph.onnx.signatures import Rule
from opgraph.onnx.signs import floored
from opgraph.onnx.tensors import Known, axis_of, numeric
from opgraph.sizes import Size, Symbolic, names_in, product
from opgraph.types import saturate


def of_sizes(sizes: Any) -> Known:
    """Sizes, or an array of them, as ONNX's i64 if none has a name."""
    array = np.asarray(sizes, object)
    return Known(array if any(isinstance(s, Symbolic) for s in array.flat) else array.astype(np.int64))


def _whole(array: np.ndarray) -> np.ndarray | None:
    """`array` as Python's integers, which named sizes can be mixed with."""
    if array.dtype == object:
        return array
    return array.astype(np.int64).astype(object) if (array == np.rint(array)).all() else None


def _elementwise(function: Callable[..., Any], on_sizes: Callable[..., Any] | None = None) -> Rule:
    def fold(b: Builder, *operands: Known) -> Known:
        arrays = [x.array for x in operands]
        b.spend(math.prod(np.broadcast_shapes(*(array.shape for array in arrays))))
        if on_sizes and any(array.dtype == object for array in arrays):
            whole = list(map(_whole, arrays))
            if all(array is not None for array in whole):
                return of_sizes(on_sizes(*whole))
        return Known(np.asarray(function(*map(numeric, arrays))), operands[0].name)

    return fold


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """ONNX's integers divide towards zero."""
    return a / b if a.dtype.kind not in "iu" else (a - np.fmod(a, b)) // b


def _div(b: Builder, x: Known, y: Known) -> Known:
    return _elementwise(_divide, np.frompyfunc(b.truncated, 2, 1))(b, x, y)


def _equal_sizes(a: Any, b: Any) -> bool:
    """Exporters compare sizes with -1, which no name stands for."""
    if names_in(a - b) and not any(isinstance(size, int) and size < 0 for size in (a, b)):
        numeric(np.array([a, b], object))
    return bool(a == b)


def _equal(b: Builder, x: Known, y: Known) -> Known:
    if object in (x.array.dtype, y.array.dtype):
        b.spend(math.prod(np.broadcast_shapes(x.array.shape, y.array.shape)))
        return Known(np.asarray(np.frompyfunc(_equal_sizes, 2, 1)(x.array, y.array), bool))
    return _elementwise(np.equal)(b, x, y)


def _mod(b: Builder, x: Known, y: Known, *, fmod: int = 0) -> Known:
    def rest(top: Size, bottom: Size) -> Size:
        return top - bottom * (b.truncated(top, bottom) if fmod else floored(top, bottom))

    return _elementwise(np.fmod if fmod else np.mod, np.frompyfunc(rest, 2, 1))(b, x, y)


def _cast(b: Builder, x: Known, *, to: int, saturate: int = 1) -> Known:
    return converted(x, numpy_type(to))


def converted(x: Known, dtype: np.dtype) -> Known:
    if x.array.dtype == object and dtype.kind == "i":
        return x
    if not issubclass(dtype.type, np.number | np.bool_) and dtype.name != "bfloat16":
        raise Error(f"casts to {dtype}, which is not supported")
    array = numeric(x.array)
    return Known(saturate(array, "bf16") if dtype.name == "bfloat16" else array.astype(dtype), x.name)


def _gather(b: Builder, x: Known, indices: Known, *, axis: int = 0) -> Known:
    axis = axis_of(axis, x.array.ndim)
    b.spend(indices.array.size * x.array.size // max(x.array.shape[axis], 1))
    taken = np.take(x.array, numeric(indices.array), axis)
    return of_sizes(taken) if x.array.dtype == object else Known(np.asarray(taken), x.name)


def _concat(b: Builder, *parts: Known, axis: int) -> Known:
    b.spend(sum(part.array.size for part in parts))
    return Known(np.concatenate([part.array for part in parts], axis))


def _filled(b: Builder, shape: Known, *, value: np.ndarray | None = None) -> Known:
    sizes = b.integers(shape, "the shape")
    b.spend(math.prod(sizes))
    return Known(np.broadcast_to(np.float32(0) if value is None else value.reshape(()), sizes))


def _expand(b: Builder, x: Known, shape: Known) -> Known:
    sizes = np.broadcast_shapes(x.array.shape, b.integers(shape, "the shape"))
    b.spend(math.prod(sizes))
    return Known(np.broadcast_to(x.array, sizes), x.name)


def _tile(b: Builder, x: Known, repeats: Known) -> Known:
    counts = b.integers(repeats, "repeats")
    b.spend(max(x.array.size, 1) * math.prod(max(count, 1) for count in counts))
    return Known(np.tile(x.array, counts), x.name)


def _range(b: Builder, start: Known, limit: Known, delta: Known) -> Known:
    first, last, step = (numeric(x.array).item() for x in (start, limit, delta))
    count = max(math.ceil((last - first) / step), 0)
    b.spend(count)
    return Known((first + np.arange(count) * step).astype(numeric(start.array).dtype))


def _reduce_prod(
    b: Builder,
    x: Known,
    axes: Known | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: Literal[0] = 0,
) -> Known:
    if axes and axes.array.size not in (0, x.array.ndim):
        raise Error("is supported only over all axes")
    total = of_sizes(product(b.sizes(x, "the operand")))
    return Known(total.array.reshape((1,) * (x.array.ndim if keepdims else 0)))


def _reduced(function: np.ufunc) -> Rule:
    return _elementwise(lambda *arrays: functools.reduce(function, arrays))


RULES: dict[str, Rule] = {
    "Abs": _elementwise(np.abs),
    "Add": _elementwise(np.add, np.add),
    "And": _elementwise(np.logical_and),
    "Cast": _cast,
    "Ceil": _elementwise(np.ceil),
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Div": _div,
    "Equal": _equal,
    "Exp": _elementwise(np.exp),
    "Expand": _expand,
    "Floor": _elementwise(np.floor),
    "Gather": _gather,
    "Greater": _elementwise(np.greater),
    "Less": _elementwise(np.less),
    "Log": _elementwise(np.log),
    "Max": _reduced(np.maximum),
    "Min": _reduced(np.minimum),
    "Mod": _mod,
    "Mul": _elementwise(np.multiply, np.multiply),
    "Neg": _elementwise(np.negative, lambda sizes: sizes * -1),
    "Not": _elementwise(np.logical_not),
    "Or": _elementwise(np.logical_or),
    "Pow": _elementwise(lambda x, power: np.power(x, power).astype(x.dtype)),
    "Range": _range,
    "Reciprocal": _elementwise(np.reciprocal),
    "ReduceProd": _reduce_prod,
    "Sqrt": _elementwise(np.sqrt),
    "Sub": _elementwise(np.subtract, np.subtract),
    "Tile": _tile,
    "Where": _elementwise(np.where, np.where),
}
