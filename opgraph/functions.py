"""exp, log, erf, sin, cos and the activations, each as a fixed sequence of f32 operations.

This is their only definition. The CPU runs these sequences, and the kernels' source is written from them, so
every machine gives the same bits. Plan files name them: a sequence never changes, and a better one gets a new
name. The polynomials are minimax fits, with the highest power first.

A sequence has `fma`, `add`, `sub`, `mul`, `min`, `max` and `round`, as a formula does, and these:

    neg(a), abs(a), copysign(a, b)
    if_less(a, b, c, d)     c if a < b, else d
    fma_sat(a, b, c)        `fma`, held to [0, 1]; NaN gives 0
    reciprocal(a)           1 / a, correctly rounded, for a from 1 to 32 or NaN
    power_of_two(a)         the bits of a, shifted left by 23
    exponent(a)             for a positive normal a, floor(log2(a))
    significand(a)          likewise a / 2^exponent(a)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

# A number, which is rounded to f32; "x", the argument; or "t0"…, an earlier line's result.
Value: TypeAlias = str | float
Line: TypeAlias = tuple[str, tuple[Value, ...]]
Emit: TypeAlias = Callable[..., str]

_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, which then stands in the lowest bits
_LN2_HIGH, _LN2_LOW = 0.6931471824645996, -1.904654323148236e-09
_PI_HIGH, _PI_LOW = 3.1415927410125732, -8.742277657347586e-08

# fmt: off
# (exp(r) - 1 - r) / r², for |r| ≤ ln(2) / 2
_EXP = (0.0013940185, 0.008368821, 0.041666407, 0.1666652, 0.5)
# (log(1 + f) - f) / f², for 1 + f from √½ to √2
_LOG = (-0.07775371, 0.12971312, -0.13216022, 0.14170821, -0.16610749, 0.20002465, -0.25001547, 0.33333322,
        -0.49999988)
# (tanh(a) - a) / a³ in a², for a < 0.62
_TANH = (-0.00571852, 0.02065146, -0.053743586, 0.1333149, -0.33333284)
# erf(a) / a - 1 in a², for a < 1
_ERF = (7.920368e-05, -0.00080307614, 0.005190734, -0.026855126, 0.11283618, -0.3761263, 0.12837917)
# Φ(-a) * exp(a² / 2) * (a + 4) in 4 / (a + 4) - 0.5, for a ≤ 15
_TAIL = (0.099738516, -0.1945876, -0.2361446, 0.24105324, 0.9672483, 1.4921632, 1.5485293, 1.2157934,
         0.7552852)
# (sin(r) - r) / r³ in r², for |r| ≤ 1.6, and such that cos(0) is 1
_SIN = (-2.3802537e-08, 2.752001e-06, -0.0001984075, 0.008333332, -0.16666667)
# fmt: on


def _polynomial(emit: Emit, coefficients: Sequence[float], x: Value) -> Value:
    total: Value = coefficients[0]
    for coefficient in coefficients[1:]:
        total = emit("fma", total, x, coefficient)
    return total


def _scaled_exp(emit: Emit, x: Value, rounder: Value) -> str:
    """`exp(x) * 2^k`, where `rounder` is `_ROUNDER + 127 + k` and the result is a normal number."""
    rounded = emit("fma", x, math.log2(math.e), rounder)
    n = emit("sub", rounded, rounder)
    rest = emit("fma", n, -_LN2_LOW, emit("fma", n, -_LN2_HIGH, x))
    return emit("mul", _polynomial(emit, (*_EXP, 1.0, 1.0), rest), emit("power_of_two", rounded))


def _exp(emit: Emit, x: Value) -> str:
    held = emit("min", emit("max", x, -105.0), 89.0)
    rounder = emit("if_less", x, 0.0, _ROUNDER + 127 + 64, _ROUNDER + 127 - 64)
    return emit("mul", _scaled_exp(emit, held, rounder), emit("if_less", x, 0.0, 2.0**-64, 2.0**64))


def _exp_of_negative(emit: Emit, x: Value) -> str:
    """The bits of `_exp` for x ≤ 0, in fewer operations."""
    return emit("mul", _scaled_exp(emit, emit("max", x, -105.0), _ROUNDER + 127 + 64), 2.0**-64)


def _log(emit: Emit, x: Value) -> str:
    normal = emit("if_less", x, 2.0**-126, emit("mul", x, 2.0**23), x)
    power = emit("sub", emit("exponent", normal), emit("if_less", x, 2.0**-126, 23.0, 0.0))
    significand = emit("significand", normal)
    halves = emit("if_less", significand, math.sqrt(2), 0.0, 1.0)
    f = emit("fma", significand, emit("fma", halves, -0.5, 1.0), -1.0)
    near_one = emit("fma", emit("mul", f, f), _polynomial(emit, _LOG, f), f)
    found = emit("fma", emit("add", power, halves), _LN2_HIGH, near_one)
    found = emit("if_less", 0.0, x, found, emit("if_less", x, 0.0, math.nan, -math.inf))
    return emit("if_less", x, math.inf, found, x)


def _sine(emit: Emit, x: Value, half_turns: float) -> str:
    """sin(x + π * half_turns). Turns come off by the 4,096 first, so that the count of the rest is exact."""
    turns = emit("mul", emit("round", emit("mul", x, 1 / (8192 * math.pi))), 8192.0)
    rest = emit("fma", turns, -_PI_HIGH, x)
    count = emit("round", emit("fma", emit("fma", turns, -_PI_LOW, rest), 1 / math.pi, half_turns))
    shifted = emit("sub", count, half_turns)
    r = emit("fma", emit("add", turns, shifted), -_PI_LOW, emit("fma", shifted, -_PI_HIGH, rest))
    r = emit("min", emit("max", r, -1.6), 1.6)
    half = emit("mul", count, 0.5)
    r = emit("mul", r, emit("fma", emit("abs", emit("sub", half, emit("round", half))), -4.0, 1.0))
    square = emit("mul", r, r)
    found = emit("fma", emit("mul", r, square), _polynomial(emit, _SIN, square), r)
    return emit("min", emit("max", found, -1.0), 1.0)


def _sin(emit: Emit, x: Value) -> str:
    return emit("mul", _sine(emit, emit("abs", x), 0.0), emit("copysign", 1.0, x))


def _cos(emit: Emit, x: Value) -> str:
    return _sine(emit, emit("abs", x), 0.5)


def _sigmoid(emit: Emit, x: Value) -> str:
    small = _exp_of_negative(emit, emit("neg", emit("abs", x)))
    return emit("mul", emit("if_less", x, 0.0, small, 1.0), emit("reciprocal", emit("add", small, 1.0)))


def _silu(emit: Emit, x: Value) -> str:
    return emit("mul", x, _sigmoid(emit, x))


def _tanh(emit: Emit, x: Value) -> str:
    size, square = emit("abs", x), emit("mul", x, x)
    near = emit("fma", emit("mul", size, square), _polynomial(emit, _TANH, square), size)
    small = _exp_of_negative(emit, emit("mul", size, -2.0))
    far = emit("fma", emit("mul", small, -2.0), emit("reciprocal", emit("add", small, 1.0)), 1.0)
    return emit("copysign", emit("if_less", size, 0.62, near, far), x)


def _normal_tail(emit: Emit, a: Value) -> str:
    """Φ(-a), for a ≥ 0."""
    a = emit("min", a, 15.0)
    inverse = emit("reciprocal", emit("add", a, 4.0))
    smooth = emit("mul", _polynomial(emit, _TAIL, emit("fma", inverse, 4.0, -0.5)), inverse)
    half = emit("mul", a, -0.5)
    power = emit("mul", half, a)
    lost = emit("fma", half, a, emit("neg", power))  # far out, exp would magnify it a hundred times
    return emit("mul", emit("fma", smooth, lost, smooth), _exp_of_negative(emit, power))


def _erf(emit: Emit, x: Value) -> str:
    size = emit("abs", x)
    near = emit("fma", size, _polynomial(emit, _ERF, emit("mul", x, x)), size)
    far = emit("fma", _normal_tail(emit, emit("mul", size, math.sqrt(2))), -2.0, 1.0)
    return emit("copysign", emit("if_less", size, 1.0, near, far), x)


def _gelu(emit: Emit, x: Value) -> str:
    tail = _normal_tail(emit, emit("abs", x))
    return emit("mul", x, emit("if_less", x, 0.0, tail, emit("sub", 1.0, tail)))


def _gelu_tanh(emit: Emit, x: Value) -> str:
    gain = math.sqrt(8 / math.pi)
    slope = emit("fma", emit("mul", x, 0.044715 * gain), x, gain)
    return emit("mul", x, _sigmoid(emit, emit("mul", x, slope)))


@dataclass(frozen=True)
class ShortForm:
    """Twice the activation `x * gate(x)`, for a step whose 8-bit store hides an error of `error`.

    That is `x + |x| * (1 - tail)`, where `tail = 2 * gate(-|x|)` falls to 0 at `reach`. Squarings on either
    side of the polynomial give it the shape of a decay. The half is left to the scale that follows.

    A squaring may add one of the `offsets`, which costs nothing. `factors` says, for each step of Horner's
    rule, after how many squarings its factor is taken, if that is not after all of those that come first.
    """

    function: str
    error: float  # of the activation, besides 2⁻²³ of the result
    reach: float
    squarings: tuple[int, int]
    coefficients: tuple[float, ...]
    offsets: tuple[float, ...] = ()
    factors: tuple[int, ...] = ()

    def __call__(self, emit: Emit, x: Value) -> str:
        size, offsets = emit("abs", x), list(self.offsets)

        def squared(a: Value) -> str:
            return emit("fma", a, a, offsets.pop(0)) if offsets else emit("mul", a, a)

        powers = [emit("fma_sat", size, -1 / self.reach, 1.0)]
        for _ in range(self.squarings[0]):
            powers.append(squared(powers[-1]))
        root: Value = self.coefficients[0]
        for step, coefficient in enumerate(self.coefficients[1:]):
            root = emit("fma", root, powers[self.factors[step] if self.factors else -1], coefficient)
        for _ in range(self.squarings[1] - 1):
            root = squared(root)
        return emit("fma", size, emit("fma", emit("neg", root), root, 1.0), x)


# By instruction, whose name ends in its length. Of those for one function, the shortest is first.
# `twice_silu_12` is never the best, and only stored plans hold it.
# fmt: off
SHORT_FORMS = {
    "twice_silu_9": ShortForm("silu", 7.6e-5, 13.593708, (3, 1), (
        2.3571188, -3.7373018, 3.6045794, -0.7447341),
        (-0.1961412, 0.26208204, 0.2563439), (1, 3, 3)),
    "twice_silu_10": ShortForm("silu", 1.25e-5, 15.277937, (3, 1), (
        1.7570473, -2.600745, 2.3081698, -0.13081713, -0.14466806),
        (-0.14827484, 0.47039142, 0.19438182), (1, 3, 3, 3)),
    "twice_silu_11": ShortForm("silu", 6e-6, 20.933255, (3, 2), (
        1.3002263, -2.828388, 3.1491262, -0.027138002, 0.21654331),
        (0.008193017, -0.185246, 0.7132002, -0.010724314), (2, 3, 3, 2)),
    "twice_silu_12": ShortForm("silu", 9e-6, 20.5, (2, 1), (
        2.7401981, -8.250079, 8.624136, -4.560968, 1.946365, 0.39509696, 0.10553986, -8.86688e-05)),
    "twice_silu_15": ShortForm("silu", 4e-6, 22.0, (2, 1), (
        -10.313016, 49.010437, -96.75197, 105.18675, -70.9942, 30.59485, -8.192769, 2.02206, 0.37534478,
        0.06245552, 2.8698667e-05)),
    "twice_gelu_9": ShortForm("gelu", 2.1e-6, 5.038094, (1, 2), (
        1.2227081, -2.7969894, 2.8965608, -0.44680575, 0.16322179),
        (0.036942556, -0.02156193), (0, 1, 0, 1)),
    "twice_gelu_10": ShortForm("gelu", 2e-6, 5.625, (0, 3), (
        1.172594, -3.7453866, 3.4706867, -0.760214, 0.7881598, 0.074159466)),
    "twice_gelu_11": ShortForm("gelu", 4e-7, 5.695039, (1, 2), (
        -2.0559433, 7.609062, -8.123311, 2.918262, 0.35825863, 0.43734032, -0.019882683),
        (0.08286218, -0.00011692818), (0, 0, 1, 1, 0, 1)),
    "twice_gelu_tanh_11": ShortForm("gelu_tanh", 2e-6, 5.25, (0, 2), (
        1.5286655, -4.797888, 6.1845217, -5.9792466, 4.227832, -0.38318908, 0.21328242, 0.006052652)),
}
# fmt: on

# By instruction.
FUNCTIONS: dict[str, Callable[[Emit, Value], str]] = {
    "exp_f32": _exp,
    "log_f32": _log,
    "erf_f32": _erf,
    "sin_f32": _sin,
    "cos_f32": _cos,
    "sigmoid_f32": _sigmoid,
    "tanh_f32": _tanh,
    "silu_f32": _silu,
    "gelu_f32": _gelu,
    "gelu_tanh_f32": _gelu_tanh,
    **SHORT_FORMS,
}


@functools.cache
def sequence(instruction: str) -> tuple[Line, ...]:
    """The operations of one of `FUNCTIONS`. The last gives its result."""
    lines: list[Line] = []

    def emit(op: str, *args: Value) -> str:
        lines.append((op, args))
        return f"t{len(lines) - 1}"

    FUNCTIONS[instruction](emit, "x")
    return tuple(lines)
