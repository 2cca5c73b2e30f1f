"""Writes a step's formula. The op table's `formula` functions call these writers.

Scales, biases and clamps are not written as they come. They gather in float64 as one `Real`, which becomes
instructions only when something needs its value. That is how conv, batch norm, bias, a residual, relu and
requantize end as two fused multiply-adds and a clamp.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from opgraph.steps import Instruction, Operand
from opgraph.types import INTEGERS, LIMITS, saturate


@dataclass(frozen=True)
class Real:
    """`clamp(Σ factor * term + constant, low, high)`. A term is a formula's argument; arrays broadcast."""

    terms: dict[str, np.ndarray] = field(default_factory=dict)
    constant: np.ndarray = field(default_factory=lambda: np.zeros(()))
    low: np.ndarray | None = None
    high: np.ndarray | None = None

    @property
    def is_clamped(self) -> bool:
        return self.low is not None or self.high is not None


@dataclass(frozen=True)
class Whole:
    """A stored integer value, and the one that stands for zero. Either is an argument or a constant."""

    value: str | np.ndarray
    zero_point: np.ndarray = field(default_factory=lambda: np.zeros(()))


class Writer:
    """Collects instructions and operands. `keep(array, role)` stores a constant and gives its name."""

    dtype: type[np.generic]

    def __init__(self, keep: Callable[[np.ndarray, str], str]) -> None:
        self.keep = keep
        self.instructions: list[Instruction] = []
        self.operands: list[Operand] = []

    def operand(self, tensor: str, trailing: int = 0) -> str:
        if (operand := Operand(tensor, trailing)) not in self.operands:
            self.operands.append(operand)
        return f"a{self.operands.index(operand)}"

    def argument(self, value: str | np.ndarray, role: str = "c") -> str | float:
        """A constant as a number if it is the same everywhere, or else as an operand."""
        if isinstance(value, str):
            return value
        array = np.asarray(value).astype(self.dtype)
        if not array.size or (array == array.flat[0]).all():
            return array.flat[0].item() if array.size else 0
        return self.operand(self.keep(array, role))

    def emit(self, op: str, *args: str | float) -> str:
        self.instructions.append(Instruction(op, args))
        return f"v{len(self.instructions) - 1}"

    def end_with(self, value: str | float, has_head: bool) -> None:
        """Makes `value` the one that the step stores."""
        stored = f"v{len(self.instructions) - 1}" if self.instructions else "s" if has_head else "a0"
        if value != stored:
            self.emit("mul", value, self.argument(np.ones(())))


class IntegerWriter(Writer):
    """For steps that are exact in i32. It has only the ops that keep integers."""

    dtype = np.int32

    def number(self, value: float | np.ndarray) -> Whole:
        return Whole(np.asarray(value))

    def add(self, a: Whole, b: Whole) -> Whole:
        return self._apply("add", a.value, b.value)

    def sub(self, a: Whole, b: Whole) -> Whole:
        return self._apply("sub", a.value, b.value)

    def mul(self, a: Whole, b: Whole) -> Whole:
        return self._apply("mul", a.value, b.value)

    def relu(self, x: Whole) -> Whole:
        return replace(x, value=self._apply("max", x.value, x.zero_point).value)

    def _apply(self, op: str, *args: str | np.ndarray) -> Whole:
        return Whole(self.emit(op, *map(self.argument, args)))


class RealWriter(Writer):
    dtype = np.float32

    def number(self, value: float | np.ndarray) -> Real:
        return Real({}, np.asarray(value, np.float64))

    def stored(self, argument: str, scale: np.ndarray, zero_point: np.ndarray, fold: bool) -> Real:
        """The real value of a stored one. Unless `fold`, the zero point comes off first, which is exact."""
        if fold or not zero_point.any():
            return Real({argument: scale}, np.asarray(0.0 - zero_point * scale))
        return Real({self.emit("sub", argument, self.argument(zero_point, "zero")): scale})

    def add(self, a: Real, b: Real) -> Real:
        if not a.terms and b.terms:
            a, b = b, a
        if not b.terms and np.isfinite(b.constant).all():
            low, high = (None if bound is None else bound + b.constant for bound in (a.low, a.high))
            return Real(a.terms, a.constant + b.constant, low, high)
        a, b = (self.settle(x) if x.is_clamped else x for x in (a, b))
        terms = {term: a.terms.get(term, 0) + b.terms.get(term, 0) for term in (*a.terms, *b.terms)}
        return Real({term: np.asarray(factor) for term, factor in terms.items()}, a.constant + b.constant)

    def sub(self, a: Real, b: Real) -> Real:
        return self.add(a, self.mul(b, self.number(-1)))

    def mul(self, a: Real, b: Real) -> Real:
        if not a.terms and b.terms:
            a, b = b, a
        if b.terms or not np.isfinite(b.constant).all():
            return self.apply("mul", a, b)
        if a.is_clamped and not (b.constant > 0).all():
            a = self.settle(a)
        low, high = (None if bound is None else bound * b.constant for bound in (a.low, a.high))
        return Real(
            {t: factor * b.constant for t, factor in a.terms.items()}, a.constant * b.constant, low, high
        )

    def div(self, a: Real, b: Real) -> Real:
        if b.terms or not (np.abs(b.constant) > 1e-30).all():
            return self.apply("div", a, b)
        return self.mul(a, self.number(1 / b.constant))

    def sqrt(self, x: Real) -> Real:
        return self.apply("sqrt", x) if x.terms else self.number(np.sqrt(x.constant))

    def maximum(self, a: Real, b: Real) -> Real:
        if bool(a.terms) == bool(b.terms):
            return self.apply("max", a, b)
        x, bound = (a, b.constant) if a.terms else (b, a.constant)
        low = bound if x.low is None else np.maximum(x.low, bound)
        return replace(x, low=low, high=None if x.high is None else np.maximum(x.high, bound))

    def minimum(self, a: Real, b: Real) -> Real:
        if bool(a.terms) == bool(b.terms):
            return self.apply("min", a, b)
        x, bound = (a, b.constant) if a.terms else (b, a.constant)
        return replace(x, high=bound if x.high is None else np.minimum(x.high, bound))

    def relu(self, x: Real) -> Real:
        return self.maximum(x, self.number(0))

    def apply(self, op: str, *args: Real) -> Real:
        """One instruction, on values that are computed first."""
        values = {key: self.compute(x) for key, x in {id(x): x for x in args}.items()}
        return Real({self.emit(op, *(values[id(x)] for x in args)): np.ones(())})

    def settle(self, x: Real) -> Real:
        """`x`, computed now, so that it can be used more than once."""
        return Real({str(self.compute(x)): np.ones(())}) if x.terms else x

    def compute(self, x: Real) -> str | float:
        """Writes the instructions for `x`: the head's term with the constant, then one for each other."""
        value = self.argument(x.constant, "B")
        for index, term in enumerate(sorted(x.terms, key=lambda term: term != "s")):
            factor = self.argument(x.terms[term], "R" if index else "M")
            if value == 0:
                value = term if factor == 1 else self.emit("mul", term, factor)
            else:
                value = (
                    self.emit("add", term, value) if factor == 1 else self.emit("fma", term, factor, value)
                )
        for op, bound, role in (("max", x.low, "low"), ("min", x.high, "high")):
            if bound is not None:
                value = self.emit(op, value, self.argument(bound, role))
        return value

    def to_grid(self, x: Real, dtype: str, scale: np.ndarray, zero_point: np.ndarray) -> str | float:
        """The value to store, with the grid folded in. A clamp that saturation does anyway is dropped."""
        x = self.add(self.mul(x, self.number(1 / scale)), self.number(zero_point))
        if dtype in LIMITS:
            least, most = LIMITS[dtype]
            low, high = (
                None if b is None else saturate(b.astype(np.float32), dtype) for b in (x.low, x.high)
            )
            x = replace(x, low=None) if low is None or (low == least).all() else x
            x = replace(x, high=None) if high is None or (high == most).all() else x
        return self.compute(x)

    def divide_to_grid(self, x: Real, dtype: str, scale: np.ndarray, zero_point: np.ndarray) -> str | float:
        """The value to store, as ONNX's QuantizeLinear finds it: divide, round, add the zero point."""
        value = self.emit("div", self.compute(x), self.argument(scale, "scale"))
        if dtype in INTEGERS and zero_point.any():
            value = self.emit("add", self.emit("round", value), self.argument(zero_point, "zero"))
        return value
