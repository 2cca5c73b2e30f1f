"""Finds the depthwise convs, with their 1×1 neighbours, that `kernels/separable.cu` takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import Product
from runtime.gpu.cuda import depthwise, wgmma
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import View, channels_last, repacked, round_up

MOST_TILINGS = 5
MOST_CHANNELS = 384  # at 16 a warp, this leaves a thread 80 registers
ROWS = 2


@dataclass(frozen=True)
class _Tiling:
    out: int  # columns of a strip
    band: int  # rows of a block
    resident: int  # blocks on a multiprocessor


def offers(problems: Sequence[Problem], target: Target) -> Iterator[Offer | Refusal]:
    """Each of `problems` is read only by the next."""
    *before, middle, last = problems
    if not _is_small_depthwise(middle) or not all(map(_is_plain, (*before, last))):
        return
    if not all(map(_stays_in_registers, (*before, middle))):
        return
    for tiling in _tilings(middle, target)[:MOST_TILINGS]:
        name = f"separable {tiling.band}x{tiling.out}"
        yield Offer("cuda", name, partial(_launches, problems, tiling, target))


def _is_plain(problem: Problem) -> bool:
    return wgmma.is_pixelwise(problem) and problem.sources[0].shape[2:] == problem.result.shape[2:]


def _is_small_depthwise(problem: Problem) -> bool:
    if not isinstance(problem.step.head, Product) or not depthwise.is_depthwise(problem):
        return False
    head, (x, w) = problem.product, problem.sources
    assert head.slide
    return (
        (x.dtype, w.dtype, w.shape) == ("i8", "i8", (head.groups, 1, 3, 3))
        and w.is_constant
        and not (head.x_offset or any(head.w_offset))
        and head.slide.stride in ((1, 1), (2, 2))
        and head.slide.dilation == (1, 1)
        and all(pad in (0, 1) for pair in problem.pads() for pad in pair)
        and head.groups <= MOST_CHANNELS
        and 0 < upper(x.size) < 2**29 * head.groups
    )


def _stays_in_registers(problem: Problem) -> bool:
    is_bytes = problem.result.dtype == "i8" and not problem.step.integer
    return is_bytes and all(wgmma.in_2d(view).is_constant_row for view in problem.operands)


def _strips(middle: Problem, tiling: _Tiling) -> tuple[int, int]:
    return middle.result.shape[0], ceil_div(middle.result.shape[3], tiling.out)


def _blocks(middle: Problem, tiling: _Tiling) -> tuple[int, int]:
    """Sets of four strips, and the bands of each."""
    return ceil_div(math.prod(_strips(middle, tiling)), 4), ceil_div(middle.result.shape[2], tiling.band)


def _tilings(middle: Problem, target: Target) -> list[_Tiling]:
    _, channels, height, width = middle.tuned.each(middle.result.shape)
    warps = ceil_div(channels, 16)

    assert middle.product.slide
    stride = middle.product.slide.stride[0]

    def resident(out: int) -> int:
        """As many blocks as leave each thread the registers that its rows take."""
        return max(1, min(2048 // (50 + 13 * out * stride // 4), 20) // warps)

    def cost(tiling: _Tiling) -> float:
        """Pixels of the busiest multiprocessor, and more where it has few warps to hide latency."""
        blocks = ceil_div(middle.tuned(math.prod(_blocks(middle, tiling))), target.multiprocessors)
        together = min(blocks, tiling.resident)
        pixels = (blocks + 0.5 * (-blocks % together)) * (tiling.band + 2.5) * (tiling.out + 2)
        return pixels * (1 + 4 / (together * warps))

    outs = {round_up(ceil_div(width, ceil_div(width, most)), 2) for most in (8, 14)}
    bands = {round_up(ceil_div(height, count), ROWS) for count in (1, 2, 4, 7, 14, 28, height)}
    return sorted((_Tiling(o, band, resident(o)) for o in sorted(outs) for band in sorted(bands)), key=cost)


def _padded(w: View, rows: int, columns: int) -> View:
    """A 1×1 conv's weights as a matrix, with zeros up to a size."""

    def pack(values: np.ndarray) -> np.ndarray:
        return np.pad(values[:, :, 0, 0], ((0, rows - w.shape[0]), (0, columns - w.shape[1])))

    return repacked(w, "padded", (rows, columns), pack)


def _launches(problems: Sequence[Problem], tiling: _Tiling, target: Target) -> list[Launch]:
    *before, middle, last = problems
    assert middle.product.slide
    x, staging = problems[0].sources[0], list[Launch]()
    wide, filters, stride = middle.result.shape[1], last.result.shape[1], middle.product.slide.stride[0]
    pieces, warps, width = ceil_div(x.shape[1], 16), ceil_div(wide, 16), 16 if filters <= 16 else 32
    if before and pieces > 4:
        raise Unfit("the first conv's filters do not fit in registers")
    columns, depth = round_up(filters, width), round_up(wide, 32)
    outputs = wgmma.with_padding_stored(last.reshape_outputs(wgmma.in_2d))
    held = ROWS * stride * round_up(tiling.out * stride // 2 + 1, 4) * pieces * 128
    table = wgmma.table_bytes(wgmma.operand_bytes(outputs)[0], columns, width // 4)
    shared = 2 * held + 2 * depth * ROWS * tiling.out * 4 + columns * depth + table
    if shared > target.shared_memory:
        raise Unfit("its rows and weights do not fit in shared memory")

    def fragments(matrix: np.ndarray) -> np.ndarray:
        """As each lane reads them, in the order that makes its results adjacent channels."""
        return matrix.reshape(-1, 4, width // 16, 2, 2, depth // 32, 2, 4, 4).transpose(
            0, 5, 2, 1, 4, 7, 3, 6, 8
        )

    def words(taps: np.ndarray) -> np.ndarray:
        return np.pad(taps[:, 0], ((0, -wide % 16), (0, 0), (0, 1)))

    source = KernelSource("separable")
    matrix = _padded(last.sources[1], columns, depth)
    source.tensor("Weights", repacked(matrix, f"fragments {width}", [matrix.size], fragments))
    source.tensor("Taps", repacked(middle.sources[1], "words", [16 * warps * 12], words))
    for first in before:
        source.tensor("Filters", _padded(first.sources[1], 16 * warps, 16 * pieces))
    margins = ((0, 0), (0, -x.shape[1] % 16), (0, 0), (0, 0))
    source.tensor("X", wgmma.in_2d(arranged(x, channels_last(4), staging, margins)))
    ((top, _), (left, right)), blocks = middle.pads(), _blocks(middle, tiling)
    source.define(EXPANDS=bool(before), PIECES=pieces, WIDE_CHANNELS=wide, FILL=middle.product.x_fill)
    source.sizes(ImageH=x.shape[2], ImageW=x.shape[3], Strips=_strips(middle, tiling), Bands=blocks)
    source.define(PAD_H=top, PAD_W=left, PADS_RIGHT=bool(right))
    source.define(STRIDE=stride, ROWS=ROWS, OUT=tiling.out, BAND=tiling.band, RESIDENT=tiling.resident)
    source.define(WIDTH=width, CHANNELS=filters, STORED_CHANNELS=outputs.result.shape[3], SHARED=shared)
    source.sizes(Rows=outputs.result.shape[:3], Grid=outputs.result.shape[:3])
    expand = before[0] if before else middle.without_formula()
    source.formula(expand.reshape_outputs(wgmma.in_2d), "Expand", stored=False)
    source.formula(middle.reshape_outputs(wgmma.in_2d), "Depthwise", stored=False)
    source.formula(outputs)
    return [*staging, source.launch(math.prod(blocks), 32 * warps, shared)]
