"""The ways in which `kernels/hopper_matmul.cu` can tile a matmul, and the cost model that ranks them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import wgmma
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.views import round_up

WIDTHS = (32, 64, 96, 128, 160, 192, 224, 256)
WARPGROUPS = ((1, 1), (2, 1), (3, 1), (1, 2), (1, 3))  # teams, and the groups of each
SPARE_REGISTERS = 32  # for addresses, and for the epilogue's own values
MOST_STAGES = 16
TALLEST_BOX = 256  # rows that TMA loads at once
BARRIER_BYTES = 512
LARGE_CLUSTERS_FILL = 0.75  # of the multiprocessors, at least: a cluster must lie within one GPC
LONGEST_TURN, LONGEST_F8_TURN = 8, 12  # partial sums in one turn of the loop
AMPLE_STAGES = 6  # a ring may be cut down to whole turns, if that leaves so many
FEWEST_TO_RELAY = 16  # tiles for each block

# The cost model counts the cycles of one multiprocessor. Its constants are fitted to timings on an H100.
PRODUCTS_A_CYCLE = 4096  # of two bytes
SHARED_BYTES_A_CYCLE = 132
L2_BYTES_A_CYCLE = 60  # while all multiprocessors load
MOST_BYTES_A_CYCLE = 140
MEMORY_BYTES_A_CYCLE = 1440  # for the whole card
LOAD_LATENCY = 1000
WGMMA_LATENCY = 140
TILE_LATENCY = 160
EXCHANGE_LATENCY = 450  # of peaks, in a cluster
CONTENTION = 0.7  # the share of the epilogue's time that is lost even where it overlaps products
STASH_GAIN = 0.05  # of the whole time
START = 2200
SHARPNESS = 4  # of the norm that stands for the largest of several limits


@dataclass(frozen=True)
class Matmul:
    """All that a tiling depends on. `rows` is at the tuned sizes. `terms` and `block` count bytes."""

    rows: int
    columns: int
    terms: int
    block: int  # the terms that share one of x's scales, or 0
    longest: int  # the most terms that the tensor cores may sum by themselves, or 0
    quantized: int  # the columns that share one of the result's scales, or 0
    itemsize: int  # of the result
    fixed_bytes: int  # for each result, of the operands that vary by column alone
    varying_bytes: int  # likewise, of those that vary both ways
    row_values: int  # the operands that vary by row alone
    instructions: int  # for each result
    stashable: bool  # whether it has one residual, in runs like the result's


@dataclass(frozen=True)
class Tiling:
    """The kernel's header explains these. The fields from `stages` on follow from the others."""

    width: int
    teams: int
    groups: int
    slabs: int
    depth: int
    parts: int
    resident: bool
    abreast: int = 1
    stacked: int = 1
    stashed: bool = False
    stages: int = 0
    shared: int = 0
    down: int = 0  # how many blocks, or pairs that share weights, divide the rows
    relay: int = 0

    @property
    def height(self) -> int:
        return 64 * self.groups * self.slabs

    @property
    def consumers(self) -> int:
        return self.teams * self.groups

    def __str__(self) -> str:
        words = [f"{self.height}x{self.width}x{self.depth}", f"{self.teams}x{self.groups} warpgroups"]
        words += [f"{self.parts} partial sums"] * (self.parts > 1)
        words += ["resident" if self.resident else "streamed"]
        words += ["stashed"] * self.stashed
        words += [f"{self.abreast} share rows"] * (self.abreast > 1)
        return ", ".join(words + [f"{self.stacked} share weights"] * (self.stacked > 1))


def steps(matmul: Matmul, tiling: Tiling) -> int:
    """How many blocks make a tile, or with no blocks how many stages."""
    return ceil_div(matmul.terms, matmul.block or tiling.depth)


def span(matmul: Matmul, tiling: Tiling) -> int:
    """How many stages make a step."""
    return max(matmul.block // tiling.depth, 1)


def cuts(matmul: Matmul, tiling: Tiling) -> int:
    """How many partial sums a slab makes of a stage."""
    return ceil_div(tiling.depth, matmul.longest or tiling.depth)


def unrolled(matmul: Matmul, tiling: Tiling) -> int:
    """How many steps' products overlap in one turn of the loop."""
    longest = LONGEST_F8_TURN if matmul.longest else LONGEST_TURN
    most = longest // (tiling.slabs * cuts(matmul, tiling)) if tiling.parts > 1 else 1
    return max(count for count in range(1, most + 1) if steps(matmul, tiling) % count == 0)


def lead(matmul: Matmul, tiling: Tiling) -> int:
    """How many of a tile's steps a team begins before the next may start.

    A barrier tells only two phases apart, so the ring must hold all the stages that have not been awaited.
    """
    count = steps(matmul, tiling)
    least = max(ceil_div(count, 2), tiling.teams * count - tiling.stages)
    return min(least, count) if matmul.longest else count


def restart(tiling: Tiling) -> int:
    """How many tiles take about as long as a block's start."""
    return ceil_div(128, tiling.height)


def run(matmul: Matmul, tiling: Tiling) -> int:
    """How many adjacent columns a thread holds. The runs of a row's four lanes must not straddle a block."""
    in_blocks = 0 < matmul.quantized < matmul.columns
    return math.gcd(wgmma.run_for(tiling.width, matmul.itemsize), matmul.quantized // 4 * in_blocks)


def shares_peaks(matmul: Matmul, tiling: Tiling) -> bool:
    """Whether a block of the result's scales lies across a cluster's tiles."""
    return min(matmul.quantized, matmul.columns) > tiling.width


def is_staggered(matmul: Matmul, tiling: Tiling) -> bool:
    """Whether the groups take the blocks in turns. Left alone, they would all scale their sums at once."""
    is_simple = tiling.groups > 1 and tiling.slabs == tiling.parts == 1
    return is_simple and 1 < span(matmul, tiling) < tiling.stages - 1


def early_runs(matmul: Matmul, tiling: Tiling) -> int:
    """How many of a row's runs of a residual are loaded before the products, rather than after them."""
    runs, spare = tiling.width // (4 * run(matmul, tiling)), _spare_registers(matmul, tiling, early=1)
    if tiling.stashed:
        return 0
    if tiling.parts:
        return runs if spare >= SPARE_REGISTERS // 2 else 0
    return runs if spare >= 0 else ceil_div(runs, 2)


def _spare_registers(matmul: Matmul, tiling: Tiling, *, early: float) -> int:
    """What a thread has left. `early` is the share of a residual that it holds during the products.

    With none, the residual takes the place of the partial sums.
    """
    sums = tiling.slabs * tiling.width // 2
    operands, parts = int(sums * matmul.varying_bytes * (early or 1)) // 4, tiling.parts * tiling.width // 2
    parts += 2 * tiling.slabs * unrolled(matmul, tiling) - 16 if matmul.block else 0
    operands += 4 * tiling.slabs * matmul.row_values
    operands += 16 * bool(matmul.quantized)  # a block's values wait for its peak, in the place of its sums
    held = operands + parts if early else max(operands, parts)
    return wgmma.REGISTERS[tiling.consumers] - SPARE_REGISTERS - sums - held


@functools.lru_cache(maxsize=256)
def ranked(matmul: Matmul, target: Target) -> list[Tiling]:
    """Every tiling that fits, the likely fastest first."""
    cost = functools.cache(functools.partial(cycles, matmul, target=target))
    forms = ([*_with_and_without_stash(matmul, tiling, target)] for tiling in _tilings(matmul, target))
    fitted = sorted((min(each, key=cost) for each in forms if each), key=cost)
    return [_with_relay(matmul, tiling, target) for tiling in fitted]


def _with_and_without_stash(matmul: Matmul, tiling: Tiling, target: Target) -> Iterator[Tiling]:
    """Those that fit. A block with one tile has no stash, and leaves the room to the next kernel."""
    if not (plain := _fitted(matmul, tiling, target)):
        return
    yield plain
    suits = matmul.stashable and run(matmul, tiling) * matmul.itemsize == 16
    has_several_tiles = _counts(matmul, plain)[0] > plain.down
    if suits and has_several_tiles and (stashed := _fitted(matmul, replace(tiling, stashed=True), target)):
        yield stashed


def _widths(matmul: Matmul) -> list[int]:
    widths = [width for width in WIDTHS if width <= round_up(matmul.columns, 32)]
    if not (block := matmul.quantized):
        return widths
    parts = [
        width for width in widths if block in (2 * width, 4 * width, 8 * width) and not matmul.columns % block
    ]
    if block >= matmul.columns:
        return parts + [width for width in widths if width >= matmul.columns][:1]
    return parts + [width for width in widths if width % block == 0 == block % 8]


def _tilings(matmul: Matmul, target: Target) -> Iterator[Tiling]:
    depth = math.gcd(matmul.block, 128) if matmul.block else wgmma.slice_depth(matmul.terms)
    all_parts = (1, 2, 4) if matmul.block or matmul.longest else (0,)
    for width, (teams, groups), slabs, parts in itertools.product(
        _widths(matmul), WARPGROUPS, (1, 2), all_parts
    ):
        tiling = Tiling(width, teams, groups, slabs, depth, parts, resident=True)
        tiles = ceil_div(matmul.rows, tiling.height) * ceil_div(matmul.columns, width)
        is_large = tiles > target.multiprocessors
        is_too_big = slabs * width > wgmma.WIDEST[tiling.consumers] or tiling.height > TALLEST_BOX
        if is_too_big or (teams > 1 and not is_large):
            continue
        if _spare_registers(matmul, tiling, early=0 if parts else 1 if matmul.quantized else 0.5) < 0:
            continue
        if shares_peaks(matmul, tiling):
            tiling = replace(tiling, abreast=matmul.quantized // width)
            if tiling.abreast == 2 or tiles <= LARGE_CLUSTERS_FILL * target.multiprocessors:
                yield from (tiling, replace(tiling, resident=False))
            continue
        yield from (tiling, streamed := replace(tiling, resident=False))
        if is_large:  # clusters take longer to start
            yield replace(streamed, stacked=2)
            if ceil_div(matmul.columns, width) % 2 == 0:
                yield replace(streamed, abreast=2)


def _counts(matmul: Matmul, tiling: Tiling) -> tuple[int, int]:
    """The tiles down the result, and the blocks across it."""
    across = ceil_div(matmul.columns, tiling.width) * tiling.stacked
    return ceil_div(matmul.rows, tiling.height * tiling.stacked), across


def _fitted(matmul: Matmul, tiling: Tiling, target: Target) -> Tiling | None:
    """The tiling with its grid, and as deep a ring as fits and is of use."""
    rows, across = _counts(matmul, tiling)
    count, depth = steps(matmul, tiling) * span(matmul, tiling), tiling.depth
    # Where one wave of blocks would leave multiprocessors idle, two or three shorter ones may not.
    downs = [max(1, min(rows, waves * target.multiprocessors // across)) for waves in (1, 2, 3)]
    down = min(downs, key=lambda n: ceil_div(n * across, target.multiprocessors) * (ceil_div(rows, n) + 2))
    tiles = ceil_div(rows, down)
    stage = (tiling.height + (0 if tiling.resident else tiling.width)) * depth
    table = wgmma.table_bytes(matmul.fixed_bytes, tiling.width, run(matmul, tiling))
    mail = 8 * tiling.consumers * (64 * tiling.abreast + 16) * shares_peaks(matmul, tiling)
    stash = tiling.teams * tiling.height * tiling.width * matmul.varying_bytes * tiling.stashed
    weights = count * tiling.width * depth * tiling.resident
    fixed = round_up(weights + stash + table + mail + BARRIER_BYTES, 1024)
    wanted = min(count * tiles, MOST_STAGES)
    in_use = span(matmul, tiling) * (1 + ceil_div(max(tiling.parts - 1, 0), tiling.slabs))
    least = min(count * tiles, max(3, in_use + 1) if tiling.slabs * tiling.parts > 1 else 3)
    # A block with one tile leaves half the memory, if it can, so that the next kernel can start beside it.
    half = target.shared_memory // 2 - 1024
    fits_in_half = tiles == 1 and fixed + max(least, min(wanted, 4)) * stage <= half
    limit = half if fits_in_half else target.shared_memory
    stages = min((limit - fixed) // stage, wanted)
    whole_turns = stages - stages % unrolled(matmul, tiling)
    if matmul.longest and tiles > 1 and whole_turns >= AMPLE_STAGES:
        stages = whole_turns
    if stages < least or tiles < tiling.teams:
        return None
    if stages < min(wanted, 4) and depth == 128 and tiling.resident and not tiling.parts:
        return _fitted(matmul, replace(tiling, depth=64), target)  # more of the little room is then in flight
    return replace(tiling, stages=stages, shared=round_up(fixed + stages * stage, 1024), down=down)


def _with_relay(matmul: Matmul, tiling: Tiling, target: Target) -> Tiling:
    """With a row of short blocks on the multiprocessors that one wave leaves idle, if that ends sooner."""
    rows, across = _counts(matmul, tiling)
    down, idle = divmod(target.multiprocessors, across)
    fills_one = tiling.resident and tiling.consumers > 1 and tiling.abreast == 1
    if not (fills_one and down and idle and rows >= FEWEST_TO_RELAY * down):
        return tiling
    relay, start = ceil_div(across, idle), restart(tiling)
    few = max(rows - start * (relay - 1) * down, 0) // (relay * down + 1)
    waves = ceil_div(tiling.down * across, target.multiprocessors)
    is_sooner = ceil_div(rows - few, down) + start < 0.99 * waves * (ceil_div(rows, tiling.down) + start)
    return replace(tiling, down=down + 1, relay=relay) if few and is_sooner else tiling


def cycles(matmul: Matmul, tiling: Tiling, target: Target) -> float:
    """A rough time: for each tile, the busiest of what its teams share, and a little of the rest."""
    rows, across = _counts(matmul, tiling)
    blocks, tiles = tiling.down * across, ceil_div(rows, tiling.down)
    count, width, height = steps(matmul, tiling), tiling.width, tiling.height
    terms, weights = count * (matmul.block or tiling.depth), 0 if tiling.resident else width
    shared = (height / 64 * (64 + width) + height + weights) * terms / SHARED_BYTES_A_CYCLE
    tensor = max(height * width * terms / PRODUCTS_A_CYCLE, shared)
    rate = min(L2_BYTES_A_CYCLE * max(target.multiprocessors / blocks, 1), MOST_BYTES_A_CYCLE)
    loading = (height / tiling.abreast + weights / tiling.stacked) * terms / rate
    results = height * width * (matmul.itemsize + matmul.varying_bytes)
    slices, ahead = terms // tiling.depth, max(tiling.stages - 1, 1)
    waiting = LOAD_LATENCY * slices / ahead if tiling.stages < slices * tiles else 0

    each = tiling.slabs * width / 2  # results for a thread
    scaling = each * count * (2 if matmul.block else cuts(matmul, tiling) * bool(tiling.parts))
    epilogue = each * matmul.instructions
    products = _busiest(tensor + CONTENTION * scaling * tiling.groups, loading, waiting)
    if tiling.parts:
        exposed = scaling * (tiling.parts == 1) / 2
        drains = count / unrolled(matmul, tiling) * (cuts(matmul, tiling) if tiling.parts == 1 else 1)
        products += exposed + WGMMA_LATENCY * drains / tiling.groups
    ending = epilogue * tiling.groups + results / rate + TILE_LATENCY
    tile = products + ending
    if tiling.teams > 1:
        arithmetic = sorted((products, epilogue))
        shared_unit = arithmetic[1] + CONTENTION * arithmetic[0]
        tile = _busiest(shared_unit, loading + results / rate, tile / tiling.teams)
    tile += EXCHANGE_LATENCY * tiling.slabs * shares_peaks(matmul, tiling)
    start = START + width * terms * tiling.resident * (tiling.shared > target.shared_memory // 2) / rate
    whole = (tile * tiles + start + ending * (tiling.teams > 1)) * ceil_div(blocks, target.multiprocessors)
    moved = matmul.rows * (matmul.terms + matmul.columns * (matmul.itemsize + matmul.varying_bytes))
    return _busiest(whole, moved / MEMORY_BYTES_A_CYCLE) * (1 - STASH_GAIN * tiling.stashed)


def _busiest(*limits: float) -> float:
    return float(sum(limit**SHARPNESS for limit in limits) ** (1 / SHARPNESS))
