"""Offers and launches for `kernels/hopper_conv.cu`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import floordiv, itemgetter, mul

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import Pool
from runtime.gpu.cuda import conv_tilings, implicit_gemm, wgmma
from runtime.gpu.cuda.biased_bytes import on_biased
from runtime.gpu.cuda.conv_tilings import Tiling
from runtime.gpu.cuda.implicit_gemm import Conv
from runtime.gpu.cuda.launch import TensorMap
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem import transposed
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.views import View, in_3d, repacked

MOST_TILINGS = 6
MOST_WITH_A_PROLOGUE = 3  # DenseNet has sixty such layers, all unlike
HOPELESS = 1.5  # times the least estimate
MODES = ("matrix", "im2col", "halo", "box")


def can_pool(conv: Problem, pool: Problem) -> bool:
    """Whether `pool` is a max pool of whole 2 × 2 windows of the conv's bytes."""
    head, x = pool.step.head, conv.result
    if not isinstance(head, Pool) or head.kind != "max" or not head.slide or pool.sources[0] != x:
        return False
    window = (1, 2, 2)[5 - x.rank :]
    is_tiled = head.window == head.slide.stride == window and max(head.slide.dilation) == 1
    is_whole = pool.result.shape[2:] == tuple(map(floordiv, x.shape[2:], window))
    is_plain = not pool.step.formula and pool.result.dtype == x.dtype and x.dtype in ("i8", "u8")
    return (
        conv.product.form == "conv" and is_tiled and is_whole and is_plain and not any(map(any, pool.pads()))
    )


def offers(
    problem: Problem, target: Target, prologue: Problem | None = None, pool: Problem | None = None
) -> Iterator[Offer | Refusal]:
    """A `prologue` is from `problem/prologues.py`."""
    name = "pointwise + hopper_conv" if prologue else "pooled hopper_conv" if pool else "hopper_conv"
    try:
        conv = replace(_as_conv(problem, prologue), pool=pool)
    except Unfit as unfit:
        yield Refusal("cuda", name, str(unfit))
        return
    tilings = (tiling for each in implicit_gemm.with_spans(conv) for tiling in conv_tilings.tilings(each))
    wanted = (tiling for tiling in tilings if not problem.chosen or problem.chosen.endswith(f" {tiling}"))
    fitted = [fit for tiling in wanted if (fit := conv_tilings.with_stages(tiling, target))]
    for tiling in _likely_best(fitted, MOST_WITH_A_PROLOGUE if prologue else MOST_TILINGS, target):
        yield Offer("cuda", f"{name} {tiling}", partial(_launches, tiling))


def _likely_best(tilings: list[Tiling], most: int, target: Target) -> list[Tiling]:
    """The cost model is surer within a kind of tiling than across kinds, so one may not take every place."""
    timed = sorted(((conv_tilings.cycles(tiling, target), tiling) for tiling in tilings), key=itemgetter(0))
    ranked = [tiling for cycles, tiling in timed if cycles <= HOPELESS * timed[0][0]]
    kinds = [(tiling.mode, tiling.resident, tiling.conv.span) for tiling in ranked]
    late = [kinds[:index].count(kind) >= 2 * most // 3 for index, kind in enumerate(kinds)]
    return [ranked[index] for index in sorted(range(len(ranked)), key=late.__getitem__)[:most]]


def _as_conv(problem: Problem, prologue: Problem | None) -> Conv:
    head = problem.product
    if head.form == "conv_transpose":
        return implicit_gemm.of_phases(transposed.as_one_product(problem))
    wgmma.require_constant_weights(problem)
    if head.groups > 1 and problem.sources[0].itemsize > 1:  # a zero weight would not cancel another's NaN
        raise Unfit("it takes groups of 8-bit integers only")
    return implicit_gemm.of_conv(problem, prologue) if head.slide else implicit_gemm.of_matmul(problem)


def _tensor_map(tiling: Tiling) -> TensorMap:
    conv = tiling.conv
    if tiling.mode == "box":
        (height, width), stride = tiling.box, conv.stride[2]
        return wgmma.box_map(conv.x, (conv.depth, width * stride, height, 1, 1), (1, stride, 1, 1, 1))
    if tiling.mode != "im2col":
        matrix = wgmma.matrix_map(conv.x, conv.depth, tiling.copies[1])
        assert matrix
        return matrix
    own = slice(-conv.axes, None)
    first = [-before for before, _ in conv.pads[own]]
    last = [after - reach for (_, after), reach in zip(conv.pads[own], conv.reach[own], strict=True)]
    kept = (0, *range(4 - conv.axes, 5))
    image = conv.x.strided([conv.x.shape[a] for a in kept], [conv.x.strides[a] for a in kept])
    return wgmma.im2col_map(image, conv.depth, tiling.height, (first, last), conv.stride[own], conv.reach)


def _weights(tiling: Tiling) -> View:
    conv, width = tiling.conv, tiling.width
    size = tiling.columns * width * conv.taps * conv.slices * conv.depth // conv.w.itemsize

    def pack(weights: np.ndarray) -> np.ndarray:
        tiles = conv.tile_weights(weights.reshape(conv.filters, conv.taps, -1), width)
        return wgmma.packed_filters(tiles, width, conv.depth, tiling.run).view(weights.dtype)

    return repacked(conv.w, f"wgmma {width} {conv.depth} {conv.groups} {conv.span}", [size], pack)


def _launches(tiling: Tiling) -> list[Launch]:
    conv, consumers = tiling.conv, tiling.teams * tiling.groups
    steps = [wgmma.with_padding_stored(conv.outputs), *filter(None, [conv.prologue])]
    keeps_axes = tiling.mode in conv_tilings.WITH_HALOS or conv.phases
    outputs, *prologue = steps if keeps_axes else wgmma.with_merged_rows(steps)
    grid, rows = tiling.grid(conv.positions), outputs.result.shape[:-1]

    source = KernelSource("hopper_conv")
    source.tensor("Weights", _weights(tiling))
    source.maps.append(_tensor_map(tiling))
    wgmma.declare_wgmma(source, tiling.width, dtype=conv.w.dtype)
    source.lines.append(f"using Sum = {wgmma.WGMMAS[conv.w.dtype].sum};")
    _describe_tiling(source, tiling)
    _describe_conv(source, conv)
    source.define(STORED_CHANNELS=outputs.result.shape[-1])
    source.sizes(RowTiles=tiling.rows(grid), Rows=rows, Positions=grid)
    source.sizes(Grid=(*grid, *[1] * len(conv.phases)) if keeps_axes else rows)
    source.define(CONSTANT_OPERANDS=all(wgmma.has_constant_table(step.operands) for step in steps))
    varying = [view for step in prologue for view in step.operands if view.varies_by_row]
    by_image = [view.rank > 2 and not any(view.strides[1:-1]) for view in varying]
    source.define(PROLOGUE_BY_IMAGE=bool(by_image) and all(by_image))
    is_stored = not conv.pool or outputs.uses > 1
    pooled = (
        wgmma.with_padding_stored(conv.pool.reshape_outputs(in_3d)).result if conv.pool else outputs.result
    )
    source.tensor("Pooled", pooled)
    source.define(POOLS=bool(conv.pool), POOLED_CHANNELS=pooled.shape[-1], STORES_RESULT=is_stored)
    source.formula(outputs, stored=is_stored)
    idle = replace(outputs.without_formula(), result=replace(outputs.result, dtype="i8"))
    idle = replace(idle, step=replace(idle.step, integer=False, wide=False))
    biased = on_biased(prologue[0]) if prologue else None
    source.define(IS_BIASED=bool(biased))
    source.formula(biased or (prologue[0] if prologue else idle), "Prologue", stored=False)
    threads = 160 + 32 * bool(tiling.weight_stages) if consumers == 1 else 128 * (consumers + 1)
    blocks = tiling.rows(grid) * tiling.columns
    return [*conv.staging, source.launch(blocks, threads, tiling.shared, persistent=tiling.columns)]


def _describe_tiling(source: KernelSource, tiling: Tiling) -> None:
    conv = tiling.conv
    source.define(MODE=MODES.index(tiling.mode), RESIDENT=tiling.resident, SHARED=tiling.shared)
    source.define(TEAMS=tiling.teams, GROUPS=tiling.groups, SLABS=tiling.slabs, ACROSS=tiling.across)
    source.define(STAGES=tiling.stages, WEIGHT_STAGES=tiling.weight_stages)
    source.define(WIDTH=tiling.width, SPAN=tiling.span, RUN=tiling.run, DEPTH=conv.depth, SLICES=conv.slices)
    source.define(LAST_DEPTH=conv.summed - (conv.slices - 1) * conv.depth)
    source.define(REGISTERS=wgmma.REGISTERS[tiling.teams * tiling.groups])
    pitch = conv.x.shape[3] if tiling.mode == "halo" and conv.reach[1] else 0
    box = tiling.box if tiling.mode == "box" else (0, pitch)
    source.define(BOXES=tiling.copies[0], BOX_ROWS=tiling.copies[1], BOX_H=box[0], BOX_W=box[1])


def _describe_conv(source: KernelSource, conv: Conv) -> None:
    source.define(AXES=conv.axes, FILTERS=conv.filters, RESULT_CHANNELS=conv.outputs.result.shape[-1])
    # What a kernel does not use is 0, so that layers which differ only there share it.
    source.define(
        GROUP_FILTERS=conv.filters // conv.groups, GROUP_CHANNELS=conv.w.shape[4] * (conv.groups > 1)
    )
    source.define(PHASE_PITCH=ceil_div(conv.outputs.result.shape[-1], 16) * 16)
    source.define(HAS_PROLOGUE=bool(conv.prologue), CHANNELS=conv.w.shape[4] * bool(conv.prologue))
    source.lines.append(f"using Source = {conv.x.dtype if conv.prologue else 'i8'};")
    source.sizes(
        Phases=conv.phases, Shifts=[shift for shift, _ in conv.bounds], Ends=[end for _, end in conv.bounds]
    )
    covered = map(mul, conv.positions[1:], conv.phases)
    source.define(Clips=[int(n != end) for n, (_, end) in zip(covered, conv.bounds, strict=True)])
    for axis, letter in enumerate("DHW"):
        values = {
            "TAPS": conv.w.shape[1 + axis],
            "STRIDE": conv.stride[axis],
            "DILATION": conv.dilation[axis],
        }
        source.define(**{f"{key}_{letter}": value for key, value in values.items()})
        source.sizes(**{f"Pad{letter}": conv.pads[axis][0]})
