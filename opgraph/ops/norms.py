"""Layer, RMS and group norms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opgraph.ops.estimate import POINTWISE, SUM, UNDERFLOW, Estimate
from opgraph.ops.heads import HeadRules, Lowered, Role, Site
from opgraph.ops.pointwise import along, check_eps, check_vectors
from opgraph.ops.record import Attribute, Op, OpCall, Settings, TypeFault
from opgraph.steps import Norm
from opgraph.types import BEYOND_F32, SMALLEST_NORMAL, TensorType


def _rule(call: OpCall) -> TensorType:
    x, groups = call.operands[0], call.settings.get("groups")
    check_eps(call)
    if groups:
        if x.rank < 2:
            raise TypeFault(f"x must be [N, C, …], not {x}", 0)
        call.settings["axis"] = 1
        message = f"groups={groups} does not divide the {{0}} channels"
        call.same(x.shape[1], x.shape[1] // groups * groups, message, "groups")
    call.axis(x.rank)
    check_vectors(call, ("weight", "bias")[: len(call.operands) - 1])
    call.settings["centred"] = len(call.operands) == 3
    call.settings["stored"] = x.scale is None or (_sums_integers(call.settings, x) and x.axis is None)
    return call.result(x.shape)


def _sums_integers(settings: Settings, x: TensorType) -> bool:
    return "groups" in settings and x.dtype in ("i8", "u8")


def _row_mean(settings: Settings, x: np.ndarray) -> np.ndarray:
    """The mean of each element's row."""
    if not x.size:
        return x
    if groups := settings.get("groups"):
        means = x.reshape(len(x), groups, -1).mean(-1).repeat(x.shape[1] // groups, 1)
        return means.reshape(*means.shape, *[1] * (x.ndim - 2))
    return np.asarray(x.mean(settings["axis"], keepdims=True))


def _moments(settings: Settings, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """What is taken off each element, and what it is then divided by."""
    mean = _row_mean(settings, x) if settings["centred"] else np.zeros(())
    return mean, np.sqrt(_row_mean(settings, np.square(x - mean)) + settings["eps"])


def _meaning(
    settings: Settings, _: object, x: np.ndarray, weight: np.ndarray, *bias: np.ndarray
) -> np.ndarray:
    mean, deviation = _moments(settings, x)
    scaled = (x - mean) / deviation * along(settings, x, weight)
    return scaled + along(settings, x, *bias) if bias else scaled


def _bound(settings: Settings, real: np.ndarray, x: Estimate, *vectors: Estimate) -> Estimate:
    """An error in `x` moves the deviation by its own root mean square at most."""
    mean, deviation = _moments(settings, x.real)
    size = np.abs(x.real - mean) / deviation
    doubt = np.broadcast_to(x.bound, real.shape)
    if settings["centred"]:
        doubt = doubt + _row_mean(settings, doubt) + POINTWISE * np.abs(mean)
    spread = np.sqrt(_row_mean(settings, np.square(doubt)))
    error = (doubt + size * spread) / (deviation - spread) + SUM * (size + settings["centred"])

    weight, *bias = (
        Estimate(*(along(settings, real, a) for a in np.broadcast_arrays(v.real, v.bound))) for v in vectors
    )
    bound = error * (np.abs(weight.real) + weight.bound) + size * weight.bound + UNDERFLOW
    bound = sum((b.bound + POINTWISE * np.abs(b.real) for b in bias), bound)
    terms = math.prod(real.shape[1:]) if "groups" in settings else real.shape[settings["axis"]]
    in_range = (deviation**2 * terms < BEYOND_F32) & (deviation**2 * SUM > UNDERFLOW)
    bound = np.where(in_range & (spread < deviation), bound, np.inf)
    return Estimate(real, np.where(np.isfinite(x.real + deviation), bound, np.where(spread > 0, np.inf, 0)))


def _eps(site: Site) -> float:
    """In the units of the stored values. A zero point changes no centred norm, and a scale only this."""
    return float(site.settings["eps"] / np.square(site.grid()[0], dtype=np.float64).max())


def _takes_stored(site: Site) -> bool:
    is_plain = site.type().scale is None or not site.settings["eps"]
    return is_plain or SMALLEST_NORMAL <= _eps(site) < BEYOND_F32 / 2


def _lower(site: Site) -> Lowered:
    given, integer = site.settings, _sums_integers(site.settings, site.type())
    eps = float(np.float32(_eps(site)))
    return Lowered(Norm(given["axis"], eps, given["centred"], given.get("groups", 0), integer))


def _norm(name: str, summary: str, operands: tuple[str, ...], *attributes: Attribute) -> Op:
    formulas: dict[int, Callable[..., Any]] = {
        2: lambda writer, _, s, weight: writer.mul(s, weight),
        3: lambda writer, _, s, weight, bias: writer.multiply_add(s, weight, bias),
    }
    role: Role = "norm" if _AXIS in attributes else "float"  # a group norm belongs to conv networks
    rules, formula = (
        HeadRules(_lower, bound=_bound, role=role, takes_stored=_takes_stored),
        formulas[len(operands)],
    )
    return Op(name, summary, operands, attributes, _rule, _meaning, "head", formula, rules, per_channel=True)


_AXIS = Attribute("axis", "integer", -1)

OPS = (
    _norm(
        "layer_norm",
        "`(x - mean) / sqrt(variance + eps) * weight + bias`, over the one `axis`.",
        ("x", "weight", "bias"),
        Attribute("eps", "number", 1e-5),
        _AXIS,
    ),
    _norm(
        "rms_norm",
        "`x / sqrt(mean(x²) + eps) * weight`, over the one `axis`.",
        ("x", "weight"),
        Attribute("eps", "number", 1e-6),
        _AXIS,
    ),
    _norm(
        "group_norm",
        "As `layer_norm`, over all pixels of each group of channels. `weight` and `bias` are by channel.",
        ("x", "weight", "bias"),
        Attribute("groups", "count"),
        Attribute("eps", "number", 1e-5),
    ),
)
