"""Attention: a baseline for any case, and fused kernels on tensor cores. None stores its scores."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import Attention
from opgraph.steps.attention import LEVELS
from runtime.gpu.cuda import wgmma
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.cuda.staging import arranged, zero_padded
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.packed_heads import PackedAttention
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import upper
from runtime.gpu.problem.views import View, constant, is_long, round_up, row_major

WIDEST_HEAD = 128
MOST_TILINGS = 4
MOST_INTEGER_KEYS = 65536  # beyond them, a sum of weights' bytes times values could pass i32
LONGEST_CHUNK = 1024  # a lane looks at the mask of each step
LONGEST_KEPT = 224  # keys whose scores fit in registers
OVERREAD = 2048  # bytes of shared memory that wgmma may read after the last key
TILE, STEP = 16, 32  # the queries and the keys that a warp scores at once


@dataclass(frozen=True)
class Tiling:
    """A block's `warps` each take `rounds` tiles of queries. Shared memory holds `chunk` keys.

    A multiprocessor has registers for `blocks`. An int8 warp that `keeps_scores` scores each key only once.
    A block prefetches for the sample that is `ahead` of its own by so many.
    """

    warps: int
    rounds: int
    chunk: int
    blocks: int
    keeps_scores: bool = False
    on_wgmma: bool = False
    ahead: int = 0

    def __str__(self) -> str:
        return f"{self.blocks}x{self.warps}x{self.rounds} of {self.chunk} keys{', kept' * self.keeps_scores}"


def by_head(problem: Problem) -> Problem:
    """With q, k, v and the result as [N, T, heads, channels], and any mask as [N, heads, Tq, Tk]."""
    heads = _head(problem).heads
    q, k, v = (view.split(2, heads) for view in problem.sources[:3])
    masks = (mask.broadcast((q.shape[0], heads, q.shape[1], k.shape[1])) for mask in _masks(problem))
    sources = (q, k, v, *(masks if _head(problem).masked else problem.sources[3:]))
    return replace(problem, sources=sources).reshape_outputs(lambda view: view.split(2, heads))


def plain(problem: Problem) -> list[Launch]:
    problem = by_head(problem)
    (batch, queries, heads, width), q = problem.result.shape, problem.sources[0]
    slots = min(ceil_div(width, 32), 4)
    work = (batch, heads, queries, ceil_div(width, 32 * slots))
    source = _source("attention", problem, launches := list[Launch]())
    source.sizes(Work=work)
    source.define(SLOTS=slots, RUN=math.gcd(q.shape[3], 16 // q.itemsize))
    return [*launches, source.launch_threads(math.prod(work) * 32, threads=128)]


def offers(problem: Problem, target: Target) -> Iterator[Offer | Refusal]:
    problem = by_head(problem)
    q, k, v = problem.sources[:3]
    name = _fused_kernel(q)
    if max(q.shape[3], v.shape[3]) > WIDEST_HEAD or not k.size:
        yield Refusal("cuda", name, f"it takes one key or more, in heads of up to {WIDEST_HEAD} channels")
    elif q.dtype == "i8" and upper(k.shape[1]) > MOST_INTEGER_KEYS:
        yield Refusal("cuda", name, f"its sums hold {MOST_INTEGER_KEYS:,} keys at most")
    else:
        for tiling in _tilings(problem, target):
            yield Offer("cuda", f"{_fused_kernel(q, tiling)} {tiling}", partial(fused, problem, tiling))


def fused(problem: Problem, tiling: Tiling) -> list[Launch]:
    """For a problem that is `by_head`."""
    launches: list[Launch] = []
    q, k, v = (_in_whole_units(view, launches) for view in problem.sources[:3])
    batch, queries, heads, _ = q.shape
    work = (batch, heads, ceil_div(queries, TILE * tiling.warps * tiling.rounds))
    k_pitch, v_pitch = _pitches(problem)
    shared = tiling.chunk * (k_pitch + v_pitch) + tiling.chunk // STEP * 4 + OVERREAD * tiling.on_wgmma
    problem = replace(problem, sources=(q, k, v, *problem.sources[3:]))
    source, joined = _source(_fused_kernel(q, tiling), problem, launches), _joined(problem)
    source.sizes(Work=work)
    source.define(ROUNDS=tiling.rounds, CHUNK=tiling.chunk, MOST_KEYS=upper(k.shape[1]))
    source.define(ALWAYS_RESIDENT=upper(k.shape[1]) <= tiling.chunk)
    source.define(K_PITCH=k_pitch, V_PITCH=v_pitch, V_CHANNELS=v.shape[3], V_BYTES=_value_bytes(v))
    source.define(MASK_BY_QUERY=any(map(_varies_by_query, _masks(problem))))
    source.define(BLOCKS=tiling.blocks, KEEPS_SCORES=tiling.keeps_scores, WGMMA=tiling.on_wgmma)
    source.define(AHEAD=tiling.ahead if joined else 0)
    source.lines.append(f"using Joined = {joined or 'K'};")
    if tiling.on_wgmma:
        for width in sorted({STEP, 4 * STEP, tiling.chunk if tiling.keeps_scores else STEP}):
            wgmma.declare_wgmma(source, width, from_registers=True)
        wgmma.declare_wgmma(source, _value_bytes(v), from_registers=True, dtype="u8")
    return [*launches, source.launch(math.prod(work), 32 * tiling.warps, shared)]


def _fused_kernel(q: View, tiling: Tiling | None = None) -> str:
    if tiling and tiling.on_wgmma:
        return "hopper_attention"
    return "attention_i8" if q.dtype == "i8" else "attention_float"


def _joined(problem: Problem) -> str | None:
    """Which of Q, K and V comes first, if they are the thirds of one tensor's rows."""
    views = dict(zip("QKV", problem.sources, strict=False))
    q, width = views["Q"], math.prod(views["Q"].shape[2:])
    if (
        q.strides[1] != 3 * width
        or len({(view.buffer, view.shape, view.strides) for view in views.values()}) > 1
    ):
        return None
    offsets = {view.offset for view in views.values()}
    return next(
        (n for n, view in views.items() if offsets == {view.offset + i * width for i in range(3)}), None
    )


def _in_whole_units(view: View, launches: list[Launch]) -> View:
    """With each head's channels adjacent, aligned and a multiple of 16 bytes. Any that are added are zero."""
    if spare := -view.shape[3] % (16 // view.itemsize):
        return zero_padded(view, row_major(4), launches, ((0, 0), (0, 0), (0, 0), (0, spare)))
    return (
        view if view.strides[3] == 1 and view.alignment(3) == 16 else arranged(view, row_major(4), launches)
    )


def _value_bytes(v: View) -> int:
    """Of a row of v in shared memory."""
    return round_up(v.shape[3] * v.itemsize, 16 if v.dtype == "i8" else 32)


def _pitches(problem: Problem) -> tuple[int, int]:
    _, k, v = problem.sources[:3]
    return round_up(k.shape[3] * k.itemsize, 32) | 16, _value_bytes(v) | 16


def _resident_warps(problem: Problem) -> int:
    """How many warps a multiprocessor has registers for, if none is to spill."""
    q, _, v = problem.sources[:3]
    sums = v.shape[3] if q.dtype == "i8" else v.shape[3] // 2 + 12
    registers = sums + q.shape[3] * q.itemsize // (4 if q.dtype == "f32" else 8) + 44
    return min(512 // round_up(registers, 8), 6) * 4


def _tilings(problem: Problem, target: Target) -> list[Tiling]:
    """The likely best first: a head's k and v are loaded as few times as still fills the GPU."""
    q, k = problem.sources[:2]
    batch, queries, heads, keys = problem.tuned.each((*q.shape[:3], k.shape[1]))
    tiles, resident = ceil_div(queries, TILE), _resident_warps(problem)
    busy = max(batch * heads * tiles // (target.multiprocessors * resident), 1)  # tiles for each warp

    def tiling(warps: int, blocks: int, rounds: int) -> Tiling:
        room = (target.shared_memory // blocks - 1024) // sum(_pitches(problem)) // STEP * STEP
        chunk = min(round_up(upper(k.shape[1]), STEP), max(room, STEP), LONGEST_CHUNK)
        rounds = min(rounds if keys <= chunk else 1, ceil_div(tiles, warps))
        return Tiling(warps, ceil_div(tiles, ceil_div(tiles, warps * rounds) * warps), chunk, blocks)

    useful = 1 << (max(tiles, keys // STEP) - 1).bit_length()  # a warp with no queries still loads keys
    few, many = min(useful, 4), min(useful, 8)
    if batch * heads * tiles <= target.multiprocessors * 8:
        return [*_keeping_scores(problem, tiling(4, 2, 1)), tiling(4, 2, 1), tiling(8, 1, 1)]
    found = [tiling(warps, max(resident // warps, 1), ceil_div(busy, 2)) for warps in (few, many)]
    found.sort(key=lambda each: (each.chunk < keys, -each.warps * (each.chunk < keys)))
    found = [*_keeping_scores(problem, found[0]), *found, tiling(few, max(resident // few, 1), 1)]
    if target.capability == 90 and q.dtype == "i8":
        best, is_wasteful = found[0], round_up(tiles, 4) > 1.25 * tiles  # wgmma takes four tiles at once
        has_room = best.chunk * sum(_pitches(problem)) + 2 * OVERREAD <= target.shared_memory
        if _hides_only_keys(problem) and has_room and upper(k.shape[1]) <= best.chunk and best.warps % 4 == 0:
            blocks = min(best.blocks, 16 // best.warps)  # it needs 128 registers
            found.insert(is_wasteful, replace(best, blocks=blocks, on_wgmma=True))
        # By half of the blocks that run at once.
        found = [replace(each, ahead=target.multiprocessors * each.blocks // (2 * heads)) for each in found]
        found = [each if each.warps * each.rounds >= tiles else replace(each, ahead=0) for each in found]
    return list(dict.fromkeys(found))[:MOST_TILINGS]


def _hides_only_keys(problem: Problem) -> bool:
    """Whether at most a mask of padding hides any integer score, and a very low one then gets no weight."""
    head, masks = _head(problem), _masks(problem)
    by_score = head.causal or any(mask.dtype != "bool" or _varies_by_query(mask) for mask in masks)
    return problem.sources[0].dtype == "i8" and not by_score and bool(head.rates.all())


def _keeping_scores(problem: Problem, tiling: Tiling) -> Iterator[Tiling]:
    """`tiling` with a row's scores in registers, if they fit."""
    _, k, v = problem.sources[:3]
    if _hides_only_keys(problem) and upper(k.shape[1]) <= tiling.chunk <= LONGEST_KEPT:
        registers = max(tiling.chunk // 2 + 24, tiling.chunk // 4 + v.shape[3]) + 28
        blocks = max(min(tiling.blocks, 512 // round_up(registers, 8) * 4 // tiling.warps), 1)
        yield replace(tiling, blocks=blocks, keeps_scores=True)


def _varies_by_query(mask: View) -> bool:
    return is_long(mask.unbroadcast().shape[2])


def _head(problem: Problem) -> Attention:
    assert isinstance(problem.step.head, Attention)
    return problem.step.head


def _masks(problem: Problem) -> tuple[View, ...]:
    return problem.sources[3:] * _head(problem).masked


def _as_one_sample(view: View, launches: list[Launch] | None = None) -> View:
    """Packed tokens, as [1, N * T, heads, channels]. With `launches`, they may be copied for that."""
    if joined := view.reshaped((1, view.shape[0] * view.shape[1], *view.shape[2:])):
        return joined
    if launches is None:
        raise Unfit("its packed rows do not lie evenly")
    return _as_one_sample(arranged(view, row_major(4), launches, dense=True))


def _source(kernel: str, problem: Problem, launches: list[Launch]) -> KernelSource:
    """What `attention.cuh` needs, for a problem that is `by_head`."""
    head, (q, k, v), masks = _head(problem), problem.sources[:3], _masks(problem)
    pairs = np.stack([np.broadcast_to(head.scales, head.heads), head.rates / LEVELS], 1).astype(np.float32)
    scales = constant(f"attention scales {pairs.tobytes().hex()}", "f32", pairs.shape, lambda: pairs)
    boolean = any(mask.dtype == "bool" for mask in masks)
    source = KernelSource(kernel)
    source.sizes(Samples=q.shape[0], Queries=q.shape[1], Keys=k.shape[1])
    packed_keys, packed_queries = isinstance(head, PackedAttention), getattr(head, "packed_queries", False)
    source.define(PACKED_KEYS=packed_keys, PACKED_QUERIES=packed_queries)
    if packed_keys:
        k, v = _as_one_sample(k, launches), _as_one_sample(v, launches)
    if packed_queries:
        q, problem = _as_one_sample(q, launches), problem.reshape_outputs(_as_one_sample)
    source.define(DEPTH=q.shape[3], WIDTH=problem.result.shape[3], CAUSAL=head.causal)
    source.define(BOOLEAN=boolean, ADDITIVE=head.masked and not boolean)
    # With no mask, any tensor gives the unused code a type to compile against.
    mask = replace(masks[0], dtype="u8") if boolean else masks[0] if masks else q
    for name, view in {"Q": q, "K": k, "V": v, "Mask": mask, "Scales": scales}.items():
        source.tensor(name, view)
    if packed_keys:
        source.tensor("Spans", problem.sources[3])
    else:
        source.lines.append("using Spans = Scales;")
    source.formula(problem)
    return source
