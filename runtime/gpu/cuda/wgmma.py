"""What the launchers of the Hopper kernels share: which products fit, weight packing and tensor maps."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opgraph.steps import Product
from runtime.gpu.cuda.launch import TensorMap
from runtime.gpu.cuda.source import KernelSource
from runtime.gpu.problem.candidates import Problem, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import lower, upper
from runtime.gpu.problem.views import View, channels_last, is_long, merged_axes, round_up

REGISTERS = {1: 232, 2: 232, 3: 160, 4: 112}  # for each thread, by the number of consumer warpgroups
WIDEST = {1: 256, 2: 256, 3: 192, 4: 128}  # one wgmma must fit the registers that a thread starts with
IM2COL_BITS = {1: 16, 2: 8, 3: 5}  # of each corner and each tap's offset, by the number of spatial axes


@dataclass(frozen=True)
class Wgmma:
    """The instruction for one dtype of operands, over 32 bytes of each row."""

    suffix: str
    sum: str  # the accumulators' type
    options: str = ""  # no negation, and no transposition
    # f8 terms are cut off 13 bits below the sum so far, so a long sum of one sign would lose several percent.
    longest: int = 0  # how many terms the tensor cores may sum before the kernel adds them up in f32


WGMMAS = {
    "i8": Wgmma("k32.s32.s8.s8", "int"),
    "f8": Wgmma("k32.f32.e4m3.e4m3", "float", ", 1, 1", longest=64),
    "f16": Wgmma("k16.f32.f16.f16", "float", ", 1, 1, 0, 0"),
    "bf16": Wgmma("k16.f32.bf16.bf16", "float", ", 1, 1, 0, 0"),
}


def is_product(problem: Problem, target: Target) -> bool:
    """A conv or matmul of a dtype that this GPU's wgmma takes. u8 is first made i8."""
    is_hopper = target.capability == 90
    return (
        is_hopper and isinstance(problem.step.head, Product) and problem.sources[0].dtype in (*WGMMAS, "u8")
    )


def is_byte_product(problem: Problem, target: Target) -> bool:
    return is_product(problem, target) and problem.sources[0].dtype in ("i8", "u8")


def require_plain(problem: Problem) -> None:
    require_constant_weights(problem)
    if problem.product.groups > 1 or (problem.sources[0].rank > 4 and problem.product.slide):
        raise Unfit("it takes matmuls, and convs of one group in 1-D or 2-D")


def require_constant_weights(problem: Problem) -> None:
    head, (x, w) = problem.product, problem.sources[:2]
    if head.form not in ("conv", "matmul", "linear"):
        raise Unfit("it takes matmuls and convs")
    if not w.is_constant or w.dtype not in WGMMAS or any(head.w_offset) or (w.rank > 2 and not head.slide):
        raise Unfit("it takes one constant matrix of weights, not u8 and with no zero point")
    if head.x_offset != 128 * (x.dtype == "u8"):
        raise Unfit("it cannot take x's zero point off the sum")
    if not x.size or upper(x.size) // x.shape[1 if head.slide else -1] >= 2**29:
        raise Unfit("x is empty, or has too many rows")


def is_pixelwise(problem: Problem) -> bool:
    """An int8 1×1 conv in 2-D with no padding, whose per-channel operands are constant."""
    if not isinstance(problem.step.head, Product):
        return False
    try:
        require_plain(problem)
    except Unfit:
        return False
    x, w = problem.sources[:2]
    if problem.product.form != "conv" or w.shape[2:] != (1, 1) or any(map(any, problem.pads())):
        return False
    return x.dtype == "i8" and has_constant_table(map(in_2d, problem.operands))


def varying(conv: Problem) -> list[View]:
    """The operands, as [N, H, W, C], that change from pixel to pixel."""
    return [view for view in map(in_2d, conv.operands) if view.varies_by_row]


def has_constant_table(operands: Iterable[View]) -> bool:
    """Whether those that vary along the last axis only may be read before the kernel's inputs are ready."""
    return all(view.is_constant or view.varies_by_row for view in operands)


def with_padding_stored(outputs: Problem) -> Problem:
    """Writing a result's padded channels too fills whole sectors, which memory then need not read first."""
    result = outputs.result
    padding = ((0, 0),) * (result.rank - 1) + ((0, -result.shape[-1] % 16),)
    has_room = result.has_room(padding) and not outputs.copies
    return replace(outputs, result=result.grown(padding)) if has_room else outputs


def in_2d(view: View) -> View:
    """An image as [N, H, W, C]."""
    return view.expanded(2, 4 - view.rank).permuted(channels_last(4))


def in_bytes(view: View) -> View:
    """The bytes of a view whose last axis is adjacent, as TMA counts them."""
    if (size := view.itemsize) == 1:
        return view
    shape, strides = (*view.shape[:-1], view.shape[-1] * size), (*(s * size for s in view.strides[:-1]), 1)
    return View(view.buffer, "u8", shape, strides, view.offset * size)


def slice_depth(channels: int) -> int:
    """How many bytes of channels a stage holds: one of the three widths that can be swizzled."""
    if channels <= 64:
        return 32 if channels <= 32 else 64
    return 128 if round_up(channels, 128) * 3 <= channels * 4 else 64


def run_for(width: int, itemsize: int = 1) -> int:
    """How many adjacent channels a thread holds in a tile of `width` columns: 16 bytes, if it can."""
    return math.gcd(width // 4, 16 // itemsize)


def declare_wgmma(source: KernelSource, width: int, from_registers: bool = False, dtype: str = "i8") -> None:
    """`sums (+)= a × bᵀ`, for 64 rows by `width` columns over 32 bytes. In `wgmma_u8`, only `a` is u8."""
    count = width // 2
    name, kind = ("wgmma_u8", Wgmma("k32.s32.u8.s8", "int")) if dtype == "u8" else ("wgmma", WGMMAS[dtype])
    a, a_type, a_operands, b = f"%{count}", "u64 a", '"l"(a)', count + 1
    if from_registers:
        a, a_type, b = (
            "{" + ", ".join(f"%{count + i}" for i in range(4)) + "}",
            "const u32 (&a)[4]",
            count + 4,
        )
        a_operands = ", ".join(f'"r"(a[{i}])' for i in range(4))
    sums = ", ".join(f"%{i}" for i in range(count))
    text = (
        f"{{ .reg .pred p; setp.ne.b32 p, %{b + 1}, 0; "
        f"wgmma.mma_async.sync.aligned.m64n{width}{kind.suffix} {{{sums}}}, {a}, %{b}, p{kind.options}; }}"
    )
    constraint = "r" if kind.sum == "int" else "f"
    outputs = ", ".join(f'"+{constraint}"(sums[{i}])' for i in range(count))
    source.lines.append(
        f"DEVICE void {name}({kind.sum} (&sums)[{count}], {a_type}, u64 b, int accumulate) "
        f'{{ asm volatile("{text}" : {outputs} : {a_operands}, "l"(b), "r"(accumulate)); }}'
    )


def packed_filters(weights: np.ndarray, width: int, depth: int, run: int = 0) -> np.ndarray:
    """[K, taps, C] as the blocks that shared memory holds: [column tile, slice, tap, width × depth], flat.

    Within a tile the filters are in the order of `kernels/tiles.cuh`, and each block is swizzled.
    `depth` counts bytes.
    """
    weights = np.ascontiguousarray(weights).view(np.int8)
    filters, taps, channels = weights.shape
    padded = np.zeros((round_up(filters, width), taps, round_up(channels, depth)), np.int8)
    padded[:filters, :, :channels] = weights
    run = run or run_for(width)
    columns = np.arange(width).reshape(-1, 4, run // 2, 2).swapaxes(1, 2).ravel()
    pieces = np.arange(width * depth // 16)
    pieces ^= pieces >> 3 & (depth // 16 - 1)
    blocks = padded.view("V16").reshape(-1, width, taps, padded.shape[2] // depth, depth // 16)
    chosen = blocks.transpose(0, 3, 2, 1, 4)[..., columns[pieces // (depth // 16)], pieces % (depth // 16)]
    return np.ascontiguousarray(chosen).view(np.int8).ravel()


def matrix_map(image: View, depth: int, rows: int) -> TensorMap | None:
    """[…, C] as a matrix, if its pixels are evenly spaced."""
    channels, pixels = image.shape[-1], merged_axes([image.strided(image.shape[:-1], image.strides[:-1])])
    count, (stride,) = pixels[0] if pixels else (1, (round_up(channels, 16),))
    return (
        TensorMap(image.strided((channels, count), (1, stride)), (depth, rows)) if len(pixels) < 2 else None
    )


def im2col_map(
    image: View,
    depth: int,
    rows: int,
    corners: tuple[Sequence[int], Sequence[int]],
    stride: Sequence[int],
    reach: Sequence[int] = (0,),
) -> TensorMap:
    """[N, spatial axes…, C] as windows, whose last taps lie `reach` pixels after their first."""
    limit = 2 ** (IM2COL_BITS[len(stride)] - 1)
    fits = all(-limit <= lower(value) <= upper(value) < limit for corner in corners for value in corner)
    if max(stride) > 8 or max(reach) >= 2 * limit or not fits:
        raise Unfit("the stride, padding or dilation is beyond TMA's limits")
    first, last = (tuple(corner[::-1]) for corner in corners)
    return TensorMap(_fastest_first(image), (depth, rows), (first, last), (1, *stride[::-1], 1))


def box_map(image: View, box: Sequence[int], steps: Sequence[int]) -> TensorMap:
    """[N, spatial axes…, C] in boxes. The box and the steps through it start with the channels."""
    return TensorMap(_fastest_first(image), tuple(box), steps=tuple(steps))


def _fastest_first(image: View) -> View:
    shape, strides = image.shape[::-1], [1]
    for axis in range(1, image.rank):  # the stride of an axis of size 1 must still be a multiple of 16
        least = round_up(strides[-1] * shape[axis - 1], 16)
        strides.append(image.strides[-1 - axis] if is_long(shape[axis]) else least)
    return image.strided(shape, strides)


def with_merged_rows(problems: Sequence[Problem]) -> list[Problem]:
    """Problems with results as [rows…, column], on the fewest row axes that suit all their views."""
    views = [view for problem in problems for view in (problem.result, *problem.copies, *problem.operands)]
    axes = merged_axes([view.strided(view.shape[:-1], view.strides[:-1]) for view in views])
    axes = axes or [(1, (0,) * len(views))]
    merged = {
        view: view.strided(
            (*(n for n, _ in axes), view.shape[-1]), (*(s[i] for _, s in axes), view.strides[-1])
        )
        for i, view in enumerate(views)
    }
    return [problem.reshape_outputs(merged.__getitem__) for problem in problems]


def operand_bytes(problem: Problem) -> tuple[int, int]:
    """Bytes for each result of the operands that vary only along the last axis, and of the others."""
    varying = sum(view.itemsize for view in problem.operands if view.varies_by_row)
    return sum(view.itemsize for view in problem.operands) - varying, varying


def table_bytes(fixed_bytes: int, width: int, run: int) -> int:
    """An upper bound on the size of a `FixedTable`."""
    return width // run * (round_up(fixed_bytes * run, 16) + 16)
