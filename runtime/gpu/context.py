"""The mutable state that a call borrows, and the bounded pool that it comes from."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from typing import Any

from opgraph.types import DTYPES
from runtime.gpu import driver
from runtime.gpu.candidates import Launch, Target
from runtime.gpu.loader import Constants, Loader
from runtime.gpu.program import Program

MAX_CONTEXTS = 8
MAX_BINDINGS = 32


class Context:
    """An arena, a cuDNN handle with its plans, and the captured graphs of one program.

    A captured graph fixes its pointers. So launches that touch the caller's arrays are made directly, and each
    run of launches between them is captured once.
    """

    def __init__(self, program: Program, target: Target, constants: dict[Any, Any]) -> None:
        self.program = program
        self.loader = Loader(target, program.cache.get)
        self.arena = driver.reserve(program.arena.nbytes)
        self.bases = {buffer: self.arena.ptr + offset for buffer, offset in program.arena.offsets.items()}
        self.bases |= {buffer: resident.ptr for buffer, resident in constants.items()}
        self.done = driver.new_event()
        self.stream: Any = None  # of the last call; holding it keeps its handle from being reused
        self.stand_ins: dict[int, Any] = {}
        self.bindings: dict[tuple[int, ...], list[Callable[[int], None]]] = {}
        self.parts: list[Callable[[int], None] | list[Launch]] = []
        stream = driver.new_stream()
        for offset, byte, nbytes in program.arena.fills:
            driver.fill(self.arena.ptr + offset, byte, nbytes, stream)
        for direct, run in itertools.groupby(
            program.launches, lambda each: any(v.buffer.is_port for v in each.views)
        ):
            if direct:
                self.parts.append(list(run))
            else:
                bound = self.loader.bind(list(run), self.bases)
                self.parts.append(driver.capture(bound, stream) if len(bound) > 1 else bound[0])
        stream.synchronize()

    def bound(self, pointers: tuple[int, ...]) -> list[Callable[[int], None]]:
        """The calls that run the program with its ports at `pointers`."""
        calls = self.bindings.get(pointers)
        if calls is None:
            bases = self.bases | {
                view.buffer: at for view, at in zip(self.program.ports, pointers, strict=True)
            }
            calls = [
                c
                for part in self.parts
                for c in (self.loader.bind(part, bases) if isinstance(part, list) else [part])
            ]
            if len(self.bindings) >= MAX_BINDINGS:
                del self.bindings[next(iter(self.bindings))]
            self.bindings[pointers] = calls
        return calls

    def stand_in(self, port: int) -> Any:
        """This context's own array for a port, for calls whose array the program cannot use as it is."""
        if port not in self.stand_ins:
            view = self.program.ports[port]
            strides = [stride * view.itemsize for stride in view.strides]
            self.stand_ins[port] = driver.wrap(
                driver.reserve(view.buffer.nbytes), 0, DTYPES[view.dtype], view.shape, strides
            )
        return self.stand_ins[port]


class ContextPool:
    """A program on the GPU. Threads and streams never use one context at once."""

    def __init__(self, program: Program, target: Target, constants: Constants) -> None:
        self.program, self.target = program, target
        buffers = dict.fromkeys(view.buffer for launch in program.launches for view in launch.views)
        self.constants = constants.load(buffers, driver.reserve, driver.new_stream())
        self.idle = [Context(program, target, self.constants)]
        self.room = MAX_CONTEXTS - 1
        self.returned = threading.Condition()

    def borrow(self, stream: Any) -> Context:
        """A context that is safe to use on `stream`. The GPU may have to wait for it; the host does not."""
        with self.returned:
            for context in self.idle:
                if context.stream is stream:
                    self.idle.remove(context)
                    return context
            finished = next((context for context in self.idle if context.done.done), None) or self._grow()
            self.returned.wait_for(lambda: self.idle)
            context = finished or self.idle[0]
            self.idle.remove(context)
        stream.wait_event(context.done)
        return context

    def give_back(self, context: Context, stream: Any) -> None:
        context.stream = stream
        try:
            context.done.record(stream)
        finally:
            with self.returned:
                self.idle.append(context)
                self.returned.notify()

    def _grow(self) -> Context | None:
        if not self.room:
            return None
        try:
            self.idle.append(Context(self.program, self.target, self.constants))
        except driver.OutOfMemory:
            self.room = 0
            return None
        self.room -= 1
        return self.idle[-1]
