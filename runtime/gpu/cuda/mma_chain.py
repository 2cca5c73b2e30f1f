"""Tilings and launches for `kernels/mma_chain.cu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import chains, mma, wgmma
from runtime.gpu.cuda.chains import CHUNK, Chain
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.views import View, channels_last, constant, round_up

SLABS = (2, 1)  # of 16 pixels, that a warp may keep, the likely best first
WARPS = 4
MOST_WEIGHTS = 256  # to a middle channel: with more, a next conv is faster on its own
MOST_STAGES = 3


@dataclass(frozen=True)
class _Tiling:
    slabs: int
    ahead: int  # chunks of the residual in registers
    stages: int
    blocks: int  # on a multiprocessor at once


def offers(chain: Chain, target: Target) -> Iterator[Offer]:
    """None where too few pixels would leave the GPU idle, as a block has all of each pixel's filters."""
    pixels, chunks = chain.middle.tuned(chain.middle.result.size // chain.channels), chain.channels // CHUNK
    if chain.next and _terms(chain) + chain.next_width > MOST_WEIGHTS:
        return
    for slabs in SLABS:
        ahead = math.gcd(chunks, 2 if chain.residual_bytes else 1)
        registers = _registers(chain, slabs, ahead)
        rings = range(2, min(chunks + 1, MOST_STAGES) + 1)
        blocks, stages = max(
            (mma.resident_blocks(target, WARPS, registers, _shared(chain, n)), n) for n in rings
        )
        if blocks and pixels >= (WARPS * slabs if slabs > 1 else 1) * 16 * target.multiprocessors:
            name = f"mma_chain {16 * slabs} pixels a warp"
            yield Offer("cuda", name, partial(_launches, chain, _Tiling(slabs, ahead, stages, blocks)))


def _terms(chain: Chain) -> int:
    """Of the convs that read memory."""
    return sum(round_up(p.sources[0].shape[1], CHUNK) for p in (chain.side, chain.middle) if p)


def _registers(chain: Chain, slabs: int, ahead: int) -> int:
    residuals = 8 * ahead * max(chain.residual_bytes, bool(chain.side))
    return slabs * (_terms(chain) // 8 + CHUNK // 2 + chain.next_width // 2 + residuals + 4) + 36


def _shared(chain: Chain, stages: int) -> int:
    return stages * CHUNK * (_terms(chain) + chain.next_width) + chain.table_bytes + 32


def _image(conv: Problem, staging: list[Launch]) -> View:
    """The pixels that it reads, as [N, H, W, whole units]."""
    x, slide = conv.sources[0], conv.product.slide
    assert slide
    x = wgmma.in_2d(arranged(x, channels_last(4), staging, ((0, 0), (0, -x.shape[1] % 16), (0, 0), (0, 0))))
    strides = [stride * step for stride, step in zip(x.strides, (1, *slide.stride, 1), strict=True)]
    return x.strided((*wgmma.in_2d(conv.result).shape[:3], x.shape[3]), strides)


def _packed_weights(chain: Chain) -> View:
    def matrix(conv: Problem) -> np.ndarray:
        return chains.in_lane_order(conv.sources[1].array()[:, :, 0, 0])

    def pack() -> np.ndarray:
        chunks = chain.channels // CHUNK
        parts = [(np.split(matrix(conv), chunks), 16) for conv in (chain.side, chain.middle) if conv]
        if chain.next:
            padded = np.pad(matrix(chain.next), ((0, -chain.next.result.shape[1] % 32), (0, 0)))
            parts.append((np.split(padded, chunks, axis=1), wgmma.run_for(chain.next_width)))
        stages = (mma.fragments(each[i].copy(), run, 2).ravel() for i in range(chunks) for each, run in parts)
        return np.concatenate(list(stages)).view(np.int8)

    name = f"mma chain {[(p.sources[1].buffer.name, p.sources[1], p is chain.side) for p in chain.present]}"
    return constant(name, "i8", [chain.channels * (_terms(chain) + chain.next_width)], pack)


def _launches(chain: Chain, tiling: _Tiling) -> list[Launch]:
    staging, source = list[Launch](), KernelSource("mma_chain")
    images = [_image(conv, staging) for conv in (chain.middle, chain.side) if conv]
    read = [replace(chain.middle, result=image, operands=()) for image in images]
    outputs = wgmma.with_merged_rows([*map(chains.in_2d, chain.present), *read])
    x, side = outputs[len(chain.present)].result, outputs[-1].result
    source.tensor("Weights", _packed_weights(chain))
    source.tensor("X", x)
    source.tensor("SideX", side)
    source.define(X_CHANNELS=x.shape[-1], SIDE_CHANNELS=side.shape[-1] * bool(chain.side))
    source.define(SLABS=tiling.slabs, AHEAD=tiling.ahead, STAGES=tiling.stages, BLOCKS=tiling.blocks)
    source.define(SHARED=(shared := _shared(chain, tiling.stages)))
    chain.describe(source, outputs)
    tiles = ceil_div(math.prod(x.shape[:-1]), 16 * tiling.slabs * WARPS)
    return [*staging, source.launch(tiles, 32 * WARPS, shared)]
