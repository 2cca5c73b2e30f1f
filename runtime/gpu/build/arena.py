"""Places buffers in one arena, so that those which are never live together share memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from runtime.gpu.problem.candidates import Launch
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import Buffer, round_up

ALIGNMENT = 1024


@dataclass(frozen=True)
class Arena:
    """Where sizes vary, `nbytes` is enough for them all, and the framed buffers' offsets vary with them."""

    nbytes: int
    offsets: dict[Buffer, int]
    fills: tuple[
        tuple[int, int, int], ...
    ]  # offset, byte and length, to write before a program's first call at a size


def lay_out_arena(launches: Sequence[Launch], last_beside: Sequence[int] = ()) -> Arena:
    """A buffer lives from the first launch that touches it to the last that may run beside one that does."""
    lives: dict[Buffer, tuple[int, int]] = {}
    for index, launch in enumerate(launches):
        for view in launch.views:
            if not view.buffer.is_port and not view.is_constant:
                first, last = lives.get(view.buffer, (index, index))
                lives[view.buffer] = (first, max(last, last_beside[index] if last_beside else index))
    offsets: dict[Buffer, int] = {}
    fills, end = list[tuple[int, int, int]](), 0

    # A framed buffer keeps its margins, so it can only follow another with the same frame.
    slots: dict[tuple, list[Buffer]] = {}
    for buffer, (first, _) in sorted(lives.items(), key=lambda item: (item[0].frame or (0,))[0]):
        if buffer.frame:
            holders = slots.setdefault(buffer.frame, [])
            free = next((holder for holder in holders if lives[holder][1] < first), None)
            if free:
                holders.remove(free)
                offsets[buffer] = offsets[free]
            else:
                offsets[buffer], end = end, end + round_up(buffer.nbytes, ALIGNMENT)
                start = fills.pop()[0] if fills and fills[-1][1] == buffer.frame[0] else offsets[buffer]
                fills.append((start, buffer.frame[0], end - start))
            holders.append(buffer)

    # The rest go largest first, each at the lowest offset that is free for its whole life.
    start = end = round_up(upper(end), ALIGNMENT)
    live_at: list[list[tuple[int, int]]] = [[] for _ in launches]
    born_at: list[list[tuple[int, int]]] = [[] for _ in launches]
    for buffer in sorted((b for b in lives if not b.frame), key=lambda b: -upper(b.nbytes)):
        first, last = lives[buffer]
        offset, size = start, round_up(upper(buffer.nbytes), ALIGNMENT)
        for low, high in sorted(itertools.chain(live_at[first], *born_at[first + 1 : last + 1])):
            if offset + size <= low:
                break
            offset = max(offset, high)
        offsets[buffer], end = offset, max(end, offset + size)
        for moment in (born_at[first], *live_at[first : last + 1]):
            moment.append((offset, offset + size))
    return Arena(end, offsets, tuple(fills))
