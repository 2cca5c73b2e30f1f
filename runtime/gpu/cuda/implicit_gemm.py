"""A conv or matmul as `kernels/hopper_conv.cu` sees it: rows of pixels, times columns of filters."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import wgmma
from runtime.gpu.cuda.products import matrices
from runtime.gpu.cuda.staging import arranged, is_arranged
from runtime.gpu.problem.candidates import Launch, Problem
from runtime.gpu.problem.transposed import OneProduct
from runtime.gpu.problem.varying import common_factor, varies
from runtime.gpu.problem.views import View, channels_last, in_3d, round_up, row_major

SECTOR = 32  # bytes, the least that L2 reads or writes


@dataclass(frozen=True)
class Conv:
    """A product on [N, D, H, W, bytes] and [K, D, H, W, C]. A matmul is a 1×1 conv of one long row."""

    staging: tuple[Launch, ...]
    x: View
    w: View
    outputs: Problem  # as [rows…, phases…, channels]
    positions: tuple[int, ...]
    axes: int = 1  # how many of D, H and W the problem has
    stride: tuple[int, ...] = (1, 1, 1)
    dilation: tuple[int, ...] = (1, 1, 1)
    pads: tuple[tuple[int, int], ...] = ((0, 0),) * 3  # with stored zeros, which TMA can make
    groups: int = 1
    span: int = 0  # with groups, the filters in a tile
    bounds: tuple[tuple[int, int], ...] = ()  # those of a `OneProduct`
    prologue: Problem | None = None  # with the rows of `outputs`
    pool: Problem | None = None  # a max pool of 2 × 2 after it

    @property
    def filters(self) -> int:
        return self.w.shape[0]

    @property
    def phases(self) -> tuple[int, ...]:
        return self.outputs.result.shape[4:-1] if self.bounds else ()

    @cached_property
    def operand_bytes(self) -> tuple[int, int]:
        return wgmma.operand_bytes(self.outputs)

    def channels_of(self, first: int) -> range:
        """The bytes of a pixel that the tile from filter `first` on reads. TMA starts at multiples of 16."""
        if self.groups == 1:
            return range(self.x.shape[4])
        filters, channels = self.filters // self.groups, self.w.shape[4]
        end = ceil_div(min(first + self.span, self.filters), filters)
        return range(first // filters * channels // 16 * 16, end * channels)

    @cached_property
    def channels(self) -> int:
        return max(
            len(self.channels_of(first)) for first in range(0, self.filters, self.span or self.filters)
        )

    @cached_property
    def reads_whole_sectors(self) -> bool:
        firsts = range(0, self.filters, self.span or self.filters)
        starts = (self.channels_of(first).start for first in firsts)
        return common_factor(SECTOR, self.x.offset, self.x.strides[3], *starts) == SECTOR

    @cached_property
    def depth(self) -> int:
        return 128 if 64 < self.channels <= 128 else wgmma.slice_depth(self.channels)

    @cached_property
    def slices(self) -> int:
        return ceil_div(self.channels, self.depth)

    @property
    def summed(self) -> int:
        """The bytes of a pixel that products cover. With a prologue a short last slice would save little."""
        return round_up(self.channels, self.depth if self.prologue else 32)

    @cached_property
    def taps(self) -> int:
        return math.prod(self.w.shape[1:4])

    @cached_property
    def reach(self) -> tuple[int, ...]:
        return tuple((taps - 1) * step for taps, step in zip(self.w.shape[1:4], self.dilation, strict=True))

    @cached_property
    def halo(self) -> int:
        """How many pixels of the flat image lie between a window's first and its last."""
        return self.reach[1] * self.x.shape[3] + self.reach[2]

    @cached_property
    def modes(self) -> list[str]:
        flat = max(self.stride) == 1 and not any(map(any, self.pads)) and wgmma.matrix_map(self.x, 32, 64)
        if flat and self.taps == 1 and not self.pool:
            return ["matrix"]
        overlaps = self.w.shape[2] > self.stride[1] or self.w.shape[3] > self.stride[2]
        halo = bool(flat) and self.w.shape[1] == 1 and not varies(self.halo)
        box = overlaps and self.axes > 1 and max(self.stride[1:]) <= 2
        return ["box"] * box if self.pool else ["halo"] * halo + ["box"] * box + ["im2col"]

    def tile_weights(self, weights: np.ndarray, width: int) -> np.ndarray:
        """[K, taps, C] with `width` filters for each tile, on the channels that the tile reads."""
        if self.groups == 1:
            return weights
        filters, channels = self.filters // self.groups, self.w.shape[4]
        tiles = np.zeros((ceil_div(self.filters, self.span), width, self.taps, self.channels), weights.dtype)
        for index, row in enumerate(weights):
            tile, column = divmod(index, self.span)
            start = index // filters * channels - self.channels_of(index - column).start
            tiles[tile, column, :, start : start + channels] = row
        return tiles.reshape(-1, *tiles.shape[2:])


def of_conv(problem: Problem, prologue: Problem | None = None) -> Conv:
    """A `prologue` stands between its own source and the conv."""
    head, (x, w), staging = problem.product, problem.sources, list[Launch]()
    assert head.slide
    x = prologue.sources[0] if prologue else x
    border, pads = problem.border_and_pads()
    order, padding = channels_last(x.rank), ((0, 0), (0, -x.shape[1] % (16 // x.itemsize)), *border)
    exact = ((0, 0), (0, 0), *border)  # TMA gives zeros past the last channel
    is_in_place = x.dtype != "u8" and is_arranged(x, order) and x.has_room(exact) and not x.has_room(padding)
    margins = exact if is_in_place and (x.fill == head.x_fill or not any(map(any, border))) else padding
    image = arranged(x, order, staging, margins, head.x_fill, signed=not prologue)
    outputs = problem.reshape_outputs(in_3d)
    stride, dilation = ((1, 1, *values)[-3:] for values in (head.slide.stride, head.slide.dilation))
    pads = ((0, 0), (0, 0), *pads)[-3:]
    conv = Conv(tuple(staging), wgmma.in_bytes(in_3d(image)), in_3d(w), outputs, outputs.result.shape[:4])
    conv = replace(conv, axes=x.rank - 2, stride=stride, dilation=dilation, pads=pads, groups=head.groups)
    return replace(conv, prologue=prologue and prologue.reshape_outputs(in_3d))


def of_phases(product: OneProduct) -> Conv:
    wgmma.require_constant_weights(product.conv)
    positions = product.outputs.result.shape[:4]
    return replace(of_conv(product.conv), outputs=product.outputs, positions=positions, bounds=product.bounds)


def of_matmul(problem: Problem) -> Conv:
    problem, staging = matrices(problem), list[Launch]()
    x, w = problem.sources
    rows, margins = math.prod(x.shape[:-1]), ((0, 0),) * (x.rank - 1) + ((0, -x.shape[-1] % 16),)
    dense = not x.reshaped((rows, x.shape[-1]))
    x = arranged(x, row_major(x.rank), staging, margins, dense=dense, signed=True)
    flat = x.reshaped((1, 1, 1, rows, x.shape[-1]))
    assert flat
    filters = w.strided(w.shape[-2:], w.strides[-2:]).expanded(1, 3)
    return Conv(tuple(staging), flat, filters, problem, (1, 1, 1, rows))


def with_spans(conv: Conv) -> list[Conv]:
    """The ways to share groups out among tiles: a part of one group each, whole groups, or whole sectors."""
    if conv.groups == 1:
        return [conv]
    filters = conv.filters // conv.groups
    parts = [span for span in range(32, 257, 8) if filters % span == 0]
    wholes = [span for span in range(24, 97, 8) if span % filters == 0 and filters < 64]
    sectors = [] if filters % SECTOR == 0 or SECTOR % filters == 0 else [32, 64, 128]
    spans = {min(span, round_up(conv.filters, 8)) for span in [*parts, *wholes, *sectors] or [32]}
    return [replace(conv, span=span) for span in sorted(spans)]
