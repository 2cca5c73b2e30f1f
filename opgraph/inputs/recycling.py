"""Large arrays that reuse the memory of earlier ones, as a new page costs more than filling it does."""

from __future__ import annotations

import math
import weakref

import numpy as np

MIN_BYTES = 1 << 20  # malloc itself keeps the memory of smaller ones


class Recycler:
    """An array's memory is free again once nothing refers to it, or to a view of it."""

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...]) -> np.ndarray:
        """Of `u8`. One thread at a time may call this, and any may drop the arrays."""
        if (size := math.prod(shape)) < MIN_BYTES:
            return np.empty(shape, np.uint8)
        if not self._free or (memory := self._free.pop()).size < size:
            memory = np.empty(size, np.uint8)
        array = np.frombuffer(memory.data, np.uint8, size)  # through a memoryview, it is its views' base
        weakref.finalize(array, self._free.append, memory).atexit = False
        return array.reshape(shape)

    def joined(self, rows: list[np.ndarray]) -> np.ndarray:
        """Batches of one, as one batch. Views that fill an array must be in its order, and are not copied."""
        shape, owner = (len(rows), *rows[0].shape[1:]), np.asarray(rows[0].base)
        if len(rows) > 1 and all(row.base is owner for row in rows) and owner.size == math.prod(shape):
            return owner.reshape(shape)
        return np.concatenate(rows, out=self.empty(shape))
