"""How `kernels/depthwise_tiles.cu` may share out a conv, ranked by a model of its time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from opgraph.sizes import ceil_div
from runtime.gpu.problem.candidates import Target
from runtime.gpu.problem.views import round_up

_REGISTERS, _MAX_THREADS = 1 << 16, 2048  # of a multiprocessor
_MAX_TAP_REGISTERS, _MAX_FILTER_REGISTERS, _MAX_KEPT_REGISTERS = 120, 104, 32
_MAX_SHARED = 99 << 10  # larger tiles leave a block alone on its multiprocessor
_MAX_PREFETCHERS = 3
_WIDTHS = (16, 32, 48, 64, 80, 96, 128)
_SPARE_REGISTERS = 36  # of a thread, for addresses and the formula
# The model's constants are fitted to timings on an H100.
_SETUP_INSTRUCTIONS, _STRIP_INSTRUCTIONS = 220, 100  # of a warp
_LOAD_INSTRUCTIONS, _TURN_INSTRUCTIONS = 120, 65
_PIECE_INSTRUCTIONS, _PRODUCT_INSTRUCTIONS = 2, 1.27  # what tensor cores and dp4a count for
_UNEVEN_WARPS = 1.08  # the cost of a block whose warps do not divide among the four schedulers
_LONE_BLOCK = 0.2  # what its barriers cost a block that has a multiprocessor to itself
_BLOCK_CYCLES, _LATE_TAPS_CYCLES = 2600, 200  # that a block spends waiting for memory and at barriers
_LONE_WARP_CYCLES = 1.1  # for each instruction, where no other warp fills its stalls
_BYTES_PER_CYCLE = 23  # between one multiprocessor and L2
_RUN_BYTES = 38  # what a pixel's run of channels costs beyond its length


@dataclass(frozen=True)
class Axis:
    """The window along the height or the width, and the sizes there at which the program is tuned."""

    taps: int
    stride: int
    dilation: int
    pad: int
    size: int
    outputs: int

    def span(self, outputs: int) -> int:
        return (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Shape:
    """The 1×1 conv reads `pieces` × 16 bytes of a pixel. Costs are the instructions for one result."""

    batch: int
    channels: int
    down: Axis
    across: Axis
    result_bytes: int
    cost: int
    pieces: int = 0
    expand_cost: int = 0
    has_fixed_width: bool = True


@dataclass(frozen=True)
class Strip:
    """What one thread filters at a time: `run` channels of `rows` by `columns` outputs."""

    across: Axis
    rows: int
    columns: int
    run: int

    @cached_property
    def lead(self) -> int:
        """Pixels that are held before a tile's first, so that quads start where the image does."""
        return round_up(self.across.pad, 4)

    @cached_property
    def skew(self) -> int:
        return self.lead - self.across.pad

    @cached_property
    def taps_skew(self) -> int:
        return 0 if self.columns * self.across.stride % 4 else self.skew

    @cached_property
    def words(self) -> int:
        return ceil_div(self.taps_skew + self.across.span(self.columns), 4)

    @cached_property
    def loads(self) -> int:
        skew = max((self.skew + i * self.columns * self.across.stride) % 4 for i in range(4))
        return ceil_div(skew + self.across.span(self.columns), 4)

    def pixel(self, column: int, tap: int) -> int:
        return self.taps_skew + column * self.across.stride + tap * self.across.dilation

    @cached_property
    def products(self) -> int:
        """How many dp4a a row of the window takes, for all the columns of one channel."""
        taps = itertools.product(range(self.columns), range(self.across.taps))
        return len({(column, self.pixel(column, tap) // 4) for column, tap in taps})

    def instructions(self, shape: Shape) -> float:
        loading = shape.down.span(self.rows) * (self.loads + self.words * self.run * (not self.taps_skew))
        summing = self.run * shape.down.taps * self.products * _PRODUCT_INSTRUCTIONS
        return (
            _STRIP_INSTRUCTIONS + loading + self.rows * (summing + self.columns * (1 + self.run * shape.cost))
        )


@dataclass(frozen=True)
class Tiling:
    """A block's share: `width` channels of `images` images, and `bands` by `strips` strips of each.

    It takes `turns` such tiles, each below the last.
    """

    shape: Shape
    strip: Strip
    width: int
    images: int
    bands: int
    strips: int
    warps: int
    turns: int = 1

    @property
    def name(self) -> str:
        tile = "x".join(map(str, (self.images, *self.tile, self.width)))
        turns = ", twice" * (self.turns > 1)
        return f"{tile} by {self.strip.rows}x{self.strip.run}, {self.warps} warps{turns}"

    @cached_property
    def tile(self) -> tuple[int, int]:
        return self.bands * self.strip.rows, self.strips * self.strip.columns

    @cached_property
    def share(self) -> tuple[int, int]:
        """The outputs of all its turns."""
        return self.turns * self.tile[0], self.tile[1]

    @cached_property
    def counts_down(self) -> tuple[int, int]:
        """How many tiles, and how many blocks' shares, cover an image's height."""
        outputs = self.shape.down.outputs
        return ceil_div(outputs, self.tile[0]), ceil_div(outputs, self.share[0])

    @cached_property
    def held(self) -> tuple[int, int]:
        """The rows and quads of an image that shared memory holds."""
        last = (self.strips - 1) * self.strip.columns * self.shape.across.stride + self.strip.skew
        return self.shape.down.span(self.tile[0]), last // 4 + self.strip.loads

    @property
    def kept(self) -> int:
        """The held rows that the tile below holds too."""
        return self.held[0] - self.tile[0] * self.shape.down.stride

    @property
    def has_whole_rows(self) -> bool:
        return self.shape.has_fixed_width and self.tile[1] >= self.shape.across.outputs

    @cached_property
    def made(self) -> range:
        """The quads of a row that may lie in the image."""
        if not self.has_whole_rows:
            return range(self.held[1])
        first = min(self.strip.lead // 4, self.held[1] - 1)
        return range(first, min(ceil_div(self.strip.lead + self.shape.across.size, 4), self.held[1]))

    @property
    def pitch(self) -> int:
        """Words from quad to quad. The 1×1 conv stores four quads at once, which should be on other banks."""
        return self.width + 8 * bool(self.shape.pieces and self.width % 32 == 0)

    @cached_property
    def filter_tiles(self) -> int:
        """How many sets of 16 filters a warp keeps."""
        most = max(_filter_tiles(self.shape), 1)
        return max(n for n in range(1, most + 1) if self.width % (16 * n) == 0)

    @cached_property
    def shared(self) -> int:
        rows, quads = self.held
        return self.images * (rows * (quads * self.pitch * 4 + len(self.made) * 16) + self.width * 4) + 80

    @cached_property
    def blocks(self) -> int:
        shape = self.shape
        places = self.counts_down[1] * ceil_div(shape.across.outputs, self.share[1])
        return ceil_div(shape.batch, self.images) * places * ceil_div(shape.channels, self.width)

    @property
    def prefetches(self) -> bool:
        """Whether a block asks L2 for its pixels ahead, which only costs where many others read them too."""
        return not self.shape.pieces or self.shape.channels <= _MAX_PREFETCHERS * self.width

    def registers(self, *, eager: bool = False) -> int:
        strip, down = self.strip, self.shape.down
        under_way = min(strip.rows, ceil_div(down.span(1), down.stride))
        taps = strip.run * (down.taps * strip.products + 2)
        filtering = taps + strip.run * (under_way * strip.columns + strip.loads)
        filling = (
            self.filter_tiles * (2 * self.shape.pieces + 12) + 2 * self.shape.pieces
            if self.shape.pieces
            else 40
        )
        return round_up(max(filtering, filling + taps * eager) + _SPARE_REGISTERS, 8)

    def resident(self, target: Target) -> int:
        """Blocks on a multiprocessor, whose four parts each have a quarter of the registers."""
        warps = min(_REGISTERS // (128 * self.registers()) * 4, _MAX_THREADS // 32)
        return min(warps // self.warps, (target.shared_memory + 1024) // (self.shared + 1024), 16)

    def at_once(self, target: Target) -> int:
        """How many quads of 8 channels a thread has in flight, where the tile is loaded."""
        each = ceil_div(self.images * self.held[0] * len(self.made) * self.width, 256 * self.warps)
        most = 4 if self.is_eager(target) else (self.registers() - _SPARE_REGISTERS) // 9
        return ceil_div(each, ceil_div(each, most))

    def is_eager(self, target: Target) -> bool:
        """Whether the taps are loaded first of all, as registers are to spare where blocks are few."""
        room = min(_REGISTERS // (32 * round_up(self.warps, 4)) // 2, 255)
        return self.blocks <= 2 * target.multiprocessors and self.registers(eager=True) <= room

    def _quads(self) -> int:
        """How many a block makes in a turn, on average."""
        tiles, shares = self.counts_down
        rows = (self.shape.down.size + (shares - 1) * self.kept) / tiles
        return math.ceil(min(max(rows, 1), self.held[0]) * self.images * len(self.made))

    def _filling(self, quads: int) -> tuple[int, float, int]:
        """The turns that warps take to make the tile, the instructions of one, and the bytes read."""
        pieces, tiles = self.shape.pieces, self.filter_tiles
        if not pieces:
            return (
                ceil_div(quads * self.width, 256),
                _LOAD_INSTRUCTIONS,
                4 * quads * (self.width + _RUN_BYTES),
            )
        each = _TURN_INSTRUCTIONS + tiles * (8 * self.shape.expand_cost + _PIECE_INSTRUCTIONS * pieces)
        return ceil_div(quads, 4) * self.width // (16 * tiles), each, 16 * pieces * (4 * quads + self.width)

    def cycles(self, target: Target) -> float:
        shape, strip, threads, quads = self.shape, self.strip, 32 * self.warps, self._quads()
        fills, fill, moved = self._filling(quads)
        items, lanes = self.images * self.bands * self.strips, self.width // strip.run
        moved += items * strip.rows * strip.columns * (self.width * shape.result_bytes + _RUN_BYTES)
        filtering = strip.instructions(shape)
        setup = (
            _SETUP_INSTRUCTIONS + shape.down.taps * strip.products + (self.shared / 16 + 40 * quads) / threads
        )
        issued = self.warps * setup + fills * fill + ceil_div(items * lanes, 32) * filtering
        longest = setup + ceil_div(fills, self.warps) * fill + ceil_div(items, threads // lanes) * filtering
        waves, (tiles, shares) = self.blocks / target.multiprocessors, self.counts_down
        turns = (math.ceil(waves) if waves < 4 else waves + 0.5) * tiles / shares
        issuing = turns * issued / 4 * (_UNEVEN_WARPS if self.warps % 4 else 1)
        issuing *= 1 + _LONE_BLOCK / (resident := self.resident(target))
        latency = (
            _BLOCK_CYCLES + longest * _LONE_WARP_CYCLES + _LATE_TAPS_CYCLES * (not self.is_eager(target))
        )
        waiting = max(turns / resident, tiles / shares) * latency
        return math.hypot(issuing, turns * moved / _BYTES_PER_CYCLE, waiting)


def _filter_tiles(shape: Shape) -> int:
    """How many sets of 16 filters fit in registers, with their sums and operands and a quad's pixels."""
    return min((_MAX_FILTER_REGISTERS - 2 * shape.pieces) // (2 * shape.pieces + 12), 5)


def _strips(shape: Shape) -> Iterator[Strip]:
    height = shape.down.outputs
    for rows in sorted({ceil_div(height, ceil_div(height, most)) for most in (2, 4, 8)}):
        options = [
            Strip(shape.across, rows, columns, run) for columns, run in ((2, 4), (2, 2), (2, 1), (1, 1))
        ]
        registers = [strip.run * strip.products * shape.down.taps for strip in options]
        fitting = [
            s
            for s, count in zip(options, registers, strict=True)
            if count <= (40 if s.run == 4 else _MAX_TAP_REGISTERS)
        ]
        yield from fitting[: 2 if fitting and fitting[0].run == 4 else 1]


def _shares(count: int, most: tuple[int, ...]) -> list[int]:
    """The even shares of `count` that are no larger than each of `most`."""
    return sorted({ceil_div(count, ceil_div(count, each)) for each in most})


def _fitting(shape: Shape, target: Target) -> Iterator[Tiling]:
    widths = [w for w in _WIDTHS if round_up(shape.channels, w) <= round_up(shape.channels, 16) * 1.15]
    for strip, width in itertools.product(_strips(shape), widths):
        down, across = ceil_div(shape.down.outputs, strip.rows), ceil_div(shape.across.outputs, strip.columns)
        for bands, strips in itertools.product(_shares(down, (1, 2, 4, 8)), _shares(across, (4, 8, 16, 64))):
            counts = _shares(shape.batch, (1, 2, 4) if (bands, strips) == (down, across) else (1,))
            for images, warps in itertools.product(counts, (4, 6, 8)):
                tiling = Tiling(shape, strip, width, images, bands, strips, warps)
                is_even = not shape.pieces or warps % (width // (16 * tiling.filter_tiles)) == 0
                if is_even and tiling.shared <= _MAX_SHARED and tiling.resident(target):
                    yield tiling
                    yield from _twice(tiling, target)


def _twice(tiling: Tiling, target: Target) -> Iterator[Tiling]:
    """Two tiles to a block make their shared rows once. With more, the last wave is too uneven."""
    fits = 0 < tiling.kept * tiling.held[1] * tiling.pitch <= _MAX_KEPT_REGISTERS * 32 * tiling.warps
    has_more = tiling.tile[0] < tiling.shape.down.outputs
    if fits and has_more and (longer := replace(tiling, turns=2)).blocks >= 2 * target.multiprocessors:
        yield longer


@functools.lru_cache(maxsize=256)
def tilings(shape: Shape, target: Target) -> list[Tiling]:
    """The likely fastest first, and only the best of each width and strip."""
    if _filter_tiles(shape) < 1:
        return []
    best: dict[tuple[Strip, int], Tiling] = {}
    for tiling in sorted(_fitting(shape, target), key=lambda tiling: tiling.cycles(target)):
        best.setdefault((tiling.strip, tiling.width), tiling)
    return list(best.values())
