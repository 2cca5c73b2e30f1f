"""Buffers and views: where a tensor lies, before any memory exists. Any size here may be a `Varying`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.types import DTYPES, INTEGERS
from runtime.gpu.problem.varying import common_factor, lower, magnitude

Margins: TypeAlias = tuple[tuple[int, int], ...]
Order: TypeAlias = tuple[int, ...]  # axes, from the slowest to the fastest


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that starts on a 16-byte boundary. It is a caller's array, a constant, or part of the arena.

    A constant's `pack` makes its contents, and its `name` says what they are, so that equal names can share
    memory. A buffer with a `frame` (a fill byte and a geometry) is filled once; its margins keep that value
    because it shares memory only with buffers of the same frame.
    """

    name: str
    nbytes: int
    is_port: bool = False
    pack: Callable[[], np.ndarray] | None = None
    frame: tuple[int, tuple] | None = None


@dataclass(frozen=True)
class View:
    """Elements of a buffer. Strides and the offset count elements.

    `margins` is the room before and after each axis that belongs to this view. On spatial axes it holds
    `fill`. On the fastest axis of an integer tensor it holds anything, and may be written.
    The `repr` is the geometry alone, and goes into cache keys.
    """

    buffer: Buffer = field(repr=False)
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    margins: Margins | None = field(default=None, repr=False)
    fill: int | None = field(default=None, repr=False)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def is_constant(self) -> bool:
        return self.buffer.pack is not None

    @property
    def varies_by_row(self) -> bool:
        """Whether it changes along any axis but the last. Kernels load an operand that does not just once."""
        return any(map(is_long, self.unbroadcast().shape[:-1]))

    @property
    def is_constant_row(self) -> bool:
        return self.is_constant and not self.varies_by_row

    @property
    def order(self) -> Order:
        return order_of(self.strides)

    def alignment(self, but_axis: int) -> int:
        """The largest power of two, up to 16, that divides the address of each run along `but_axis`."""
        others = [
            s for a, s in enumerate(self.strides) if a != but_axis % self.rank and is_long(self.shape[a])
        ]
        return common_factor(16, *(n * self.itemsize for n in (self.offset, *others)))

    def is_dense(self, order: Order) -> bool:
        return are_dense(self.shape, self.strides, order)

    def has_room(self, margins: Margins) -> bool:
        own = self.margins or ((0, 0),) * self.rank
        return all(
            lower(c - a) >= 0 and lower(d - b) >= 0 for (a, b), (c, d) in zip(margins, own, strict=True)
        )

    def can_read(self, margins: Margins) -> bool:
        """As `has_room`, for a reader of integers. It may finish its last 16 bytes with a neighbour's."""
        spare = tuple(
            (before, 0 if self.dtype in INTEGERS and after == self.spare(axis) else after)
            for axis, (before, after) in enumerate(margins)
        )
        return self.has_room(spare)

    def spare(self, axis: int) -> int:
        """How many elements after each run along `axis` lie in its last 16 bytes, and so are safe to load."""
        in_arena = not (self.buffer.is_port or self.is_constant)
        is_aligned = self.strides[axis] == 1 and self.alignment(axis) == 16
        return -self.shape[axis] % (16 // self.itemsize) if in_arena and is_aligned else 0

    def strided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset + shift)

    def grown(self, margins: Margins) -> View:
        """The view with some of its margins counted in."""
        shape = [size + before + after for size, (before, after) in zip(self.shape, margins, strict=True)]
        return self.strided(
            shape, self.strides, -sum(m[0] * s for m, s in zip(margins, self.strides, strict=True))
        )

    def permuted(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(values[a] for a in order) for values in (self.shape, self.strides))
        margins = self.margins and tuple(self.margins[a] for a in order)
        return replace(self, shape=shape, strides=strides, margins=margins)

    def expanded(self, axis: int, count: int = 1) -> View:
        """With `count` more axes of size 1, from `axis` on."""
        return replace(
            self,
            shape=(*self.shape[:axis], *[1] * count, *self.shape[axis:]),
            strides=(*self.strides[:axis], *[0] * count, *self.strides[axis:]),
            margins=self.margins and (*self.margins[:axis], *[(0, 0)] * count, *self.margins[axis:]),
        )

    def broadcast(self, shape: Sequence[int]) -> View:
        view = self.expanded(0, len(shape) - self.rank)
        if view.shape == tuple(shape):
            return view
        return view.strided(shape, [s * (n != 1) for n, s in zip(view.shape, view.strides, strict=True)])

    def unbroadcast(self) -> View:
        shape = tuple(n if s or not n else 1 for n, s in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape)

    def sliced(self, axis: int, start: int, size: int) -> View:
        """It keeps the margins that it touches: a slice of channels has the border of the whole."""
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        margins = self.margins
        if margins:
            touches = (start == 0, start + size == self.shape[axis])
            before, after = (room if kept else 0 for room, kept in zip(margins[axis], touches, strict=True))
            margins = (*margins[:axis], (before, after), *margins[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis], margins=margins)

    def split(self, axis: int, outer: int) -> View:
        """With `axis` as two, of which the first has size `outer`."""
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.strided(shape, (*self.strides[:axis], stride * inner, stride, *self.strides[axis + 1 :]))

    def reshaped(self, shape: Sequence[int]) -> View | None:
        """The same elements in row-major order in another shape, if strides can say that."""
        if not self.size:
            return self.strided(shape, [0] * len(shape))
        runs = [(size, strides[0]) for size, strides in merged_axes([self])]
        strides, left, stride = [], 1, 0
        for size in reversed(shape):
            if left == 1 and size != 1 and runs:
                left, stride = runs.pop()
            if runs and left % size:  # the last run takes all the axes that are left
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        view = self.strided(shape, strides[::-1])
        # Where the fastest axis stays whole, so does the room after it.
        fastest = [[a for a in range(v.rank) if v.strides[a] == 1 != v.shape[a]] for v in (self, view)]
        if self.margins and all(fastest) and self.shape[fastest[0][0]] == view.shape[fastest[1][0]]:
            room = self.margins[fastest[0][0]]
            return replace(
                view, margins=tuple(room if a == fastest[1][0] else (0, 0) for a in range(view.rank))
            )
        return view

    def is_reshape_of(self, other: View) -> bool:
        """Whether it has the same elements in the same order, on fewer axes."""
        is_alike = self.buffer is other.buffer and self.rank < other.rank and self.size == other.size
        return is_alike and self == other.reshaped(self.shape)

    def array(self) -> np.ndarray:
        """A constant's values."""
        assert self.buffer.pack
        flat = np.ascontiguousarray(self.buffer.pack()).reshape(-1).view(f"u{self.itemsize}")
        strides = [stride * self.itemsize for stride in self.strides]
        values = np.lib.stride_tricks.as_strided(flat[self.offset :], self.shape, strides, writeable=False)
        return values.view(DTYPES[self.dtype])


def allocate(
    name: str,
    dtype: str,
    shape: Sequence[int],
    order: Order,
    margins: Margins | None = None,
    fill: int | None = None,
    is_port: bool = False,
) -> View:
    """A view of a new buffer, dense but for its margins. A `fill` other than 0 needs a dtype of one byte."""
    margins = margins or ((0, 0),) * len(shape)
    outer = [size + before + after for size, (before, after) in zip(shape, margins, strict=True)]
    strides = dense_strides(outer, order)
    frame = None if fill is None else (fill & 0xFF, (dtype, tuple(shape), order, margins))
    buffer = Buffer(name, math.prod(outer) * DTYPES[dtype].itemsize, is_port, frame=frame)
    offset = sum(before * stride for (before, _), stride in zip(margins, strides, strict=True))
    return View(buffer, dtype, tuple(shape), strides, offset, margins, fill)


def constant(name: str, dtype: str, shape: Sequence[int], pack: Callable[[], np.ndarray]) -> View:
    """A row-major view of what `pack` will give, if it is ever needed."""
    buffer = Buffer(name, math.prod(shape) * DTYPES[dtype].itemsize, pack=pack)
    return View(buffer, dtype, tuple(shape), dense_strides(shape, row_major(len(shape))))


def repacked(
    view: View, how: str, shape: Sequence[int], pack: Callable[[np.ndarray], np.ndarray], dtype: str = ""
) -> View:
    """A constant made from another, by default of its dtype. `how` must say all that `pack` depends on."""
    name = f"{view.buffer.name!r} {view} {how} {tuple(shape)}"
    return constant(name, dtype or view.dtype, shape, lambda: pack(view.array()))


def in_3d(view: View) -> View:
    """An image as [N, D, H, W, C]."""
    return view.expanded(2, 5 - view.rank).permuted(channels_last(5))


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def order_of(strides: Sequence[int]) -> Order:
    return tuple(sorted(range(len(strides)), key=lambda axis: -(magnitude(strides[axis]) or math.inf)))


def dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * (shape[axis] or 1)
    return tuple(strides)


def are_dense(shape: Sequence[int], strides: Sequence[int], order: Order, unit: int = 1) -> bool:
    """Whether `strides` leave no gaps, in `order`. One element is `unit` of them."""
    wanted = dense_strides(shape, order)
    return all(n == 1 or a == b * unit for n, a, b in zip(shape, strides, wanted, strict=True))


def merged_axes(views: Sequence[View]) -> list[tuple[int, tuple[int, ...]]]:
    """The size and each view's stride, for the fewest axes that walk views of one shape in the same order."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(views[0].shape):
        strides = tuple(view.strides[axis] for view in views)
        if size == 1:
            continue
        if axes and axes[-1][1] == tuple(stride * size for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    return axes


def common_shape(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    """A shape that splits the axes of both, so that any view of either takes it. With none, `second`."""
    a, b = ([size for size in shape if size != 1] for shape in (first, second))
    sizes = []
    while a and b and all(a) and all(b):
        if a[-1] % b[-1]:
            a, b = b, a
        if a[-1] % b[-1]:
            break
        sizes.append(b.pop())
        if (left := a.pop() // sizes[-1]) != 1:
            a.append(left)
    return tuple(second if a or b else reversed(sizes))


def is_long(size: int) -> bool:
    """Whether an axis may have more than one element, so that its stride matters."""
    return size not in (0, 1)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
