"""Depthwise convs for `kernels/depthwise_tiles.cu`, with the 1×1 conv before them and the sums after them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import Product
from runtime.gpu.cuda.depthwise import is_depthwise, is_small
from runtime.gpu.cuda.depthwise_tilings import Axis, Shape, Strip, Tiling, tilings
from runtime.gpu.cuda.functions import instruction_count
from runtime.gpu.cuda.runs import with_spare
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.cuda.wgmma import in_2d, with_padding_stored
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.varying import varies
from runtime.gpu.problem.views import View, allocate, channels_last, repacked, round_up, row_major

_MAX_TILINGS, _MAX_LONG_TILINGS = 2, 4
_LONG_CYCLES = 60_000  # of a layer that is worth more trials
_MAX_DILATION = 4  # beyond which a tile is mostly halo
_LOOKUP_INSTRUCTIONS = 4


def takes_all(problems: Sequence[Problem]) -> bool:
    *before, conv = problems
    return len(before) < 2 and _takes(conv) and all(_feeds(first, conv) for first in before)


def _takes(problem: Problem) -> bool:
    """Whether it is a depthwise conv of bytes in 1-D or 2-D, with one constant i8 filter a channel."""
    if not has_plain_weights(problem) or not is_depthwise(problem):
        return False
    (x, w), slide = problem.sources, problem.product.slide
    assert slide
    return (
        x.rank <= 4
        and max(slide.dilation) <= _MAX_DILATION
        and w.shape[0] == x.shape[1]
        and bool(x.size)
        and not varies(x.shape[1], *(before for before, _ in problem.pads()))
        and min(before for before, _ in problem.pads()) >= 0
        and all(view.is_constant or view.varies_by_row for view in map(in_2d, problem.operands))
    )


def _feeds(problem: Problem, conv: Problem) -> bool:
    """Whether it is a 1×1 conv that only `conv` reads, and that the kernel can run first."""
    if (
        problem.uses > 1
        or conv.sources[0] != problem.result
        or conv.step.reads.count(problem.step.result) > 1
    ):
        return False
    if not has_plain_weights(problem) or problem.product.form != "conv" or problem.product.groups > 1:
        return False
    x, w = problem.sources
    return (
        (x.dtype, problem.result.dtype) == ("i8", "i8")
        and not problem.step.integer
        and set(w.shape[2:]) == {1}
        and x.shape[2:] == problem.result.shape[2:]
        and not any(map(any, problem.pads()))
        and x.rank <= 4
        and all(in_2d(view).is_constant_row for view in problem.operands)
    )


def has_plain_weights(problem: Problem) -> bool:
    if not isinstance(head := problem.step.head, Product) or len(problem.sources) != 2:
        return False
    x, w = problem.sources
    is_centred = (x.dtype, head.x_offset) in (("i8", 0), ("u8", 128))
    return is_centred and w.is_constant and w.dtype == "i8" and not any(head.w_offset)


def offers(problems: Sequence[Problem], target: Target) -> Iterator[Offer]:
    if not takes_all(problems):
        return
    expand, conv = problems[0] if len(problems) > 1 else None, problems[-1]
    if may_be_squeezed(conv) and (expand or is_small(conv)):
        return
    for tiling in ranked(expand, conv, target):
        yield Offer("cuda", name(tiling), partial(launches, expand, conv, tiling, target))


def may_be_squeezed(conv: Problem) -> bool:
    """Where several steps read its bytes, the likely winner is a longer span with a squeeze-and-excite."""
    return conv.uses > 1 and conv.result.itemsize == 1 and not conv.result.buffer.is_port


def name(tiling: Tiling) -> str:
    return f"depthwise_tiles {tiling.name}"


def shape_of(conv: Problem) -> Shape:
    slide, (x, w), tuned = conv.product.slide, map(in_2d, conv.sources), conv.tuned
    assert slide
    sizes = (w.shape[1:3], slide.stride, slide.dilation)
    pads = (0, *(operator.index(before) for before, _ in conv.pads()))[-2:]
    down, across = map(
        Axis,
        *((1, *values)[-2:] for values in sizes),
        pads,
        *(tuned.each(view.shape[1:3]) for view in (x, in_2d(conv.result))),
    )
    shape = Shape(tuned(x.shape[0]), x.shape[3], down, across, conv.result.itemsize, _instructions(conv))
    return replace(shape, has_fixed_width=not varies(x.shape[2]))


def ranked(expand: Problem | None, conv: Problem, target: Target) -> list[Tiling]:
    shape = shape_of(conv)
    if expand:
        pieces = ceil_div(expand.sources[0].shape[1], 16)
        shape = replace(shape, pieces=pieces, expand_cost=_instructions(expand))
    found = tilings(shape, target)
    is_long = bool(found) and found[0].cycles(target) > _LONG_CYCLES
    return found[: _MAX_LONG_TILINGS if is_long else _MAX_TILINGS]


def _instructions(problem: Problem) -> int:
    """About how many it takes to make a stored result of a sum."""
    lines = problem.step.formula
    return 2 + instruction_count(lines) + _LOOKUP_INSTRUCTIONS * any(line.op == "lookup" for line in lines)


def _tiles(conv: Problem, tiling: Tiling) -> tuple[int, ...]:
    return tuple(map(ceil_div, in_2d(conv.result).shape, (tiling.images, *tiling.share, tiling.width)))


def sums_of(conv: Problem, tiling: Tiling) -> View:
    """Room for each block's sums, as [image, tile, channel]."""
    batch, channels = conv.result.shape[:2]
    shape = (batch, math.prod(_tiles(conv, tiling)[1:3]), channels)
    return allocate("sums", "i32", shape, row_major(3), ((0, 0), (0, 0), (0, -channels % 4)))


def launches(
    expand: Problem | None, conv: Problem, tiling: Tiling, target: Target, sums: View | None = None
) -> list[Launch]:
    x, staging, shape, strip = (expand or conv).sources[0], list[Launch](), tiling.shape, tiling.strip
    if expand:
        margins = tuple((0, -size % 16 * (axis == 1)) for axis, size in enumerate(x.shape))
        x = in_2d(arranged(x, channels_last(x.rank), staging, margins))
    else:
        x = with_spare(in_2d(arranged(x, channels_last(x.rank), staging, align=1)))
    outputs = with_padding_stored(conv.reshape_outputs(in_2d))
    padded, is_eager = round_up(shape.channels, tiling.width), tiling.is_eager(target)

    source = KernelSource("depthwise_tiles")
    source.tensor("X", x)
    source.tensor("Taps", taps := _taps(in_2d(conv.sources[1]), strip, padded))
    source.tensor("Filters", _filters(in_2d(expand.sources[1]), padded) if expand else taps)
    source.tensor("Sums", sums or outputs.result)
    source.define(X_SLOT=0, EXPANDS=bool(expand), SUMS=bool(sums), EAGER=is_eager)
    source.define(FILL=conv.product.x_fill - conv.product.x_offset)
    source.define(CHANNELS=shape.channels, READ_CHANNELS=x.shape[3], STORED_CHANNELS=outputs.result.shape[3])
    source.define(AT_ONCE=tiling.at_once(target), TURNS=tiling.turns, PREFETCHES=tiling.prefetches)
    source.define(PIECES=max(shape.pieces, 1), FILTER_TILES=tiling.filter_tiles)
    source.sizes(
        ImageH=x.shape[1], ImageW=x.shape[2], Out=outputs.result.shape[:3], Tiles=_tiles(conv, tiling)
    )
    for letter, axis in (("H", shape.down), ("W", shape.across)):
        numbers = {"TAPS": axis.taps, "STRIDE": axis.stride, "DILATION": axis.dilation, "PAD": axis.pad}
        source.define(**{f"{name}_{letter}": value for name, value in numbers.items()})
    source.define(ROWS=strip.rows, COLUMNS=strip.columns, RUN=strip.run, WORDS=strip.words, LOADS=strip.loads)
    source.define(LEAD=strip.lead, SKEW=strip.skew, TAPS_SKEW=strip.taps_skew)
    source.define(WIDTH=tiling.width, IMAGES=tiling.images, BANDS=tiling.bands, STRIPS=tiling.strips)
    source.define(HELD_ROWS=tiling.held[0], HELD_QUADS=tiling.held[1], PITCH=tiling.pitch)
    source.define(FIRST_QUAD=tiling.made.start, MADE_QUADS=len(tiling.made))
    source.define(
        IS_RAGGED=not tiling.has_whole_rows or shape.across.size % 4 > 0 or 4 * tiling.made.start < strip.lead
    )
    source.define(SHARED=tiling.shared, RESIDENT=1 if is_eager else tiling.resident(target))
    first = expand or replace(conv.without_formula(), step=replace(conv.step, formula=(), integer=False))
    source.formula(first.reshape_outputs(in_2d), "Expand", stored=False)
    source.formula(outputs)
    return [*staging, source.launch(math.prod(_tiles(conv, tiling)), 32 * tiling.warps, tiling.shared)]


def _taps(w: View, strip: Strip, channels: int) -> View:
    """[row, column, word, channel], each tap at the byte of the pixel that it meets."""
    shape = (w.shape[1], strip.columns, strip.words, channels)

    def pack(values: np.ndarray) -> np.ndarray:
        words = np.zeros((*shape, 4), np.int8)
        for column, tap in itertools.product(range(strip.columns), range(w.shape[2])):
            word, byte = divmod(strip.pixel(column, tap), 4)
            words[:, column, word, : w.shape[0], byte] = values[:, :, tap, 0].T
        return words.view(np.int32)

    return repacked(
        w, f"taps {strip.across.stride} {strip.across.dilation} {strip.taps_skew}", shape, pack, "i32"
    )


def quarters(pieces: int) -> list[np.ndarray]:
    """The words of a pixel, in the parts of 64, 32 and 16 bytes that four lanes share."""
    lengths = [16] * (pieces // 4) + [8] * (pieces % 4 // 2) + [4] * (pieces % 2)
    return np.split(np.arange(4 * pieces), np.cumsum(lengths)[:-1])


def _filters(w: View, filters: int) -> View:
    """[16 filters, piece, lane, 2]: words of filters 2g and 2g + 1, in the order that lanes read a pixel."""
    pieces = ceil_div(w.shape[3], 16)

    def pack(values: np.ndarray) -> np.ndarray:
        matrix = np.pad(values[:, 0, 0], ((0, filters - w.shape[0]), (0, -w.shape[3] % 16)))
        words = np.ascontiguousarray(matrix).view(np.int32).reshape(-1, 8, 2, 4 * pieces)
        order = np.concatenate([part.reshape(4, -1).T for part in quarters(pieces)])
        return words[..., order].transpose(0, 3, 1, 4, 2)

    return repacked(w, "quarters", (filters // 16, pieces, 32, 2), pack, "i32")
