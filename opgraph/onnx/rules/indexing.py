"""Ops that read by indices, make them, or repeat a tensor."""

from __future__ import annotations

import numpy as np

from opgraph.errors import Error
from opgraph.onnx.builder import Builder
from opgraph.onnx.grids import numbers
from opgraph.onnx.model import ELEMENT_TYPES
from opgraph.onnx.rules import logic, pointwise
from opgraph.onnx.rules.constants import of_sizes
from opgraph.onnx.rules.moves import reshaped, with_same_dtype
from opgraph.onnx.rules.resampling import sliced
from opgraph.onnx.signatures import Rule
from opgraph.onnx.signs import floored
from opgraph.onnx.size_formulas import Ratio, SizeFormulas
from opgraph.onnx.size_values import lifted
from opgraph.onnx.tensors import END, Known, NeedsNumbers, Tensor, Value, axis_of, counts_in
from opgraph.sizes import Shape, Size, evaluate, product
from opgraph.types import DTYPES, FLOATS


def positions(b: Builder, size: Size, axis: int = 0, rank: int = 1) -> Tensor:
    """0 up to `size`, along one axis of `rank`."""
    counted = Value(b.emit("range", stop=size), "i64")
    return reshaped(b, counted, [size if other == axis else 1 for other in range(rank)])


def _indices(b: Builder, indices: Tensor) -> str:
    indices = lifted(b, indices)
    return b.operand(numbers(b, indices) if isinstance(indices, Value) else indices)


def _gather(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    x, indices, axis = lifted(b, x), lifted(b, indices), axis_of(axis, b.rank(x))
    if b.is_constant(indices) and (picked := _as_slice(b, x, b.integers(indices, "indices"), axis)):
        shape = b.shape(x)
        return reshaped(b, picked, (*shape[:axis], *b.shape(indices), *shape[axis + 1 :]))
    return with_same_dtype(b, x, "gather", b.operand(x), _indices(b, indices), axis=axis or None)


def _as_slice(b: Builder, x: Tensor, picks: tuple[int, ...], axis: int) -> Tensor | None:
    """What constant indices pick, if they are evenly spaced."""
    if not picks or counts_in(b.shape(x)[axis]):
        return None
    b.prefer(b.shape(x)[axis], ">=", max(max(picks) + 1, -min(picks)))
    size = evaluate(b.shape(x)[axis], b.dims)
    if not -size <= min(picks) <= max(picks) < size:
        raise Error(f"the indices must lie within axis {axis}, which has {size}")
    step = picks[1] - picks[0] if len(picks) > 1 else 1
    if not step or picks != tuple(range(picks[0], picks[-1] + step, step)) or min(picks) < 0 <= max(picks):
        return None
    stop = picks[-1] + (1 if step > 0 else -1)
    stop = stop if (stop < 0) == (picks[-1] < 0) else END if step > 0 else -END
    return sliced(b, x, {axis: (picks[0], stop, step)})


def _gather_elements(b: Builder, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return with_same_dtype(b, x, "gather_elements", b.operand(lifted(b, x)), _indices(b, indices), axis=axis)


def _gather_nd(b: Builder, x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """A gather from the indexed axes, flattened into one."""
    x, indices = lifted(b, x), lifted(b, indices)
    shape, depth = b.shape(x), b.shape(indices)[-1]
    if not isinstance(depth, int) or not 1 <= depth <= len(shape) - batch_dims:
        raise Error(f"the last axis of the indices has {depth}, for {len(shape) - batch_dims} axes")
    axes = shape[: batch_dims + depth]
    flat = flat_places(b, indices, axes, batch_dims)
    rows = reshaped(b, x, (product(axes), *shape[len(axes) :]))
    return with_same_dtype(b, x, "gather", b.operand(rows), b.operand(flat))


def flat_places(b: Builder, indices: Tensor, sizes: Shape, batch_dims: int = 0) -> Tensor:
    """The row-major place among `sizes` that the last axis of `indices` gives, after the batch's axes."""
    outer = b.shape(indices)[:-1]
    flat: Tensor | None = None
    for axis, size in enumerate(sizes):
        if axis < batch_dims:
            place = positions(b, size, axis, len(outer))
        else:
            column = sliced(b, indices, {len(outer): (axis - batch_dims, axis - batch_dims + 1, 1)})
            place = from_the_front(b, reshaped(b, column, outer), size)
        if flat is not None:
            place = pointwise.binary(b, "add", pointwise.binary(b, "mul", flat, of_sizes(size)), place)
        flat = place
    assert flat
    return flat


def from_the_front(b: Builder, indices: Tensor, size: Size) -> Tensor:
    """`indices` into an axis of `size`, with none that counts from its end."""
    from_end = pointwise.binary(b, "add", indices, of_sizes(size))
    return logic.where(b, logic.broadcast(b, "less", indices, of_sizes(0)), from_end, indices)


def _expand(b: Builder, x: Tensor, shape: Tensor) -> Tensor:
    wanted = b.sizes(shape, "the shape")
    own = ((1,) * len(wanted) + b.shape(x))[b.rank(x) :]
    for size, have in zip(wanted, own, strict=True):
        if 1 not in (size, have) and not isinstance(size, int):
            b.same_size(size, have)
    spread = [1 if size == have else size for size, have in zip(wanted, own, strict=True)]
    if set(spread) <= {1} and len(spread) <= b.rank(x):
        return x
    return with_same_dtype(b, x, "expand", b.operand(lifted(b, x)), shape=wanted)


def _filled(b: Builder, shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    return _expand(b, Known(np.zeros((), np.float32) if value is None else value.reshape(())), shape)


def _tile(b: Builder, x: Tensor, repeats: Tensor) -> Tensor:
    counts = b.sizes(repeats, "repeats")
    if counts == (1,) * b.rank(x):
        return x
    return with_same_dtype(b, x, "tile", b.operand(lifted(b, x)), repeats=counts)


def _range(b: Builder, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    """Up to a named size, which may have gone through floats on its way."""
    first, last, step = (_ratio_in(b, x) for x in (start, limit, delta))
    if not isinstance(step.top, int) or not isinstance(step.bottom, int):
        raise NeedsNumbers(step.top, step.bottom)
    if first.bottom == last.bottom == step.bottom == 1:
        counted = b.emit("range", start=first.top, stop=last.top, step=None if step.top == 1 else step.top)
        return pointwise.cast(b, Value(counted, "i64"), delta.dtype)
    behind = (first.top * last.bottom - last.top * first.bottom) * step.bottom * (1 if step.top > 0 else -1)
    count = floored(behind, first.bottom * last.bottom * abs(step.top)) * -1
    steps = pointwise.binary(b, "mul", pointwise.cast(b, positions(b, count), delta.dtype), delta)
    return pointwise.binary(b, "add", steps, start)


def _ratio_in(b: Builder, x: Tensor) -> Ratio:
    name = x.name if isinstance(x, Value) else None
    while name in b.nodes and b.nodes[name].op in ("cast", "reshape"):
        name = b.nodes[name].reads[0]
    if name in b.nodes and b.nodes[name].op == "scalar":
        return Ratio(b.nodes[name].attributes["value"])
    if x.dtype not in FLOATS:
        (size,) = b.sizes(x, "each operand")
        return Ratio(size)
    ratios = SizeFormulas(b).ratios(x) if isinstance(x, Value) and b.is_sized(x) else None
    if ratios is not None and ratios.item():
        return ratios.item()
    return Ratio(*b.number(x, "each operand").as_integer_ratio())


def _eye_like(b: Builder, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (positions(b, size, axis, 2) for axis, size in enumerate(b.shape(x)))
    diagonal = logic.broadcast(b, "equal", pointwise.binary(b, "add", rows, of_sizes(k)), columns)
    return pointwise.RULES["Cast"](b, diagonal, to=dtype or ELEMENT_TYPES[x.dtype])


def _trilu(b: Builder, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    rows, columns = (positions(b, size, axis, 2) for axis, size in enumerate(b.shape(x)[-2:]))
    diagonal = pointwise.binary(b, "add", rows, reshaped(b, k, ())) if k else rows
    keeps = logic.broadcast(b, "greater_equal" if upper else "less_equal", columns, diagonal)
    return logic.where(b, keeps, x, Known(np.zeros((), DTYPES[x.dtype])))


RULES: dict[str, Rule] = {
    "ConstantOfShape": _filled,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Range": _range,
    "Tile": _tile,
    "Trilu": _trilu,
}
