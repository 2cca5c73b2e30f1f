"""Takes batches from the host through the GPU and back, by pinned memory, with no wait until the end."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import cupy
import numpy as np

from runtime.gpu.device import driver

MOST_PINNED = 1 << 30  # CuPy's pool keeps what it pins, and that memory cannot be swapped


@functools.cache
def lanes(device: int) -> tuple[Any, Any]:
    """A stream for copies and one for work. They last, as CuPy's pool keeps freed memory by stream."""
    return driver.new_stream(), driver.new_stream()


class Transfer:
    """A batch under way. Its inputs have been read when this is made, so the caller may reuse them."""

    def __init__(
        self,
        inputs: Sequence[np.ndarray],
        run: Callable[[list[Any]], list[Any]],
        copy: Callable[[Any, Any, Any], None] | None,
        copies: Any,
        work: Any,
    ) -> None:
        self._copy = copy  # to one array from another, on a stream; for results that are not row-major
        self._held: list[Any] = []  # all that the GPU may still touch
        self._done: Any = None
        try:
            with copies:
                arrays = [driver.to_device(array, self._send) for array in inputs]
            if copies is not work:
                work.wait_event(copies.record())
            with work:
                self._results = [self._fetch(array, work) for array in run(arrays)]
            self._done = work.record()
        except BaseException:
            copies.synchronize()
            work.synchronize()
            raise

    def __del__(self) -> None:
        with suppress(Exception):  # its memory must not be used again while the GPU has it
            self._done.synchronize()

    def results(self) -> list[np.ndarray]:
        """Waits for the outputs' bits. They lie in pinned memory, and should be copied out of it."""
        self._done.synchronize()
        return self._results

    def _send(self, source: np.ndarray) -> Any:
        staged, copy = _pinned(source.shape, source.dtype), cupy.empty(source.shape, source.dtype)
        staged[...] = source
        self._held += [staged, copy]
        driver.start_upload(copy.data.ptr, staged, driver.current_stream())
        return copy

    def _fetch(self, array: Any, stream: Any) -> np.ndarray:
        dense = driver.bits(array)
        if not dense.flags.c_contiguous:
            assert self._copy
            self._copy(dense := cupy.empty(dense.shape, dense.dtype), array, stream)
        staged = _pinned(dense.shape, dense.dtype)
        self._held += [array, dense]
        driver.start_download(staged, dense.data.ptr, stream)
        return staged


def _pinned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Or ordinary memory, if there is too much to pin: the copy is then as right, but waits."""
    nbytes = math.prod(shape) * dtype.itemsize
    if 0 < nbytes <= MOST_PINNED:
        with suppress(*driver.CUDA_ERRORS):
            return np.ndarray(shape, dtype, cupy.cuda.alloc_pinned_memory(nbytes))
    return np.empty(shape, dtype)
