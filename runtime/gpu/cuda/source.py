"""Specializes a kernel for one problem: writes its `problem.cuh`, and gathers its arguments.

No name from a graph reaches the source: only sizes, strides, dtypes and instruction names do.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opgraph.functions import FUNCTIONS
from opgraph.sizes import ceil_div
from opgraph.steps import Instruction
from runtime.gpu.cuda.compiler import Kernel
from runtime.gpu.cuda.functions import device_function
from runtime.gpu.cuda.launch import KernelLaunch, TensorMap
from runtime.gpu.problem.candidates import Problem
from runtime.gpu.problem.varying import common_factor, magnitude, upper, varies
from runtime.gpu.problem.views import View, constant, is_long

THREADS = 256
STREAMED_BYTES = 32 << 20


class KernelSource:
    def __init__(self, kernel: str) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.views: list[View] = []
        self.numbers: list[bytes] = []
        self.maps: list[TensorMap] = []
        self.arguments: list[int] = []  # the sizes that vary
        self.functions: set[str] = set()

    def define(self, **values: int | Sequence[int]) -> None:
        """Compile-time numbers, and `List`s of them."""
        for name, value in values.items():
            if isinstance(value, Sequence):
                self.lines.append(f"using {name} = List<{', '.join(str(operator.index(n)) for n in value)}>;")
            else:
                number = int(value)
                kind = "bool" if isinstance(value, bool) else "int" if abs(number) < 2**31 else "i64"
                self.lines.append(
                    f"constexpr {kind} {name} = {number if number > -(2**63) else '1ll << 63'};"
                )

    def sizes(self, **values: int | Sequence[int]) -> None:
        """Numbers that may vary, each as a `Size` or `Sizes`."""
        for name, value in values.items():
            if isinstance(value, Sequence):
                self.lines.append(f"using {name} = Sizes<{', '.join(map(self._code, value))}>;")
            else:
                self.lines.append(f"using {name} = Size<{self._code(value)}>;")

    def tensor(self, name: str, view: View, shifts: int = 0) -> None:
        """`shifts` divides any bytes that the kernel adds to its addresses, beyond the view's strides."""
        self.lines.append(f"using {name} = {self._tensor(view, shifts)};")

    def gathered(self, name: str, x: View, indices: View, size: int, stride: int) -> None:
        """A `Gathered`, which loads as a tensor does."""
        tensors = f"{self._tensor(x, stride * x.itemsize)}, {self._tensor(indices)}"
        self.lines.append(f"using {name} = Gathered<{tensors}, {self._code(size)}, {self._code(stride)}>;")

    def live_rows(self, live: View | None) -> None:
        """Defines `Live`, a `LiveRows` for `Problem.live`."""
        self.views += [live] if live else []
        self.lines.append(f"using Live = LiveRows<{len(self.views) - 1 if live else -1}>;")

    def function(self, instruction: str) -> None:
        """Defines `op_<instruction>`, once, if it is one of `opgraph.functions`."""
        if instruction in FUNCTIONS and instruction not in self.functions:
            self.functions.add(instruction)
            self.lines += device_function(instruction)

    def formula(
        self,
        problem: Problem,
        name: str = "Formula",
        stored: bool = True,
        in_registers: View | None = None,
        types: Mapping[int, str] | None = None,
        is_fixed: Callable[[View], bool] = lambda view: not view.varies_by_row,
    ) -> None:
        """A step's formula, on views whose axes are already in the kernel's order.

        Its numbers and tables are arguments, so that layers which differ only in their scales share a kernel.
        A result that is not `stored`, and an operand that is `in_registers`, take no memory. `types` names,
        by operand, the types that load those which lie in no view. `is_fixed` picks the `Fixed` operands.
        """
        step, value = problem.step, {"f32": "float", "i32": "int", "i64": "i64"}[problem.step.kind]
        sets: dict[str, list[str]] = {"fixed": [], "varying": []}
        names = {}
        for index, view in enumerate(problem.operands):
            group = "fixed" if is_fixed(view) else "varying"
            names[f"a{index}"] = f"{group}.template get<{len(sets[group])}, Value>(i)"
            names[f"b{index}"] = f"{group}.template biased<{len(sets[group])}>(i)"
            if types and index in types:
                sets[group].append(types[index])
            else:
                sets[group].append(_unstored(view) if view == in_registers else self._tensor(view))

        def argument(arg: str | float) -> str:
            if isinstance(arg, str):
                return names.get(arg, arg)
            if step.wide:
                self.numbers += [struct.pack("<I", int(arg) >> shift & 0xFFFFFFFF) for shift in (0, 32)]
                low, high = (f"args.numbers[{len(self.numbers) - back}].as_int" for back in (2, 1))
                return f"(i64)((u64){high} << 32 | (u32){low})"
            self.numbers.append(struct.pack("<i", int(arg)) if step.integer else struct.pack("<f", arg))
            return f"args.numbers[{len(self.numbers) - 1}].as_{value}"

        def call(line: Instruction) -> str:
            arguments = ", ".join(map(argument, line.args))
            if line.op == "offset_sum":  # adds an i32 operand to the head's sum, before that is converted
                return f"(Value)op_add((int)sum, {arguments.replace('Value', 'int')})"
            if line.op == "lookup":
                entry = "i8" if min(line.table) < 0 else "u8"
                return f"op_lookup<{entry}>(args.pointers[{self._table(line.table)}], {arguments})"
            return f"op_{line.op}({arguments})"

        last: str | float
        lines, last, table = step.formula, step.value, -1
        if lines and lines[-1].op == "lookup":  # the epilogue looks up whole words of bytes
            lines, last, table = lines[:-1], lines[-1].args[0], self._table(lines[-1].table)
        for line in lines:
            self.function(line.op)
        result = self._tensor(problem.result) if stored else _unstored(problem.result)
        if stored and problem.copies:
            result = f"Repeated<{', '.join([result, *map(self._tensor, problem.copies)])}>"
        self.lines += [
            f"struct {name} {{",
            f"    using Value = {value};",
            f"    using Y = {result};",
            f"    static constexpr int TABLE = {table};",
            f"    template <int N> using Fixed = Runs<{', '.join(['N', *sets['fixed']])}>;",
            f"    template <int N> using Varying = Runs<{', '.join(['N', *sets['varying']])}>;",
            "    template <class S, class F, class V>",
            "    static DEVICE Value apply(",
            "        const Args& args, S sum, const F& fixed, const V& varying, int i) {",
            "        const Value s = sum;",
            *(f"        const Value v{index} = {call(line)};" for index, line in enumerate(lines)),
            f"        return {argument(last)};",
            "    }",
            "};",
        ]

    def launch(
        self, blocks: int, threads: int = THREADS, shared: int = 0, largest: int = 0, *, persistent: int = 0
    ) -> KernelLaunch:
        """`largest` is any count that the kernel holds in an `Index`, beyond its threads and its offsets."""
        spans = [view.buffer.nbytes // view.itemsize for view in self.views]
        counts = (blocks * threads * (not persistent), largest, *spans, *self.arguments)
        wide = max(map(magnitude, counts)) >= 2**30  # half the range, to leave room for padding
        header = [
            '#include "values.cuh"',
            f"using Index = {'i64' if wide else 'int'};",
            f"constexpr int THREADS = {threads};",
            "struct Args {",
            *([f"    struct alignas(64) {{ u64 opaque[16]; }} maps[{len(self.maps)}];"] if self.maps else []),
            f"    void* pointers[{len(self.views)}];",
            "    int backward;",
            f"    union {{ float as_float; int as_int; }} numbers[{max(len(self.numbers), 1)}];",
            f"    struct {{ i64 value; u32 multiplier, shift; }} sizes[{max(len(self.arguments), 1)}];",
            "};",
            '#include "epilogue.cuh"',
        ]
        kernel = Kernel(self.kernel, "\n".join(header + self.lines) + "\n")
        numbers = b"".join(self.numbers) or bytes(4)
        views, maps, sizes = tuple(self.views), tuple(self.maps), tuple(self.arguments)
        return KernelLaunch(kernel, blocks, threads, shared, views, maps, numbers, sizes, persistent)

    def launch_threads(self, count: int, threads: int = THREADS, largest: int = 0) -> KernelLaunch:
        return self.launch(ceil_div(count, threads), threads, largest=largest)

    def _tensor(self, view: View, shifts: int = 0) -> str:
        self.views.append(view)
        alignment = common_factor(move_bytes(view), shifts)
        strides = (stride * is_long(size) for size, stride in zip(view.shape, view.strides, strict=True))
        return (
            f"Tensor<{view.dtype}, {len(self.views) - 1}, {alignment}, {', '.join(map(self._code, strides))}>"
        )

    def _table(self, entries: Sequence[int]) -> int:
        """The slot of a lookup's table, which the kernel indexes with an i8's bits."""
        table = np.roll(entries, 128).astype(np.uint8)
        self.views.append(constant(f"table {table.tobytes().hex()}", "u8", [256], lambda: table))
        return len(self.views) - 1

    def _code(self, size: int) -> str:
        if not varies(size):
            return str(size)
        if size not in self.arguments:
            self.arguments.append(size)
        return f"VARYING + {self.arguments.index(size)}"


def _unstored(view: View) -> str:
    return f"Tensor<{view.dtype}, 0, 1, 0>"


def move_bytes(view: View) -> int:
    """The widest move, up to 16 bytes, that is aligned on every row and never passes a row's end."""
    return common_factor(view.alignment(-1), view.shape[-1] * view.itemsize)


def run_of(*views: View) -> int:
    """How many elements of the last axis a thread takes: 16 bytes of the narrowest view, at most."""
    run = 16 // min(view.itemsize for view in views)
    return min(run, 1 << (upper(views[0].shape[-1]) - 1).bit_length())


def is_streamed(view: View) -> bool:
    """Whether a kernel reads each element just once, and there are too many for L2 to keep."""
    is_whole = view.strides[-1] == 1 and view == view.unbroadcast()
    return is_whole and upper(view.size) * view.itemsize >= STREAMED_BYTES
