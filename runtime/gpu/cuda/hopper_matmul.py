"""Launches of `kernels/hopper_matmul.cu`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opgraph.functions import SHORT_FORMS
from opgraph.sizes import ceil_div
from opgraph.steps import BlockScales, Instruction, Rescale
from opgraph.types import FLOATS
from runtime.gpu.cuda import matmul_tilings as tilings
from runtime.gpu.cuda import wgmma
from runtime.gpu.cuda.functions import instruction_count
from runtime.gpu.cuda.launch import TensorMap
from runtime.gpu.cuda.matmul_tilings import Matmul, Tiling
from runtime.gpu.cuda.products import matrices
from runtime.gpu.cuda.source import KernelSource, is_streamed, move_bytes
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.views import View, repacked, round_up, row_major

MOST_TILINGS = 5
LARGEST_BATCH = 1024
# In stored units: most of the 1/16 of its smallest step by which an f8 result may miss a tie.
HIDDEN_BY_F8 = 0.7 * 2.0**-13
HIDDEN_BY_TOLERANCE = 2.0**-21  # half of what any activation may be off by


@dataclass(frozen=True)
class Quantized:
    """Where a product's result goes as bytes, with a scale for each `block` columns."""

    block: int
    scales: View
    bytes: View


def is_matmul(problem: Problem, target: Target) -> bool:
    return wgmma.is_product(problem, target) and not problem.product.slide


def is_classifier(problem: Problem) -> bool:
    """A plain int8 matmul of one row a sample. It is a small part of any network, and runs as a 1×1 conv."""
    x, is_plain = problem.sources[0], not any(view.varies_by_row for view in problem.operands)
    few_rows = x.rank <= 2 and problem.tuned(math.prod(x.shape[:-1])) <= LARGEST_BATCH
    return x.dtype in ("i8", "u8") and is_plain and few_rows and not problem.product.block


def takes(problem: Problem, target: Target) -> bool:
    is_ours = is_matmul(problem, target) and not is_classifier(problem)
    return is_ours and any(isinstance(offer, Offer) for offer in offers(problem, target))


def quantized_by(product: Problem, scales: Problem, rescale: Problem) -> Quantized | None:
    """If the two steps after a product are a `dynamic_quantize` of its result, which nothing else reads."""
    head, made = scales.step.head, product.result
    if not isinstance(head, BlockScales) or rescale.step.head != Rescale(head.block, divides=True):
        return None
    if scales.sources != (made,) or rescale.sources != (made, scales.result) or product.uses != 2:
        return None
    if scales.step.formula or rescale.step.formula or product.sources[1].rank != 2:
        return None
    if made.dtype not in FLOATS or (scales.result.dtype, rescale.result.dtype) != ("f32", "i8"):
        return None
    return Quantized(head.block or made.shape[-1], scales.result, rescale.result)


def offers(problem: Problem, target: Target, quantized: Quantized | None = None) -> Iterator[Offer | Refusal]:
    """With `quantized`, the problem's own result is never stored."""
    try:
        wgmma.require_plain(problem)
        if problem.product.block % 32:
            raise Unfit("its blocks are no multiple of 32 terms")
        matmul = _described(problem := _with_short_form(matrices(problem)), quantized)
        if not (ranked := tilings.ranked(matmul, target)):
            raise Unfit("no tile has room for its blocks or its operands")
    except Unfit as unfit:
        yield Refusal("cuda", "hopper_matmul", str(unfit))
        return
    chosen = [tiling for tiling in ranked if problem.chosen.endswith(f" {tiling}")] if problem.chosen else []
    for tiling in chosen or ranked[:MOST_TILINGS]:
        yield Offer("cuda", f"hopper_matmul {tiling}", partial(_launches, problem, quantized, matmul, tiling))


def _with_short_form(problem: Problem) -> Problem:
    """With a shorter activation, if the step's tolerance allows. Plans keep the long one, for cuDNN."""
    lines, dtype, factor = list(problem.step.formula), problem.result.dtype, 1.0
    if problem.exact or dtype not in ("f8", "f16", "bf16") or not lines:
        return problem
    if lines[-1].op == "mul" and lines[-1].args[0] == f"v{len(lines) - 2}":
        if isinstance(constant := lines.pop().args[1], str) or abs(constant) < 2.0**-64:
            return problem
        factor = constant
    hidden = max(HIDDEN_BY_F8 / abs(factor) * (dtype == "f8"), HIDDEN_BY_TOLERANCE)
    for name, form in SHORT_FORMS.items():
        if f"{form.function}_f32" == lines[-1].op and form.error <= hidden:
            halved = Instruction("mul", (f"v{len(lines) - 1}", factor / 2))
            formula = (*lines[:-1], replace(lines[-1], op=name), halved)
            return replace(problem, step=replace(problem.step, formula=formula))
    return problem


def _described(problem: Problem, quantized: Quantized | None) -> Matmul:
    x, w = problem.sources[:2]
    # A row's scale takes one register, whatever the width.
    residuals = [view for view in problem.operands if view.varies_by_row and view.strides[-1]]
    return Matmul(
        rows=problem.tuned(math.prod(x.shape[:-1])),
        columns=w.shape[-2],
        terms=w.shape[-1] * w.itemsize,
        block=problem.product.block,
        longest=wgmma.WGMMAS[w.dtype].longest,
        quantized=quantized.block if quantized else 0,
        itemsize=1 if quantized else problem.result.itemsize,
        fixed_bytes=wgmma.operand_bytes(problem)[0],
        varying_bytes=sum(view.itemsize for view in residuals),
        row_values=sum(view.varies_by_row for view in problem.operands) - len(residuals),
        instructions=instruction_count(problem.step.formula)
        + len(problem.operands)
        + (5 if quantized else 2),
        stashable=len(residuals) == 1 and not quantized and _is_in_runs_like(residuals[0], problem.result),
    )


def _is_in_runs_like(residual: View, result: View) -> bool:
    """Whether each of its runs is 16 aligned bytes, where the result's are."""
    return residual.itemsize == result.itemsize and residual.strides[-1] == 1 and move_bytes(residual) == 16


def _as_matrix(view: View, staging: list[Launch], align: int) -> View:
    """[…, K] as [rows, K], with rows that start on multiples of `align` bytes."""
    shape = (math.prod(view.shape[:-1]), view.shape[-1])
    flat = view.reshaped(shape)
    if flat and view.dtype != "u8" and flat.strides[1] == 1 <= flat.strides[0] and flat.alignment(1) >= align:
        return flat
    margins = ((0, 0),) * (view.rank - 1) + ((0, -shape[1] % (align // view.itemsize)),)
    padded = arranged(view, row_major(view.rank), staging, margins, align=align, dense=True, signed=True)
    return padded.strided(shape, (padded.shape[-1], 1))


def _tensor_map(x: View, tiling: Tiling) -> TensorMap:
    """It ends where the terms do, so TMA gives zeros for any padding, which might hold NaN."""
    matrix = wgmma.matrix_map(wgmma.in_bytes(x), tiling.depth, tiling.height // tiling.abreast)
    assert matrix
    return matrix


def _packed_weights(w: View, matmul: Matmul, tiling: Tiling) -> View:
    """As [slice, column, depth], which tiles of any width can read, so that a range's programs share it.

    The last tile reads on past its slice, for columns that are never stored.
    """
    run, depth = tilings.run(matmul, tiling), tiling.depth
    columns, slack = round_up(matmul.columns, 4 * run), max(tilings.WIDTHS) * depth // w.itemsize
    terms = round_up(matmul.terms, matmul.block or depth) // w.itemsize

    def pack(weights: np.ndarray) -> np.ndarray:
        padded = np.zeros((matmul.columns, 1, terms), weights.dtype)
        padded[:, 0, : w.shape[-1]] = weights.reshape(w.shape[-2:])
        packed = wgmma.packed_filters(padded, columns, depth, run).view(weights.dtype)
        return np.concatenate([packed, np.zeros(slack, weights.dtype)])

    return repacked(w, f"slices {depth} {run}", [columns * terms + slack], pack)


def _launches(problem: Problem, quantized: Quantized | None, matmul: Matmul, tiling: Tiling) -> list[Launch]:
    staging: list[Launch] = []
    x, source = _as_matrix(problem.sources[0], staging, 16), KernelSource("hopper_matmul")
    source.tensor("Weights", _packed_weights(problem.sources[1], matmul, tiling))
    source.maps.append(_tensor_map(x, tiling))
    wgmma.declare_wgmma(source, tiling.width, dtype=x.dtype)
    source.lines.append(f"using Sum = {wgmma.WGMMAS[x.dtype].sum};")
    if matmul.block:
        source.tensor("Scales", _as_matrix(problem.sources[2], staging, 4))
    else:
        source.lines.append("using Scales = Weights;")
    _describe_tiling(source, matmul, tiling)
    _describe_outputs(source, problem, quantized, tiling.width, tilings.run(matmul, tiling))
    source.live_rows(problem.live)
    source.sizes(RowTiles=(rows := ceil_div(x.shape[0], tiling.height * tiling.stacked)))
    across = ceil_div(matmul.columns, tiling.width) * tiling.stacked
    threads = 160 if tiling.consumers == 1 else 128 * (tiling.consumers + 1)
    return [*staging, source.launch(rows * across, threads, tiling.shared, persistent=tiling.down * across)]


def _describe_tiling(source: KernelSource, matmul: Matmul, tiling: Tiling) -> None:
    cluster = tiling.abreast * tiling.stacked
    source.lines.append("#define CLUSTER_DIMS" + f" __cluster_dims__({cluster}, 1, 1)" * (cluster > 1))
    source.define(
        CHANNELS=matmul.columns,
        BLOCK_SCALES=bool(matmul.block),
        WIDTH=tiling.width,
        RUN=tilings.run(matmul, tiling),
        TEAMS=tiling.teams,
        GROUPS=tiling.groups,
        SLABS=tiling.slabs,
        ABREAST=tiling.abreast,
        STACKED=tiling.stacked,
        SHARE_PEAKS=tilings.shares_peaks(matmul, tiling),
        STAGGERED=tilings.is_staggered(matmul, tiling),
        RESIDENT=tiling.resident,
        DEPTH=tiling.depth,
        SPAN=tilings.span(matmul, tiling),
        STEPS=tilings.steps(matmul, tiling),
        LEAD=tilings.lead(matmul, tiling),
        RELAY=tiling.relay,
        RESTART=tilings.restart(tiling),
        STAGES=tiling.stages,
        STASHED=tiling.stashed,
        PARTS=tiling.parts,
        CUTS=tilings.cuts(matmul, tiling),
        UNROLLED=tilings.unrolled(matmul, tiling),
        EARLY_RUNS=tilings.early_runs(matmul, tiling),
        REGISTERS=wgmma.REGISTERS[tiling.consumers],
        SHARED=tiling.shared,
    )


def _describe_outputs(
    source: KernelSource, problem: Problem, quantized: Quantized | None, width: int, run: int
) -> None:
    written = [problem]
    if quantized:
        stored = (
            view.expanded(0, problem.result.rank - view.rank) for view in (quantized.bytes, quantized.scales)
        )
        written += [replace(problem, result=view, operands=()) for view in stored]
    written[bool(quantized)] = wgmma.with_padding_stored(written[bool(quantized)])
    outputs, *others = written = wgmma.with_merged_rows(written)
    source.sizes(Rows=outputs.result.shape[:-1], Grid=outputs.result.shape[:-1])
    source.define(STORED_CHANNELS=written[bool(quantized)].result.shape[-1])
    source.define(CONSTANT_OPERANDS=wgmma.has_constant_table(outputs.operands))
    types = {}
    for index, view in enumerate(outputs.operands):
        if is_streamed(view):
            source.tensor(f"Residual{index}", view)
            types[index] = f"ReadOnce<Residual{index}>"
    source.formula(outputs, stored=not quantized, types=types)
    if quantized:
        whole_row = quantized.block >= problem.result.shape[-1]
        source.define(QUANTIZED_RUNS=(width if whole_row else min(width, quantized.block)) // (4 * run))
        source.tensor("Bytes", others[0].result)
        source.tensor("Peaks", others[1].result)
    else:
        source.define(QUANTIZED_RUNS=0)
        source.lines += ["using Bytes = Weights;", "using Peaks = Weights;"]
