"""Launches of `kernels/hopper_chain.cu`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import chains, wgmma
from runtime.gpu.cuda.chains import Chain
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Launch, Offer, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.views import constant, round_up

REGISTERS = {2: 255, 3: 168, 4: 128}


def offers(chain: Chain, target: Target) -> Iterator[Offer]:
    if not wgmma.matrix_map(wgmma.in_2d(chain.middle.sources[0]), 32, 64):
        return
    for teams in (4, 3, 2):
        for ahead in (4, 2, 1) if chain.residual_bytes else [1]:
            if chain.channels // 64 % ahead == 0 and _registers(chain, ahead) <= REGISTERS[teams]:
                name = f"hopper_chain {teams} warpgroups"
                yield Offer("cuda", name, partial(_launches, chain, teams, ahead, target))
                break


def _registers(chain: Chain, ahead: int) -> int:
    return 72 + chain.next_width // 2 + (32 if chain.side else 8 * ahead * chain.residual_bytes)


def _launches(chain: Chain, teams: int, ahead: int, target: Target) -> list[Launch]:
    side, middle, next = chain.side, chain.middle, chain.next
    channels, width = chain.channels, chain.next_width
    depths = {p: wgmma.slice_depth(p.sources[0].shape[1]) for p in (middle, side) if p}
    slices = {p: ceil_div(p.sources[0].shape[1], depth) for p, depth in depths.items()}
    stage = sum(64 * depths[p] * slices[p] for p in depths)
    size = channels // 64 * (stage + 64 * width)
    fixed, tiles = (
        round_up(size + chain.table_bytes + 1024, 1024),
        ceil_div(middle.result.size // channels, 64),
    )
    busiest = ceil_div(middle.tuned(tiles), target.multiprocessors * teams)
    stages = min((target.shared_memory - fixed) // (teams * stage), busiest, 4)
    if stages < 1:
        raise Unfit("the weights do not fit in shared memory")

    def pack() -> np.ndarray:
        parts = [
            wgmma.packed_filters(p.sources[1].array()[:, None, :, 0, 0], 64, d) for p, d in depths.items()
        ]
        if next:
            terms = chains.in_lane_order(next.sources[1].array()[:, :, 0, 0])
            parts.append(wgmma.packed_filters(terms.reshape(-1, 1, channels), width, 64))
        return np.concatenate(parts)

    source = KernelSource("hopper_chain")
    name = f"chain {[(p.sources[1].buffer.name, p.sources[1], p is side) for p in chain.present]}"
    source.tensor("Weights", constant(name, "i8", [size], pack))
    images = {problem: wgmma.in_2d(problem.sources[0]) for problem in depths}
    stride = side.product.slide.stride if side and side.product.slide else (1, 1)
    for problem, image in images.items():
        matrix = (
            wgmma.matrix_map(image, depths[problem], 64) if problem is middle or stride == (1, 1) else None
        )
        source.maps.append(matrix or wgmma.im2col_map(image, depths[problem], 64, ((0, 0), (0, 0)), stride))
    wgmma.declare_wgmma(source, 64)
    wgmma.declare_wgmma(source, width or 64, from_registers=True)
    shared = fixed + teams * stages * stage
    source.define(TEAMS=teams, STAGES=stages, AHEAD=ahead, SHARED=shared)
    source.sizes(RowTiles=tiles, Positions=wgmma.in_2d(middle.result).shape[:3])
    source.define(X_DEPTH=depths[middle], X_SLICES=slices[middle], STRIDE_H=stride[0], STRIDE_W=stride[1])
    source.define(SIDE_DEPTH=depths[side] if side else 32, SIDE_SLICES=slices[side] if side else 0)
    source.define(SIDE_IS_MATRIX=not source.maps[-1].corners)
    chain.describe(source, wgmma.with_merged_rows([*map(chains.in_2d, chain.present)]))
    return [source.launch(tiles, 128 * teams, shared, persistent=1)]
