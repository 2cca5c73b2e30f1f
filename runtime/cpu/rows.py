"""Norms, and scales that are found at run time, a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import BlockScales, Norm, Rescale
from opgraph.steps.rows import LARGEST_CODE, RUN, SLOTS
from opgraph.types import SMALLEST_NORMAL
from runtime.cpu.pieces import CACHED, Pieces, Sizes, boxes, extent

_ROWS = 4 * CACHED  # elements in a piece: no temporary here is f64


def norm(head: Norm, sources: Sequence[np.ndarray], sizes: Sizes) -> Pieces:
    """Gives the norm's axis last."""
    x = np.moveaxis(sources[0], head.axis, -1)
    if not head.groups:
        for box in boxes(sizes[:-1], _ROWS // sizes[-1]):
            rows = x[box].astype(np.float32, order="C").reshape(-1, sizes[-1])
            yield box, _normalized(head, rows).reshape(*extent(box), -1)
        return
    for box in boxes(sizes[:1], _ROWS // math.prod(sizes[1:])):
        grouped = x[box].reshape(*extent(box), -1, head.groups, sizes[-1] // head.groups).swapaxes(1, 2)
        rows = grouped.astype(np.float32, order="C").reshape(len(grouped) * head.groups, -1)
        yield box, _normalized(head, rows).reshape(grouped.shape).swapaxes(1, 2).reshape(-1, *sizes[1:])


def _normalized(head: Norm, rows: np.ndarray) -> np.ndarray:
    """In place."""
    length, sums = rows.shape[1], _exact_sums if head.integer else _sums
    count = np.float32(length)
    if head.integer:
        rows -= (2 * rows.sum(1, np.int64, keepdims=True) + length) // (2 * length)
    elif head.centred:
        rows -= _sums(rows) / count
    variance = sums(rows * rows) / count
    if head.centred:
        rest = sums(rows) / count
        variance = np.maximum(variance - rest * rest, np.float32(0))
        rows -= rest
    rows *= np.float32(1) / np.sqrt(variance + np.float32(head.eps))
    return rows


def _exact_sums(rows: np.ndarray) -> np.ndarray:
    return np.asarray(rows.sum(1, np.int64, keepdims=True), np.float32)


def _sums(rows: np.ndarray) -> np.ndarray:
    """Each row's, in the order that `Norm` states."""
    terms = _padded(rows, RUN, -0.0).ravel()
    for _ in range(RUN.bit_length() - 1):
        terms = terms[::2] + terms[1::2]
    slots = terms.reshape(len(rows), -1).T.copy()
    for start in range(SLOTS, len(slots), SLOTS):
        later = slots[start : start + SLOTS]
        slots[: len(later)] += later
    count = min(len(slots), SLOTS)
    while count > 1:
        half = 1 << (count - 1).bit_length() - 1
        slots[: count - half] += slots[half:count]
        count = half
    return slots[0, :, None]


def _padded(rows: np.ndarray, multiple: int, fill: float) -> np.ndarray:
    if not (missing := -rows.shape[-1] % multiple):
        return rows
    return np.concatenate([rows, np.full((*rows.shape[:-1], missing), fill, rows.dtype)], -1)


def block_scales(head: BlockScales, sources: Sequence[np.ndarray], sizes: Sizes) -> Pieces:
    (x,) = sources
    width = max(x.shape[-1], 1)
    for box in boxes(sizes[:-1], _ROWS // width):
        # As integers, magnitudes keep their order with NaN on top, and NumPy compares them faster.
        bits = x[box].astype(np.float32, copy=False).view(np.int32) & 0x7FFFFFFF
        if head.block:
            peaks = np.maximum.reduceat(bits, np.arange(0, width, head.block), -1)
        else:
            peaks = bits.max(-1, keepdims=True, initial=0)
        scales = peaks.view(np.float32) * np.float32(1 / LARGEST_CODE)
        yield box, np.maximum(scales, np.float32(SMALLEST_NORMAL))


def rescale(head: Rescale, sources: Sequence[np.ndarray], sizes: Sizes) -> Pieces:
    x, scales = sources
    width = sizes[-1]
    block = min(head.block or width, width)
    for box in boxes(sizes[:-1], _ROWS // width):
        factors = np.float32(1) / scales[box] if head.divides else scales[box]
        rows = _padded(x[box].astype(np.float32, copy=False), block, 0)
        blocks = rows.reshape(*extent(box), ceil_div(width, block), block) * factors[..., None]
        yield box, blocks.reshape(rows.shape)[..., :width]
