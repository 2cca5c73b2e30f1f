"""How long a run of the last axis a thread takes, in the kernels that only move and compute elements."""

from __future__ import annotations

from collections.abc import Sequence

from opgraph.types import INTEGERS
from runtime.gpu.cuda.source import run_of
from runtime.gpu.problem.varying import common_factor, varies
from runtime.gpu.problem.views import View, merged_axes


def with_spare(view: View, axis: int = -1, *, written: bool = False) -> View:
    """Grown to whole moves of 16 bytes along `axis`, if the elements after it may be read, or `written`."""
    if not view.rank or varies(spare := view.spare(axis)) or not spare:
        return view
    margins = tuple((0, spare * (other == axis % view.rank)) for other in range(view.rank))
    holds_zeros = view.fill == 0 or view.dtype not in INTEGERS  # as a staged operand's padding must
    return view if written and (holds_zeros or not view.has_room(margins)) else view.grown(margins)


def move_bytes(view: View, axis: int = -1) -> int:
    """How many bytes one instruction moves, in a run along `axis`."""
    if view.strides[axis] != 1:
        return view.itemsize
    return max(common_factor(view.alignment(axis), view.shape[axis] * view.itemsize), view.itemsize)


def coalesced_run(result: View, *sources: View) -> int:
    """As `run_of`, but no more than one store of at least a word, so that a warp's stores fill sectors."""
    run = run_of(result, *sources)
    return min(run, max(max(move_bytes(result), 4) // result.itemsize, 1)) if result.strides[-1] == 1 else run


def on_merged_pixels(views: Sequence[View]) -> dict[View, View]:
    """Each of some views of [image, pixel…, channel], on the fewest axes of pixels that suit them all."""
    axes = merged_axes([view.strided(view.shape[1:-1], view.strides[1:-1]) for view in views])
    axes = axes or [(1, (0,) * len(views))]
    return {
        view: view.strided(
            (view.shape[0], *(size for size, _ in axes), view.shape[-1]),
            (view.strides[0], *(strides[index] for _, strides in axes), view.strides[-1]),
        )
        for index, view in enumerate(views)
    }
