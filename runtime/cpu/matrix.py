"""Matrix products through f32 BLAS, which are exact for integers while every partial sum is within 2²⁴."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

_EXACT = 1 << 24


@dataclass(frozen=True)
class Matrix:
    """A right-hand side […, terms, columns] in f32. No sum over one of `runs` of terms can be rounded."""

    values: np.ndarray
    runs: tuple[slice, ...] = (slice(None),)

    def times(self, left: np.ndarray) -> np.ndarray:
        """`left @ values`: in f32, or in i32 where there are several runs."""
        parts = (left[..., run] @ self.values[..., run, :] for run in self.runs)
        if len(self.runs) == 1:
            return next(parts)
        total = next(parts).astype(np.int32)
        for part in parts:
            total += part.astype(np.int32)
        return total


def pack(values: np.ndarray, reach: int | None) -> Matrix:
    """`reach` bounds the magnitudes of an integer left-hand side, and is None for floats."""
    terms = values.shape[-2]
    if reach is None or reach * 255 * terms <= _EXACT:
        return Matrix(values)
    magnitudes, count = np.abs(values), 1
    while True:
        edges = [terms * index // count for index in range(count + 1)]
        runs = tuple(itertools.starmap(slice, itertools.pairwise(edges)))
        worst = reach * max(magnitudes[..., run, :].sum(-2, np.float64).max(initial=0) for run in runs)
        if worst <= _EXACT:
            return Matrix(values, runs)
        count = min(int(count * worst / _EXACT) + 1, terms)


def reach_of(dtype: np.dtype, offset: int) -> int | None:
    """How far from `offset` a value of an integer `dtype` can be. None for floats."""
    if dtype.kind not in "iu":
        return None
    limits = np.iinfo(dtype)
    return max(limits.max - offset, offset - limits.min)


def centred(array: np.ndarray, offset: int | tuple[int, ...], axis: int = 0) -> np.ndarray:
    """`array - offset` in f32, with one offset or one for each index of `axis`. It may be `array` itself."""
    offsets = np.asarray(offset, np.float32)
    if not offsets.any():
        return array.astype(np.float32, copy=False)
    return array - offsets.reshape(-1, *[1] * (array.ndim - 1 - axis))
