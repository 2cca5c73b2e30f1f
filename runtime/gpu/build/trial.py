"""Runs candidates on random data in the tuner's own buffers, to check and to time them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opgraph.errors import Error
from opgraph.steps import Attention, Product
from opgraph.types import DTYPES, WHOLE, saturate
from runtime.gpu.build.loader import Constants, Loader, bind
from runtime.gpu.device import clocks, driver, libcuda
from runtime.gpu.problem.candidates import Bound, Launch, Problem
from runtime.gpu.problem.packed_heads import PackedAttention
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.views import Buffer, View

SAMPLE = 1 << 19  # elements at each end of an inexact result that are compared on the host
GUARD, UNWRITTEN = 4096, 0x7F  # bytes after each buffer, and what they hold
STORE_ERROR = {"f8": 2.0**-3, "bf16": 2.0**-7, "f16": 2.0**-10, "f32": 0.0}
Memory: TypeAlias = dict[Buffer, Any]


class ShortOfMemory(Unfit):
    """A candidate could not be tried now, and might be another time."""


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
        self.point = problems[0].tuned
        self.allocate = driver.scratch_pool()
        self.constants = Constants()
        made = {problem.result.buffer for problem in problems}
        read_inside = [name for problem in problems for name in set(problem.step.reads)]
        # A result that is read through a reshape has two uses there: the reshape, and its reader.
        sources = [view for problem in problems for view in problem.sources]
        read_inside += 2 * [p.step.result for p in problems for v in sources if v.is_reshape_of(p.result)]
        self.results = [p.result for p in problems if p.uses > read_inside.count(p.step.result)]
        self.results += [problem.statistics for problem in problems if problem.statistics]
        self.inputs: dict[Buffer, Any] = {}
        made_views = [problem.result for problem in problems]
        for problem in problems:
            for view in (*problem.sources, *problem.operands):
                if not view.is_constant and view not in made_views:
                    self._randomize(self._sized(view.unbroadcast()), problem)
            self._fill_the_batch(problem)
        self.shared = made & self.inputs.keys()  # a concat's buffer can hold both an input and a result
        self.expected = self._memory(reference)
        self._launch(self._bind(reference, self.expected))

    def run(self, launches: Sequence[Launch], timed: bool, best: float) -> float | None:
        """Seconds, if `timed`. Raises `Unfit` if the launches fail, or would beat `best` but are wrong."""
        try:
            memory = self._memory(launches)
            self._launch(bound := self._bind(launches, memory))
            seconds = clocks.time_launches(bound, self.stream, give_up=2 * best) if timed else None
            if seconds is None or seconds <= best:
                self._check(launches, memory, bound)
            return seconds
        except driver.OutOfMemory:
            raise ShortOfMemory("there is too little free memory for it") from None
        except Error as error:
            raise Unfit(str(error)) from None

    def _check(self, launches: Sequence[Launch], memory: Memory, bound: list[Bound]) -> None:
        """Runs the launches in both of the ways that a program will, each time on scrambled memory."""
        written = [b for b in memory if not b.pack and (b not in self.inputs or b in self.shared)]
        replay = libcuda.as_graphs(bound)
        # Identical steps share a cuDNN plan, so a graph must not follow the plan's later pointers.
        libcuda.as_graphs(self._bind(launches, {**memory, **self.expected}))
        for calls, how in ((bound, ""), (replay, " when it is replayed from a CUDA graph")):
            for buffer in written:
                self._reset(buffer, memory[buffer])
            self._launch(calls)
            if not all(self._agrees(v, memory[v.buffer], self.expected[v.buffer]) for v in self.results):
                raise Unfit(f"its result is wrong{how}")
        for buffer in written:
            guard = driver.wrap(memory[buffer], self.point(buffer.nbytes), DTYPES["u8"], [GUARD], [1])
            if (driver.to_host(guard, DTYPES["u8"]) != UNWRITTEN).any():
                raise Unfit("it writes past the end of a buffer")

    def _new(self, buffer: Buffer) -> Any:
        self._reset(buffer, memory := self.allocate(self.point(buffer.nbytes) + GUARD))
        return memory

    def _reset(self, buffer: Buffer, memory: Any) -> None:
        """To the buffer's fill, or else a pattern that shows what was not written."""
        driver.fill(memory.ptr, UNWRITTEN, self.point(buffer.nbytes) + GUARD, self.stream)
        if buffer in self.inputs:
            whole = View(buffer, "u8", (self.point(buffer.nbytes),), (1,))
            driver.copy(_array(whole, memory), _array(whole, self.inputs[buffer]))
        elif buffer.frame:
            driver.fill(memory.ptr, buffer.frame[0], self.point(buffer.nbytes), self.stream)

    def _randomize(self, view: View, problem: Problem) -> None:
        if view.buffer not in self.inputs:
            self.inputs[view.buffer] = self._new(view.buffer)
        head = problem.step.head
        centre = head.x_fill if isinstance(head, Product) and view.buffer is problem.sources[0].buffer else 0
        noise = np.roll(_noise(view.dtype, centre), 1009 * len(self.inputs))[: view.size]
        dense = self.allocate(max(view.size, 1) * view.itemsize)
        driver.upload(dense.ptr, noise, self.stream)
        flat, done = driver.wrap(dense, 0, DTYPES[view.dtype], [view.size], [view.itemsize]), len(noise)
        while done < view.size:
            more = min(done, view.size - done)
            driver.copy(flat[done : done + more], flat[:more])
            done += more
        driver.copy(_array(view, self.inputs[view.buffer]), flat.reshape(view.shape))

    def _fill_the_batch(self, problem: Problem) -> None:
        """An encoder's candidates are tried with no padding, as random holes would take their slow paths."""
        if isinstance(problem.step.head, PackedAttention):
            view, (samples, tokens) = problem.sources[3], self.point.each(problem.sources[1].shape[:2])
            spans = [(sample * tokens, tokens, tokens, samples * tokens) for sample in range(samples)]
            driver.upload(self.inputs[view.buffer].ptr, np.array(spans, np.int32), self.stream)
        elif isinstance(problem.step.head, Attention) and _is_padding(mask := problem.sources[-1]):
            driver.fill(self.inputs[mask.buffer].ptr, 1, self.point(mask.buffer.nbytes), self.stream)
        elif live := problem.live:
            self.inputs[live.buffer] = memory = self.inputs.get(live.buffer) or self._new(live.buffer)
            rows = np.array([self.point(math.prod(problem.result.shape[:-1]))], np.int32)
            driver.upload(memory.ptr + live.offset * live.itemsize, rows, self.stream)

    def _memory(self, launches: Sequence[Launch]) -> Memory:
        buffers = list(dict.fromkeys(view.buffer for launch in launches for view in launch.views))
        memory: Memory = {**self.constants.load(buffers, self.allocate, self.stream), **self.inputs}
        return memory | {b: self._new(b) for b in buffers if b not in memory or b in self.shared}

    def _bind(self, launches: Sequence[Launch], memory: Memory) -> list[Bound]:
        bases, target = {buffer: held.ptr for buffer, held in memory.items()}, self.loader.target
        return [bind(launch, self.loader.load(launch), bases, self.point, target) for launch in launches]

    def _sized(self, view: View) -> View:
        each = self.point.each
        return View(view.buffer, view.dtype, each(view.shape), each(view.strides), self.point(view.offset))

    def _launch(self, calls: Sequence[libcuda.Call]) -> None:
        for call in calls:
            call(self.stream.ptr)
        self.stream.synchronize()

    def _agrees(self, view: View, found: Any, expected: Any) -> bool:
        view = self._sized(_with_surroundings(view))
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
        rounds_weights = "bf16" in dtypes and any(isinstance(p.step.head, Attention) for p in self.problems)
        return (
            2e-2
            if "f8" in dtypes or self.allow_tf32 or rounds_weights
            else 2e-3
            if dtypes & {"f16", "bf16"}
            else 1e-4
        )


def _is_padding(mask: View) -> bool:
    return mask.dtype == "bool" and not mask.is_constant and mask.shape[1:-1] == (1, 1)


def _with_surroundings(view: View) -> View:
    """An image with what must be left alone: its border, and a neighbour's channels in its last 16 bytes."""
    if view.rank < 3 or view.itemsize > 1:
        return view
    spare = ((0, 0), (0, view.spare(1)), *[(0, 0)] * (view.rank - 2))
    border = view.margins[2:] if view.margins and view.fill is not None else spare[2:]
    return view.grown(((0, 0), (0, 0) if view.has_room(spare) else spare[1], *border))


def _is_close(found: np.ndarray, expected: np.ndarray, dtype: str, share: float) -> bool:
    finite = np.isfinite(expected)
    found, expected = found[finite], expected[finite]
    typical = np.sqrt(np.mean(expected**2)) if expected.size else 0.0
    store = (
        1.0
        if dtype in WHOLE
        else STORE_ERROR[dtype] * np.abs(expected) + 2.0**-9 * (dtype == "f8") + 2.0**-24
    )
    with np.errstate(invalid="ignore"):  # a wrong result may hold any bits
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
    if dtype == "bool":  # as a mask is, mostly true
        return values > -1
    if dtype in (*WHOLE, "f8"):
        values = centre + values * np.where(random.random(count) < 0.05, 100, 12)
    return saturate(values, dtype)
