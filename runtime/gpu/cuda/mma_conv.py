"""Tilings and launches for `kernels/mma_conv.cu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import mma, wgmma
from runtime.gpu.cuda.mma import Conv
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Target
from runtime.gpu.problem.views import round_up, row_major

# Warps down and across, and each one's slabs of 16 rows and its columns.
SHAPES = (
    *((2, 2, 4, 64), (4, 2, 4, 64), (4, 1, 4, 64), (4, 1, 2, 128), (4, 2, 2, 64), (4, 1, 2, 96)),
    *((4, 1, 2, 64), (2, 2, 2, 64), (2, 2, 2, 32), (4, 1, 2, 32), (4, 1, 2, 16), (4, 1, 1, 128)),
    *((4, 1, 1, 64), (2, 2, 1, 32), (2, 2, 1, 16), (2, 1, 1, 128)),
    *((2, 4, 4, 64), (1, 4, 4, 64), (2, 2, 2, 128), (1, 4, 1, 64)),
)
SHORTEST_REQUEST = 72  # bytes: L2 takes as long to serve fewer
MOST_STAGES = 4
MOST_STAGES_ALONE = 8  # for a block that has its multiprocessor to itself


@dataclass(frozen=True)
class Tiling:
    down: int
    across: int
    slabs: int
    width: int
    depth: int
    run: int
    stages: int = 0
    blocks: int = 0  # on a multiprocessor at once

    @property
    def warps(self) -> int:
        return self.down * self.across

    @property
    def rows(self) -> int:
        return 16 * self.down * self.slabs

    @property
    def columns(self) -> int:
        return self.across * self.width

    def __str__(self) -> str:
        return (
            f"{self.rows}x{self.columns}x{self.depth}, {self.down}x{self.across} warps, {self.stages} stages"
        )


def tilings(conv: Conv, target: Target) -> Iterator[Tiling]:
    for shape in SHAPES:
        columns = shape[1] * shape[3]
        terms = conv.taps * conv.bands(columns).span * mma.UNIT
        for depth in (64, 128)[: 1 + (terms > 64)]:
            tiling = Tiling(*shape, depth, _run(conv, shape[3], columns))
            holds_blocks = _quantized_runs(conv, tiling) if conv.quantized else tiling.width <= 128
            has_copies_for_all = tiling.rows * depth >= 32 * tiling.warps * mma.UNIT
            if holds_blocks and has_copies_for_all and (fitted := _with_stages(conv, tiling, target)):
                yield fitted


def _run(conv: Conv, width: int, columns: int) -> int:
    quantized = conv.quantized
    run = wgmma.run_for(width, 1 if quantized else conv.outputs.result.itemsize)
    if quantized and quantized.block < conv.w.shape[0]:
        run = math.gcd(run, max(quantized.block // 4, 2))
    return math.gcd(run, conv.bands(columns).filters)


def _quantized_runs(conv: Conv, tiling: Tiling) -> int:
    """How many of a thread's runs a block has. 0 unless a warp holds whole blocks, or the tile is one."""
    if not conv.quantized:
        return 0
    block = (
        tiling.columns
        if conv.w.shape[0] <= min(conv.quantized.block, tiling.columns)
        else conv.quantized.block
    )
    if block == tiling.columns and tiling.across > 1:
        return tiling.width // (4 * tiling.run)
    runs, left = divmod(block, 4 * tiling.run)
    return 0 if left or tiling.width % block or tiling.across > 1 else runs


def _peak_sharers(conv: Conv, tiling: Tiling) -> int:
    return tiling.across if conv.quantized else 1


def _steps(conv: Conv, tiling: Tiling) -> int:
    return ceil_div(conv.taps * conv.bands(tiling.columns).span * mma.UNIT, tiling.depth)


def _tiles(conv: Conv, tiling: Tiling) -> int:
    return ceil_div(conv.tuned_rows, tiling.rows) * conv.bands(tiling.columns).tiles(tiling.columns)


def _registers(conv: Conv, tiling: Tiling) -> tuple[int, int]:
    """Those of the main loop, and those of the residuals."""
    sums, fragments = tiling.slabs * tiling.width // 2, 4 * tiling.slabs + tiling.width // 4
    windows = tiling.rows * tiling.depth // (512 * tiling.warps) * (2 + any(a.padded for a in conv.axes))
    scaled = (sums + 2 * tiling.slabs + 24) * bool(conv.outputs.product.block)
    return sums + scaled + 2 * fragments + windows + 24, sums * conv.operand_bytes[1] // 4


def _has_early_operands(conv: Conv, tiling: Tiling) -> bool:
    room = min(mma.REGISTER_FILE // (32 * tiling.warps * tiling.blocks), mma.MOST_REGISTERS)
    return sum(_registers(conv, tiling)) + 2 * tiling.slabs + 8 <= room or _steps(conv, tiling) == 1


def _shared(conv: Conv, tiling: Tiling) -> int:
    table = wgmma.table_bytes(conv.operand_bytes[0], tiling.columns, tiling.run)
    peaks = 4 * tiling.rows * tiling.across if _peak_sharers(conv, tiling) > 1 else 4
    return tiling.stages * (tiling.rows + tiling.columns) * tiling.depth + round_up(table + peaks, 128)


def _with_stages(conv: Conv, tiling: Tiling, target: Target) -> Tiling | None:
    """With the deepest ring that keeps as many blocks on a multiprocessor as the shallowest does."""
    loop, residuals = _registers(conv, tiling)
    registers = max(loop, tiling.slabs * tiling.width // 2 + residuals + 56)
    steps, wanted = _steps(conv, tiling), ceil_div(_tiles(conv, tiling), target.multiprocessors)

    def staged(stages: int) -> Tiling:
        shared = _shared(conv, trial := replace(tiling, stages=min(stages, steps)))
        return replace(
            trial, blocks=min(mma.resident_blocks(target, tiling.warps, registers, shared), wanted)
        )

    least = 3 if tiling.depth == 64 else 2
    rings = [staged(n) for n in range(least, 1 + (MOST_STAGES if wanted > 1 else MOST_STAGES_ALONE))]
    return max(rings, key=lambda ring: (ring.blocks, ring.stages)) if rings[0].blocks else None


def cycles(conv: Conv, tiling: Tiling, target: Target) -> float:
    """A rough time for ranking: the busiest unit's, or the blocks' waits, and a share of the other."""
    rows, columns, steps = tiling.rows, tiling.columns, _steps(conv, tiling)
    bands, terms, results = conv.bands(columns), steps * tiling.depth, rows * columns
    stored = rows * min(columns, bands.filters) * (conv.outputs.result.itemsize + conv.operand_bytes[1])
    loaded, block = (rows + columns) * terms, conv.outputs.product.block
    products = results * terms / 4096 / mma.MMAS_A_CYCLE
    shared = (loaded + tiling.warps * (16 * tiling.slabs + tiling.width) * terms) / mma.SHARED_BYTES_A_CYCLE
    scattered = 1 + 16 / (tiling.run * conv.outputs.result.itemsize) / 4
    piece = min(bands.span * mma.UNIT, tiling.depth) if bands.count > 1 else tiling.depth
    fetched = (rows * max(piece + 8, SHORTEST_REQUEST) / piece + columns) * terms
    moved = (fetched + stored * scattered) / mma.L2_BYTES_A_CYCLE
    pixels = rows * math.prod(min(axis.stride, axis.taps) for axis in conv.axes)
    memory = (
        pixels * bands.image_units * mma.UNIT / bands.tiles(columns) + stored
    ) / mma.MEMORY_BYTES_A_CYCLE
    epilogue = results * (conv.instructions + (2 * terms / block if block else 0)) / 100 + 40 * tiling.warps
    units = (products + epilogue / 2, shared, moved, memory)
    busy = (0.75 * max(units) + 0.12 * sum(units)) * (1.1 if tiling.stages == 2 < steps else 1)
    loop = max(products, shared, (steps - tiling.stages) * mma.LATENCY / 2 / tiling.stages) + 40 * steps
    alone = 2.7 * mma.LATENCY + loop + epilogue * 8 / min(tiling.warps, 8)
    each = ceil_div(_tiles(conv, tiling), target.multiprocessors)
    times = (each * busy, ceil_div(each, tiling.blocks) * alone)
    return max(times) + (0.15 if tiling.blocks > 1 or each == 1 else 0.4) * min(times)


def launches(conv: Conv, tiling: Tiling) -> list[Launch]:
    quantized = conv.quantized
    bands, run, problem = conv.bands(tiling.columns), tiling.run, conv.outputs
    pack, staging = partial(mma.fragments, run=run, together=2), list(conv.staging)
    weights = mma.packed_weights(conv, bands, tiling.columns, tiling.depth, f"fragments {run} 2", pack)
    written = [problem]
    if quantized:
        made = (
            view.expanded(0, problem.result.rank - view.rank) for view in (quantized.bytes, quantized.scales)
        )
        written += [replace(problem, result=view, operands=()) for view in made]
    written[bool(quantized)] = wgmma.with_padding_stored(written[bool(quantized)])
    outputs, *others = written = wgmma.with_merged_rows(written)
    source = mma.source_for(
        "mma_conv", replace(mma.with_merged_windows(conv), outputs=outputs), bands, weights
    )
    source.define(DOWN=tiling.down, ACROSS=tiling.across, SLABS=tiling.slabs, WIDTH=tiling.width, RUN=run)
    source.define(
        DEPTH=tiling.depth, STAGES=tiling.stages, BLOCKS=tiling.blocks, SHARED=_shared(conv, tiling)
    )
    source.define(STORED_CHANNELS=written[bool(quantized)].result.shape[-1], BLOCK=problem.product.block)
    source.define(EARLY_OPERANDS=_has_early_operands(conv, tiling))
    source.define(QUANTIZED_RUNS=_quantized_runs(conv, tiling), PEAK_SHARERS=_peak_sharers(conv, tiling))
    source.live_rows(problem.live)
    source.formula(outputs, stored=not quantized)
    optional = dict(zip(("Bytes", "Peaks"), (other.result for other in others), strict=False))
    if problem.product.block:
        scales = problem.sources[2]
        scales = arranged(scales, row_major(scales.rank), staging, align=4, dense=True)
        optional["Scales"] = scales.strided((conv.rows, scales.shape[-1]), (scales.shape[-1], 1))
    for name in ("Bytes", "Peaks", "Scales"):
        source.tensor(name, optional.get(name, weights))
    tiles = ceil_div(conv.rows, tiling.rows) * bands.tiles(tiling.columns)
    return [*staging, source.launch(tiles, 32 * tiling.warps, _shared(conv, tiling))]
