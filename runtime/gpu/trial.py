"""Runs candidates on random data in the tuner's own buffers, to check and to time them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opgraph.errors import Error
from opgraph.steps import Product
from opgraph.types import DTYPES, INTEGERS, saturate
from runtime.gpu import clocks, driver
from runtime.gpu.buffers import Buffer, View
from runtime.gpu.candidates import Launch, Problem, Unfit
from runtime.gpu.loader import Constants, Loader

SAMPLE = 1 << 19  # elements at each end of an inexact result that are compared on the host
STORE_ERROR = {"f8": 2.0**-3, "bf16": 2.0**-7, "f16": 2.0**-10, "f32": 0.0}


class Trial:
    """Random inputs for some adjacent steps, and the results that the baseline kernels give for them."""

    def __init__(
        self,
        problems: Sequence[Problem],
        reference: Sequence[Launch],
        loader: Loader,
        stream: Any,
        allow_tf32: bool,
    ) -> None:
        self.problems, self.loader, self.stream, self.allow_tf32 = problems, loader, stream, allow_tf32
        self.allocate = driver.scratch_pool()
        self.constants = Constants()
        made = {problem.result.buffer for problem in problems}
        read_inside = [name for problem in problems for name in set(problem.step.reads)]
        self.results = [p.result for p in problems if p.uses > read_inside.count(p.step.result)]
        self.inputs: dict[Buffer, Any] = {}
        made_views = [problem.result for problem in problems]
        for problem in problems:
            for view in (*problem.sources, *problem.operands):
                if not view.is_constant and view not in made_views:
                    self._randomize(view.unbroadcast(), problem)
        self.shared = made & self.inputs.keys()  # a concat's buffer can hold both an input and a result
        self.expected = self._run(reference)[0]

    def run(self, launches: Sequence[Launch], timed: bool, give_up: float) -> float | None:
        """Seconds, if `timed`. Raises `Unfit` if the launches fail, or disagree with the baseline."""
        try:
            memory, bound = self._run(launches)
            for view in self.results:
                if not self._agrees(view, memory[view.buffer], self.expected[view.buffer]):
                    raise Unfit("its result is wrong")
            return clocks.time_launches(bound, self.stream, give_up) if timed else None
        except driver.OutOfMemory:
            raise Unfit("there is too little free memory for it") from None
        except Error as error:
            raise Unfit(str(error)) from None

    def _new(self, buffer: Buffer) -> Any:
        """Memory with the buffer's fill, or else a pattern that shows what was not written."""
        memory = self.allocate(max(buffer.nbytes, 1))
        driver.fill(memory.ptr, buffer.frame[0] if buffer.frame else 0x7F, buffer.nbytes, self.stream)
        return memory

    def _randomize(self, view: View, problem: Problem) -> None:
        if view.buffer not in self.inputs:
            self.inputs[view.buffer] = self._new(view.buffer)
        head = problem.step.head
        centre = head.x_fill if isinstance(head, Product) and view.buffer is problem.sources[0].buffer else 0
        noise = _noise(view.dtype, centre)[: view.size]
        dense = self.allocate(max(view.size, 1) * view.itemsize)
        driver.upload(dense.ptr, noise, self.stream)
        flat, done = driver.wrap(dense, 0, DTYPES[view.dtype], [view.size], [view.itemsize]), len(noise)
        while done < view.size:
            more = min(done, view.size - done)
            driver.copy(flat[done : done + more], flat[:more])
            done += more
        driver.copy(_array(view, self.inputs[view.buffer]), flat.reshape(view.shape))

    def _run(self, launches: Sequence[Launch]) -> tuple[dict[Buffer, Any], list[Callable[[int], None]]]:
        buffers = list(dict.fromkeys(view.buffer for launch in launches for view in launch.views))
        memory: dict[Buffer, Any] = {
            **self.constants.load(buffers, self.allocate, self.stream),
            **self.inputs,
        }
        for buffer in buffers:
            if buffer not in memory or buffer in self.shared:
                memory[buffer] = self._new(buffer)
            if buffer in self.shared:
                whole = View(buffer, "u8", (buffer.nbytes,), (1,))
                driver.copy(_array(whole, memory[buffer]), _array(whole, self.inputs[buffer]))
        bound = self.loader.bind(launches, {buffer: held.ptr for buffer, held in memory.items()})
        for launch in bound:
            launch(self.stream.ptr)
        self.stream.synchronize()
        return memory, bound

    def _agrees(self, view: View, found: Any, expected: Any) -> bool:
        if view.margins and view.fill is not None:  # the border must be left alone
            view = view.grown(tuple((0, 0) if axis == 1 else pair for axis, pair in enumerate(view.margins)))
        arrays = _array(view, found), _array(view, expected)
        if all(problem.exact for problem in self.problems):
            return driver.same_bits(*arrays)
        ends = [_end(view.shape, first) for first in (True, False)]
        a, b = (
            np.concatenate([driver.to_host(array[end], DTYPES[view.dtype]).ravel() for end in ends])
            for array in arrays
        )
        return _is_close(a.astype(np.float64), b.astype(np.float64), view.dtype, self._sum_error())

    def _sum_error(self) -> float:
        """How far two orders of summing may part, as a share of a typical result. TF32 is beyond 1e-4."""
        dtypes = {view.dtype for problem in self.problems for view in problem.sources}
        return 2e-2 if "f8" in dtypes or self.allow_tf32 else 2e-3 if dtypes & {"f16", "bf16"} else 1e-4


def _is_close(found: np.ndarray, expected: np.ndarray, dtype: str, share: float) -> bool:
    finite = np.isfinite(expected)
    found, expected = found[finite], expected[finite]
    typical = np.sqrt(np.mean(expected**2)) if expected.size else 0.0
    store = (
        1.0
        if dtype in INTEGERS
        else STORE_ERROR[dtype] * np.abs(expected) + 2.0**-9 * (dtype == "f8") + 2.0**-24
    )
    return bool((np.abs(found - expected) <= store + share * (typical + np.abs(expected))).all())


def _array(view: View, memory: Any) -> Any:
    strides = [stride * view.itemsize for stride in view.strides]
    return driver.wrap(memory, view.offset * view.itemsize, DTYPES[view.dtype], view.shape, strides)


def _end(shape: Sequence[int], first: bool) -> tuple:
    """A corner of an array with about SAMPLE elements."""
    index, room = [], SAMPLE
    for size in reversed(shape):
        taken = max(1, min(size, room))
        index.append(slice(0, taken) if first else slice(size - taken, size))
        room //= taken
    return (*reversed(index), ...)


@functools.lru_cache(maxsize=16)
def _noise(dtype: str, centre: int) -> np.ndarray:
    """Mostly small values about `centre`, as activations are, so that results do not all saturate."""
    random, count = np.random.default_rng(0), 100_003
    values = random.standard_normal(count)
    if dtype in (*INTEGERS, "f8"):
        values = centre + values * np.where(random.random(count) < 0.05, 100, 12)
    return saturate(values, dtype)
