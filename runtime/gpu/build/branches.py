"""Finds which launches must wait for which, so that the branches of a network can run side by side.

That pays where kernels are too small to fill the GPU, as at batch 1. Any other launch is a *barrier*: it
runs after all that come before it, and before all the rest.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from runtime.gpu.cuda.launch import KernelLaunch
from runtime.gpu.problem.candidates import Launch, Problem
from runtime.gpu.problem.varying import common_factor, lower, upper, varies
from runtime.gpu.problem.views import Buffer, View, is_long

WINDOW = 32  # No launch overtakes one that is this far ahead, which bounds the memory that branches take.
LARGE = 64 << 20  # bytes that a barrier's steps read and write
DEEPEST = 0.9  # the share of all launches on the longest path, past which branches are not worth their joins
Waits: TypeAlias = tuple[tuple[int, ...], ...]  # for each launch, the earlier ones that it directly follows


@dataclass(frozen=True)
class Access:
    """To a view of `buffer`, or with none to all of it."""

    buffer: Buffer
    writes: bool
    view: View | None = None

    def conflicts(self, other: Access) -> bool:
        if self.buffer is not other.buffer or not (self.writes or other.writes):
            return False
        return not (self.view and other.view and _are_apart(self.view, other.view))


@dataclass(frozen=True)
class Branches:
    """`last_beside` has, for each launch, the last one that may run at the same time, or else itself."""

    waits: Waits
    last_beside: tuple[int, ...]


def accesses(problems: Sequence[Problem], launches: Sequence[Launch]) -> list[list[Access] | None]:
    """For each of the launches that run some steps. A barrier has None."""
    read = [view.unbroadcast() for problem in problems for view in (*problem.sources, *problem.operands)]
    written = [problem.result for problem in problems]
    nbytes = (
        sum(problems[0].tuned(view.size) * view.itemsize for view in {*read, *written}) if launches else 0
    )
    if nbytes > LARGE or any(not isinstance(launch, KernelLaunch) for launch in launches):
        return [None] * len(launches)
    known = [Access(view.buffer, view in written, view) for view in (*read, *written)]
    for problem in problems:
        if problem.step.head is None and problem.result.buffer.is_port:  # `out=` may be one of its inputs
            known += [Access(view.buffer, True) for view in problem.operands if view.buffer.is_port]

    def of(launch: Launch) -> Iterator[Access]:
        for buffer in dict.fromkeys(view.buffer for view in launch.views if not view.is_constant):
            yield from [access for access in known if access.buffer is buffer] or [Access(buffer, True)]

    return [list(of(launch)) for launch in launches]


def branches(touched: Sequence[Sequence[Access] | None]) -> Branches:
    """From each launch's `accesses`. It is one chain, unless that would be notably longer."""
    found, depths = _branches(touched), list[int]()
    for before in found.waits:
        depths.append(1 + max((depths[other] for other in before), default=0))
    return found if max(depths, default=0) <= DEEPEST * len(touched) else chain(len(touched))


def chain(count: int) -> Branches:
    return Branches(tuple((index - 1,) if index else () for index in range(count)), tuple(range(count)))


def _branches(touched: Sequence[Sequence[Access] | None]) -> Branches:
    waits, last_beside = list[tuple[int, ...]](), list(range(len(touched)))
    ancestors: list[int] = []  # sets of launches, as bits
    for index, own in enumerate(touched):
        near = range(max(index - WINDOW, 0), index)
        needed = (1 << near.start) - 1 | sum(1 << other for other in near if _conflict(own, touched[other]))
        direct, reached = [], 0
        while missing := needed & ~reached:
            direct.append(latest := missing.bit_length() - 1)
            reached |= ancestors[latest] | 1 << latest
        waits.append(tuple(direct))
        ancestors.append(reached)
        for other in near:
            if not reached >> other & 1:
                last_beside[other] = index
    return Branches(tuple(waits), tuple(last_beside))


def _conflict(first: Sequence[Access] | None, second: Sequence[Access] | None) -> bool:
    return first is None or second is None or any(a.conflicts(b) for a in first for b in second)


def _are_apart(a: View, b: View) -> bool:
    """Whether two views of one buffer are other channels of its pixels, or lie one after the other."""
    if a.itemsize != b.itemsize or min(map(lower, (*a.strides, *b.strides)), default=0) < 0:
        return False
    if lower(b.offset - a.offset - _extent(a)) >= 0 or lower(a.offset - b.offset - _extent(b)) >= 0:
        return True
    outer = [s for v in (a, b) for n, s in zip(v.shape, v.strides, strict=True) if is_long(n) and s != 1]
    if not (pitch := common_factor(*outer)) or varies(gap := (b.offset - a.offset) % pitch):
        return False
    return upper(_extent(a, only=1)) <= gap <= pitch - upper(_extent(b, only=1))


def _extent(view: View, only: int | None = None) -> int:
    """The elements from its first to its last, along all axes or `only` those of one stride."""
    return 1 + sum((n - 1) * s for n, s in zip(view.shape, view.strides, strict=True) if only in (None, s))
