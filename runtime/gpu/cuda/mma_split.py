"""Tilings and launches for `kernels/mma_split.cu`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import mma, wgmma
from runtime.gpu.cuda.mma import Conv
from runtime.gpu.problem.candidates import Launch, Target

STEP = 64  # bytes of the sum
RUN = 4
MOST_RESULTS = 2048  # of a tile, all of which each warp holds
MOST_ROUNDS = 4  # of the epilogue
MOST_WAVES = 4


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    splits: int

    @property
    def shared(self) -> int:
        return self.splits * self.rows * (self.columns + 4) * 4

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}, {self.splits} warps"


def tilings(conv: Conv, target: Target) -> Iterator[Tiling]:
    """None unless the product is small."""
    for rows, columns in ((r, c) for r in (8, 16, 32, 64) for c in (16, 32, 64) if r * c <= MOST_RESULTS):
        steps = _steps(conv, columns)
        for splits in sorted({ceil_div(steps, ceil_div(steps, most)) for most in (4, 8, 16)}):
            tiling = Tiling(rows, columns, splits)
            fits = tiling.shared <= target.shared_memory and _rounds(tiling) <= MOST_ROUNDS
            is_small = _tiles(conv, tiling) <= MOST_WAVES * target.multiprocessors
            if fits and is_small and not conv.outputs.product.block and _batch(conv, tiling) > 0:
                yield tiling


def _steps(conv: Conv, columns: int) -> int:
    return ceil_div(conv.taps * conv.bands(columns).span * mma.UNIT, STEP)


def _tiles(conv: Conv, tiling: Tiling) -> int:
    return ceil_div(conv.tuned_rows, tiling.rows) * conv.bands(tiling.columns).tiles(tiling.columns)


def _rounds(tiling: Tiling) -> int:
    return ceil_div(tiling.rows * tiling.columns // RUN, 32 * tiling.splits)


def _batch(conv: Conv, tiling: Tiling) -> int:
    """How many steps a warp loads at once: all that its registers hold, in equal batches."""
    room = min(mma.REGISTER_FILE // 4 // (32 * ceil_div(tiling.splits, 4)), mma.MOST_REGISTERS)
    operands = _rounds(tiling) * (sum(conv.operand_bytes) + 3)
    room -= tiling.rows * tiling.columns // 32 + tiling.rows * 3 // 8 + operands + 16
    turns, most = (
        ceil_div(_steps(conv, tiling.columns), tiling.splits),
        room // ((tiling.rows + tiling.columns) // 2),
    )
    return ceil_div(turns, ceil_div(turns, most)) if most > 0 else 0


def cycles(conv: Conv, tiling: Tiling, target: Target) -> float:
    """A rough time for ranking. Nothing overlaps, as every block does the same at the same time."""
    steps, results = _steps(conv, tiling.columns), tiling.rows * tiling.columns
    waits = ceil_div(ceil_div(steps, tiling.splits), _batch(conv, tiling)) * mma.LATENCY / 2
    moved = (tiling.rows * 1.15 + tiling.columns) * steps * STEP / mma.L2_BYTES_A_CYCLE
    products = results * steps * STEP / 4096 / mma.MMAS_A_CYCLE * 4 / min(tiling.splits, 4)
    shared = 2 * tiling.shared / mma.SHARED_BYTES_A_CYCLE
    epilogue = _rounds(tiling) * (RUN * (conv.instructions + tiling.splits) + 40) * 3
    each = ceil_div(_tiles(conv, tiling), target.multiprocessors)
    return mma.LATENCY + waits + epilogue + each * (moved + products + shared + 15 * tiling.splits)


def _fragments(matrix: np.ndarray) -> np.ndarray:
    """[column, sum] as first operands: [16 columns, step, half, lane, register]."""
    words = matrix.view(np.int32).reshape(len(matrix) // 16, 8, 2, -1, 4, 2, 2)
    return words.transpose(0, 3, 5, 1, 4, 6, 2)


def launches(conv: Conv, tiling: Tiling) -> list[Launch]:
    bands = conv.bands(tiling.columns)
    weights = mma.packed_weights(conv, bands, tiling.columns, STEP, "split", _fragments)
    (outputs,) = wgmma.with_merged_rows([wgmma.with_padding_stored(conv.outputs)])
    source = mma.source_for(
        "mma_split", replace(mma.with_merged_windows(conv), outputs=outputs), bands, weights
    )
    source.define(HEIGHT=tiling.rows, WIDTH=tiling.columns, RUN=RUN, BATCH=_batch(conv, tiling))
    source.define(STORED_CHANNELS=outputs.result.shape[-1], SHARED=tiling.shared)
    source.formula(outputs)
    tiles = ceil_div(conv.rows, tiling.rows) * bands.tiles(tiling.columns)
    return [*conv.staging, source.launch(tiles, 32 * tiling.splits, tiling.shared)]
