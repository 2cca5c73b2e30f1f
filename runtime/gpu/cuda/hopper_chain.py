"""Finds the runs of 1×1 convs that `kernels/hopper_chain.cu` takes, and launches it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from runtime.gpu.cuda import wgmma
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import is_arranged
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.views import channels_last, constant, round_up

REGISTERS = {2: 255, 3: 168, 4: 128}


@dataclass(frozen=True)
class _Chain:
    side: Problem | None
    middle: Problem
    next: Problem | None


def offers(problems: Sequence[Problem], target: Target) -> Iterator[Offer | Refusal]:
    if not wgmma.is_byte_product(problems[0], target) or not all(map(wgmma.is_pixelwise, problems)):
        return
    if not all(is_arranged(problem.sources[0], channels_last(4)) for problem in problems):
        return
    first, second, *rest = problems
    chain = (
        _Chain(first, second, rest[0] if rest else None)
        if _is_side(first, second)
        else _Chain(None, first, second)
    )
    if (rest and not chain.side) or not _fits(chain):
        return
    for teams in (4, 3, 2):
        for ahead in [1] if chain.side or not wgmma.operand_bytes(_in_2d(chain.middle))[1] else (4, 2, 1):
            chunks = chain.middle.result.shape[1] // 64
            if chunks % ahead == 0 and _registers(chain, ahead) <= REGISTERS[teams]:
                name = f"hopper_chain {teams} warpgroups"
                yield Offer("cuda", name, partial(_launches, chain, teams, ahead, target))
                break


def _in_2d(problem: Problem) -> Problem:
    return problem.reshape_outputs(wgmma.in_2d)


def _is_side(side: Problem, middle: Problem) -> bool:
    is_residual = wgmma.varying(middle) == [wgmma.in_2d(side.result)] and side.result not in middle.sources
    return is_residual and side.uses == 1 and not wgmma.varying(side)


def _fits(chain: _Chain) -> bool:
    middle, next = chain.middle, chain.next
    x = middle.sources[0]
    if middle.result.shape[1] % 64 or x.shape[2:] != middle.result.shape[2:]:
        return False
    if not wgmma.matrix_map(wgmma.in_2d(x), 32, 64):
        return False
    if next is None:
        return True
    follows = next.sources[0] == middle.result and next.result.shape[2:] == middle.result.shape[2:]
    return follows and not wgmma.varying(next) and next.result.shape[1] <= 256


def _registers(chain: _Chain, ahead: int) -> int:
    later = round_up(chain.next.result.shape[1], 32) // 2 if chain.next else 0
    return 72 + later + (32 if chain.side else 8 * ahead * wgmma.operand_bytes(_in_2d(chain.middle))[1])


def _launches(chain: _Chain, teams: int, ahead: int, target: Target) -> list[Launch]:
    side, middle, next = chain.side, chain.middle, chain.next
    present = [problem for problem in (side, middle, next) if problem]
    outputs = dict(
        zip(present, wgmma.with_merged_rows([_in_2d(problem) for problem in present]), strict=True)
    )
    channels, width = middle.result.shape[1], round_up(next.result.shape[1], 32) if next else 0
    depths = {p: wgmma.slice_depth(p.sources[0].shape[1]) for p in (middle, side) if p}
    slices = {p: ceil_div(p.sources[0].shape[1], depth) for p, depth in depths.items()}
    stage = sum(64 * depths[p] * slices[p] for p in depths)
    size = channels // 64 * (stage + 64 * width)
    tables = sum(wgmma.table_bytes(wgmma.operand_bytes(outputs[p])[0], channels, 16) for p in depths)
    tables += (
        wgmma.table_bytes(wgmma.operand_bytes(outputs[next])[0], width, wgmma.run_for(width)) if next else 0
    )
    fixed, tiles = round_up(size + tables + 1024, 1024), ceil_div(middle.result.size // channels, 64)
    busiest = ceil_div(middle.tuned(tiles), target.multiprocessors * teams)
    stages = min((target.shared_memory - fixed) // (teams * stage), busiest, 4)
    if stages < 1:
        raise Unfit("the weights do not fit in shared memory")

    def pack() -> np.ndarray:
        parts = [
            wgmma.packed_filters(p.sources[1].array()[:, None, :, 0, 0], 64, d) for p, d in depths.items()
        ]
        if next:
            # Of each 64 channels, lane t holds 16t + 4i + b, which wgmma takes to be term 16i + 4t + b.
            terms = next.sources[1].array()[:, :, 0, 0].reshape(-1, channels // 64, 4, 4, 4).swapaxes(2, 3)
            parts.append(wgmma.packed_filters(terms.reshape(-1, 1, channels), width, 64))
        return np.concatenate(parts)

    source = KernelSource("hopper_chain")
    name = f"chain {[(p.sources[1].buffer.name, p.sources[1], p is side) for p in present]}"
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
    shared, rows = fixed + teams * stages * stage, outputs[middle].result.shape[:-1]
    stores_middle = middle.uses > bool(next)
    source.define(TEAMS=teams, STAGES=stages, AHEAD=ahead, SHARED=shared, CHANNELS=channels)
    source.sizes(RowTiles=tiles, Rows=rows, Grid=rows, Positions=wgmma.in_2d(middle.result).shape[:3])
    source.define(STORES_MIDDLE=stores_middle)
    source.define(X_DEPTH=depths[middle], X_SLICES=slices[middle], STRIDE_H=stride[0], STRIDE_W=stride[1])
    source.define(SIDE_DEPTH=depths[side] if side else 32, SIDE_SLICES=slices[side] if side else 0)
    source.define(SIDE_IS_MATRIX=not source.maps[-1].corners, NEXT_WIDTH=width, NEXT_RUN=wgmma.run_for(width))
    source.define(NEXT_CHANNELS=next.result.shape[1] if next else 0)
    main = outputs[middle]
    source.formula(main, stored=stores_middle, in_registers=outputs[side].result if side else None)
    idle = main.without_formula()
    source.formula(outputs[side] if side else idle, "Side", stored=False)
    source.formula(outputs[next] if next else idle, "Next", stored=bool(next))
    return [source.launch(tiles, 128 * teams, shared, persistent=1)]
