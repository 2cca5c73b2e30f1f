"""A 1×1 conv with few filters and a prologue, for `kernels/gated_conv.cu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda.biased_bytes import on_biased
from runtime.gpu.cuda.depthwise_tiles import has_plain_weights, quarters
from runtime.gpu.cuda.runs import on_merged_pixels
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.cuda.wgmma import with_padding_stored
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.views import View, channels_last, is_long, repacked, round_up

_MAX_FILTERS, _MAX_HOPPER_FILTERS = 128, 48  # with more, `hopper_conv` is faster
_MAX_REGISTERS, _THREADS = 176, 128
_SHORT_SUM = 256  # channels, which one warp adds up quickly even where warps are few
_BUSY_WARPS = 8  # to a multiprocessor


def offers(prologue: Problem, conv: Problem, target: Target) -> Iterator[Offer]:
    """`prologue` is from `problem/prologues.py`."""
    x, most = prologue.sources[0], _MAX_HOPPER_FILTERS if target.capability == 90 else _MAX_FILTERS
    is_by_image = not any(
        is_long(size) for view in prologue.operands for size in view.unbroadcast().shape[2:]
    )
    if not has_plain_weights(conv) or not is_by_image or not x.size or conv.result.shape[1] > most:
        return
    batch, pixels = conv.tuned.each((x.shape[0], math.prod(x.shape[2:])))
    pieces, filters = ceil_div(x.shape[1], 16), _padded(conv.result.shape[1])

    def warps(rows: int) -> int:
        return batch * ceil_div(pixels, 8 * rows)

    def cost(rows: int) -> float:
        """Instructions, and more where the GPU would not be full."""
        each = 60 + pieces * (14 + filters / 4) + rows * (20 + pieces * (20 + filters / 8) + filters)
        return each * max(warps(rows), 2 * _BUSY_WARPS * target.multiprocessors)

    if x.shape[1] <= _SHORT_SUM or warps(2) >= _BUSY_WARPS * target.multiprocessors:
        fitting = [rows for rows in (2, 4) if _registers(rows, pieces, filters) <= _MAX_REGISTERS]
        for rows in sorted(fitting, key=cost):
            yield Offer("cuda", f"gated_conv {8 * rows}", partial(_launches, prologue, conv, rows))


def _padded(filters: int) -> int:
    return round_up(filters, 16 if filters <= 48 else 32)


def _registers(rows: int, pieces: int, filters: int) -> int:
    return 20 + rows * (2 + filters // 4 + 4 * min(pieces // 4, 2) + pieces % 4 + min(pieces, 4))


def _fragments(w: View, filters: int, run: int) -> View:
    """For each part of a pixel's channels, [8 filters, lane, word]."""

    def pack(values: np.ndarray) -> np.ndarray:
        matrix = np.pad(values.reshape(w.shape[:2]), ((0, filters - w.shape[0]), (0, -w.shape[1] % 16)))
        order = np.arange(filters).reshape(-1, 4, run // 2, 2).swapaxes(1, 2).ravel()
        words = np.ascontiguousarray(matrix[order]).view(np.int32)
        return np.concatenate([words[:, part].ravel() for part in quarters(ceil_div(w.shape[1], 16))])

    return repacked(w, f"parts {run}", [filters * round_up(w.shape[1], 16) // 4], pack, "i32")


def _launches(prologue: Problem, conv: Problem, rows: int) -> list[Launch]:
    x, staging, results = prologue.sources[0], list[Launch](), conv.result.shape[1]
    channels, order, filters = x.shape[1], channels_last(x.rank), _padded(results)
    x = arranged(x, order, staging, tuple((0, -channels % 16 * (axis == 1)) for axis in range(x.rank)))
    outputs = with_padding_stored(conv.reshape_outputs(lambda view: view.permuted(order)))
    before = prologue.reshape_outputs(lambda view: view.permuted(order))
    x = x.permuted(order)
    merged = on_merged_pixels([x, outputs.result, *outputs.operands, *before.operands, before.result])
    pixels = merged[x].shape[1:-1]
    biased, run = on_biased(before), 4 if filters % 32 else 8
    work, pieces = (x.shape[0], ceil_div(math.prod(pixels), 8 * rows)), ceil_div(channels, 16)

    source = KernelSource("gated_conv")
    source.tensor("Filters", _fragments(conv.sources[1], filters, run))
    source.tensor("X", merged[x])
    source.sizes(Work=work, Pixels=pixels)
    source.define(FILTERS_SLOT=0, FILTERS=filters, RESULTS=results, STORED_RESULTS=outputs.result.shape[-1])
    source.define(CHANNELS=channels, PIECES=pieces, ROWS=rows, RUN=run, IS_BIASED=bool(biased))
    source.define(RESIDENT=(1 << 16) // (_THREADS * _registers(rows, pieces, filters)))
    source.formula((biased or before).reshape_outputs(merged.__getitem__), "Prologue", stored=False)
    source.formula(outputs.reshape_outputs(merged.__getitem__))
    return [*staging, source.launch_threads(32 * math.prod(work), _THREADS)]
