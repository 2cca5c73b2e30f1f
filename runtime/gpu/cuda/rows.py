"""One kernel for adjacent steps that work row by row, such as a residual, a norm and a quantization."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opgraph.sizes import ceil_div
from opgraph.steps import BlockScales, Instruction, Norm, Rescale
from opgraph.steps.rows import RUN, SLOTS
from opgraph.types import FLOATS, SCALABLE
from runtime.gpu.cuda.norms import float_bits, power_of_two_from
from runtime.gpu.cuda.source import KernelSource, is_streamed
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Target
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import upper, varies
from runtime.gpu.problem.views import View, allocate, merged_axes, repacked

LONGEST_SPAN = 8
_MAX_CHUNKS, _MIN_LANES, _THREADS = 5, 8, 128
_FEW_THREADS = 512  # for each multiprocessor: with fewer, latency counts for more than instructions
_REGISTERS = 1 << 16  # of a multiprocessor
_OPERAND = allocate("", "f32", (2, RUN), (0, 1))  # stands for every operand of a formula


@dataclass(frozen=True)
class Tiling:
    """`lanes` threads share a row. If `eager`, constants are loaded while the kernel before still runs.

    `min_blocks` limits the registers. Unchecked, the assembler spends them on loading every constant early.
    """

    lanes: int
    threads: int
    eager: bool = False
    min_blocks: int = 1

    @property
    def name(self) -> str:
        return f"rows {self.lanes} lanes" + ", eager" * self.eager


def works_by_rows(problem: Problem) -> bool:
    operands = (view for view in problem.operands if view.dtype != "bool")
    head, views = problem.step.head, (*problem.sources, *operands, problem.result)
    if problem.step.integer or not all(view.dtype in (*FLOATS, *SCALABLE) for view in views):
        return False
    return (
        head is None
        or isinstance(head, BlockScales | Rescale)
        or (isinstance(head, Norm) and not head.groups)
    )


def offers(problems: Sequence[Problem], target: Target) -> Iterator[Offer]:
    if (
        all(map(works_by_rows, problems))
        and (axis := _row_axis(problems)) is not None
        and _is_whole(problems)
    ):
        tiling = _tiling(problems, axis, target)
        yield Offer("cuda", tiling.name, partial(rows, problems, axis, tiling))


def _full(problem: Problem) -> View:
    """A view with an element for each of the rows'."""
    return problem.sources[0] if problem.sources else problem.result


def _row_axis(problems: Sequence[Problem]) -> int | None:
    """The axis along which every head works, if there is a head, and one shape."""
    shape, heads = _full(problems[0]).shape, [problem.step.head for problem in problems]
    axes = {head.axis if isinstance(head, Norm) else len(shape) - 1 for head in heads if head}
    return axes.pop() if len(axes) == 1 and all(_full(p).shape == shape for p in problems) else None


def _is_whole(problems: Sequence[Problem]) -> bool:
    """Whether each step feeds a later one, and scales are both found and used here."""
    for index, problem in enumerate(problems):
        step, later = problem.step, [p.step for p in problems[index + 1 :]]
        if later and not any(step.result in other.reads for other in later):
            return False
        if isinstance(step.head, BlockScales) and (
            not later or step.formula or problem.result.dtype != "f32"
        ):
            return False
        if isinstance(step.head, Rescale):
            found = {p.step.result: p.step.head for p in problems[:index]}
            if found.get(step.sources[1]) != BlockScales(step.head.block):
                return False
    return True


def _tiling(problems: Sequence[Problem], axis: int, target: Target) -> Tiling:
    shape = _full(problems[0]).shape
    runs = upper(ceil_div(shape[axis], RUN))
    blocks = [head.block for p in problems if isinstance(head := p.step.head, BlockScales) and head.block]
    if runs > SLOTS:
        raise Unfit(f"registers hold rows of up to {SLOTS * RUN} elements")
    if any(block != power_of_two_from(block) or not RUN <= block <= 512 * RUN for block in blocks):
        raise Unfit(f"it takes blocks that are powers of two, from {RUN} to {512 * RUN}")
    is_wasteful = 0 < runs % _MIN_LANES <= _MIN_LANES // 2  # half of the lanes would idle in the last chunk
    fewest = max(min(power_of_two_from(runs), _MIN_LANES >> is_wasteful), max(blocks, default=0) // RUN)
    lanes = max(power_of_two_from(ceil_div(runs, _MAX_CHUNKS)), fewest)
    count = problems[0].tuned(math.prod(size for other, size in enumerate(shape) if other != axis))
    threads, registers = max(lanes, _THREADS), 16 * (max(ceil_div(runs, lanes), 2) + 1)
    if count * lanes < target.multiprocessors * _FEW_THREADS:
        return Tiling(lanes, threads, eager=True)
    return Tiling(lanes, threads, min_blocks=max(_REGISTERS // (threads * registers), 1))


def _check_memory(problems: Sequence[Problem]) -> None:
    """A thread sees only its own elements of what the span writes."""
    made = {problem.step.result: problem.result for problem in problems}
    read = [(n, v) for p in problems for n, v in zip(p.step.reads, (*p.sources, *p.operands), strict=True)]
    scales = {p.step.result for p in problems if p.step.head == BlockScales()}
    for name, view in read:
        if name in made and view != made[name] and name not in scales:
            raise Unfit("a step broadcasts the result of another")
        if name not in made and any(view.buffer is result.buffer for result in made.values()):
            raise Unfit("a step reads the result of another through a view")
    ports = {view for _, view in read if view.buffer.is_port}
    overwrites = any(problem.result.buffer.is_port and not problem.step.head for problem in problems)
    if overwrites and len(ports) > len({view.buffer for view in ports}):
        raise Unfit("an output may overwrite an input that is read in two ways")


def rows(problems: Sequence[Problem], axis: int, tiling: Tiling) -> list[Launch]:
    _check_memory(problems)
    writer = _Writer(problems, axis, tiling)
    for problem in problems:
        inside = sum(problem.step.result in other.step.reads for other in problems)
        writer.step(problem, stored=problem.uses > inside)
    return [writer.launch()]


def _without_exact_division(line: Instruction) -> Instruction:
    """The scales of f8 are powers of two, whose reciprocals give the same bits in a tenth of the time."""
    divisor = line.args[-1]
    if line.op != "div" or isinstance(divisor, str) or math.frexp(divisor)[0] != 0.5:
        return line
    return Instruction("mul", (line.args[0], 1 / divisor)) if 2.0**-126 <= divisor <= 2.0**126 else line


class _Writer:
    """Writes the function `steps` of rows.cu, whose lines come in four parts."""

    def __init__(self, problems: Sequence[Problem], axis: int, tiling: Tiling) -> None:
        first = _full(problems[0])
        self.source, self.tiling, self.width = KernelSource("rows"), tiling, first.shape[axis]
        self.chunks = ceil_div(upper(self.width), tiling.lanes * RUN)
        self.constants, self.loads, self.body, self.stores = (list[str]() for _ in range(4))
        self.names: dict[View | str, str] = {}  # of the views in memory, and of the steps' results

        order = [*(other for other in first.order if other != axis), axis]
        all_live = len({problem.live for problem in problems}) == 1 and order == sorted(order)
        self.source.live_rows(problems[0].live if all_live else None)
        every = (view for p in problems for view in (*p.sources, *p.operands, p.result, p.statistics))
        views = list(dict.fromkeys(filter(None, every)))
        turned = [view.permuted(order) for view in views]
        axes = merged_axes([view.strided(view.shape[:-1], view.strides[:-1]) for view in turned])
        self.rows = [size for size, _ in axes]
        self.in_rows = {
            view: view.strided([*self.rows, last.shape[-1]], [*(s[index] for _, s in axes), last.strides[-1]])
            for index, (view, last) in enumerate(zip(views, turned, strict=True))
        }

    def step(self, problem: Problem, *, stored: bool) -> None:
        step, head, index = problem.step, problem.step.head, len(self.body)
        read = list(map(self._value, step.reads, (*problem.sources, *problem.operands)))
        name = self.names[step.result] = f"result{index}"
        if isinstance(head, BlockScales):
            self.body.append(f"const auto {name} = row.template scales<{head.block}>({read[0]});")
            store = f"template store_scales<{head.block}>"
        else:
            if isinstance(head, Norm):
                s = f"template normalized<{int(head.centred)}>({read[0]}, {float_bits(head.eps)})"
            elif isinstance(head, Rescale):
                s = f"template rescaled<{int(head.divides)}>({read[0]}, {read[1]})"
            else:
                s = "no_head()"
            step = replace(step, formula=tuple(map(_without_exact_division, step.formula)))
            in_registers = replace(problem, step=step, operands=(_OPERAND,) * len(problem.operands))
            self.source.formula(in_registers, f"Formula{index}", stored=False, in_registers=_OPERAND)
            self.body.append(f"const auto s{index} = row.{s};")
            if problem.statistics:
                self.source.tensor(f"Statistics{index}", self.in_rows[problem.statistics])
                self.stores.append(f"row.store_statistics(Statistics{index}(), s{index});")
            arguments = ", ".join([f"Formula{index}()", f"s{index}", *read[len(step.sources) :]])
            self.body.append(f"const auto {name} = row.finish({arguments});")
            store = "store"
        if stored:
            self.source.tensor(f"Y{index}", self.in_rows[problem.result])
            self.stores.append(f"row.{store}(Y{index}(), {name});")

    def launch(self) -> Launch:
        source, tiling = self.source, self.tiling
        source.sizes(Rows=self.rows, Columns=self.width)
        source.define(LANES=tiling.lanes, CHUNKS=self.chunks, MIN_BLOCKS=tiling.min_blocks)
        lines = [*self.constants, "if (!row.start()) return;", *self.loads, *self.body, *self.stores]
        source.lines += [
            "template <class Row> DEVICE void steps(Row& row) {",
            *(f"    {n}" for n in lines),
            "}",
        ]
        return source.launch_threads(math.prod(self.rows) * tiling.lanes, tiling.threads)

    def _value(self, tensor: str, view: View) -> str:
        """Whatever differs from row to row is loaded at the start, so that those loads overlap."""
        if known := self.names.get(tensor) or self.names.get(view):
            return known
        index, rows = len(self.names), self.in_rows[view]
        value = f"ReadOnce<X{index}>()" if is_streamed(rows) else f"X{index}()"
        if rows.is_constant_row and rows.dtype == "f32" and rows.strides[-1] and not varies(self.width):
            value, rows = f"row.interleaved({value})", self._interleaved(rows)
        self.source.tensor(f"X{index}", rows)
        if self.tiling.eager or not self.in_rows[view].is_constant_row:
            part = self.constants if view.is_constant else self.loads
            part.append(f"const auto x{index} = row.load({value});")
            value = f"x{index}"
        self.names[view] = value
        return value

    def _interleaved(self, row: View) -> View:
        chunks, lanes = self.chunks, self.tiling.lanes

        def pack(values: np.ndarray) -> np.ndarray:
            padded = np.pad(values, (0, chunks * lanes * RUN - len(values)))
            return padded.reshape(chunks, lanes, 2, RUN // 2).swapaxes(1, 2)

        flat = row.strided(row.shape[-1:], row.strides[-1:])
        return repacked(flat, "interleaved", (chunks, 2, lanes, RUN // 2), pack)
