"""A step and its formula."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from opgraph.functions import FUNCTIONS
from opgraph.sizes import Natural, Symbolic
from opgraph.steps.head import Head

# Back ends may round these differently. Only plan files of version 1 hold them.
TRANSCENDENTAL = frozenset({"sigmoid", "tanh", "silu", "gelu", "gelu_tanh"})
# Each instruction's number of arguments. The float ones are single IEEE operations in f32, rounded to
# nearest even, or fixed sequences of those. `min` and `max` give NaN if either argument is NaN,
# and put 0 above -0.
INSTRUCTIONS = {
    "fma": 3,  # a * b + c, rounded once
    "add": 2,
    "sub": 2,
    "mul": 2,
    "div": 2,
    "min": 2,
    "max": 2,
    "sqrt": 1,
    "round": 1,  # half to even
    "floor": 1,
    "trunc": 1,
    "abs": 1,
    "equal": 2,  # 1 or 0, as the next two
    "less": 2,
    "less_equal": 2,
    "select": 3,  # b where a is not 0, else c
    "trunc_div": 2,  # of integers, toward 0; by 0 it gives 0
    "leaky_relu": 2,  # a * b where a < 0, else a
    "lookup": 1,  # `table[saturate(a, "i8") + 128]`
    **dict.fromkeys(FUNCTIONS, 1),
    **dict.fromkeys(sorted(TRANSCENDENTAL), 1),
}
INTEGER_INSTRUCTIONS = (
    "add",
    "sub",
    "mul",
    "min",
    "max",
    "abs",
    "equal",
    "less",
    "less_equal",
    "select",
    "trunc_div",
)


@dataclass(frozen=True)
class Instruction:
    """An argument is a number, "s" (the head's value), "a0"… (an operand) or "v0"… (an earlier result)."""

    op: str
    args: tuple[str | float, ...]
    table: tuple[int, ...] = ()  # for `lookup`, which ends a formula: 256 values of the result's 8-bit dtype

    def renamed(self, names: Mapping[str, str]) -> Instruction:
        """With other names for those of its arguments that are in `names`."""
        return replace(self, args=tuple(names.get(a, a) if isinstance(a, str) else a for a in self.args))


@dataclass(frozen=True)
class Operand:
    """A tensor that a formula reads. It gets `trailing` more axes of size 1, then broadcasts as in NumPy."""

    tensor: str
    trailing: Natural = 0


@dataclass(frozen=True)
class Step:
    """Computes the tensor `result`. A step whose head is a `Move` copies bytes, and has no formula.

    The value to store is the last instruction's; with none, `s`; with no head either, the first operand.
    If `integer`, values are i32, or i64 if it is `wide` too, and wrap; only `INTEGER_INSTRUCTIONS` occur; and
    the store keeps the low bits, or for bool whether the value is not 0. A bool is read as 0 or 1.
    Otherwise every value is first converted to f32, and the store is `types.saturate`.
    """

    result: str
    head: Head | None = None
    sources: tuple[str, ...] = ()
    operands: tuple[Operand, ...] = ()
    formula: tuple[Instruction, ...] = ()
    integer: bool = False
    nodes: tuple[str, ...] = ()  # the graph's nodes that were fused here, in order
    cut: str = ""  # why nothing more was fused
    wide: bool = False

    @property
    def kind(self) -> str:
        """The dtype of the formula's values."""
        return "f32" if not self.integer else "i64" if self.wide else "i32"

    def sized(self, value_of: Callable[[Symbolic], int]) -> Step:
        """With numbers for the named sizes that its head holds."""
        return replace(self, head=self.head.sized(value_of)) if self.head and self.head.size_names else self

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.sources, *(operand.tensor for operand in self.operands))

    @property
    def value(self) -> str:
        """The argument that names the value to store."""
        if self.formula:
            return f"v{len(self.formula) - 1}"
        return "s" if self.head else "a0"
