"""The times that a picture shows, from the report of `opgraph profile --json`."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from opgraph.errors import Error, Place
from opgraph.plan import Plan
from opgraph.syntax import read_text


@dataclass(frozen=True)
class Kernel:
    steps: tuple[str, ...]
    name: str
    seconds: float


@dataclass(frozen=True)
class Profile:
    dims: Mapping[str, int]
    summary: str
    kernels: tuple[Kernel, ...]


def read_profile(path: str | os.PathLike[str], plan: Plan) -> Profile:
    """The report in a file, which must have a time for every step of `plan`, and for no other."""
    place, hint = Place(os.fspath(path)), "opgraph profile GRAPH --json > FILE writes one"
    try:
        report = json.loads(read_text(path).removeprefix("\ufeff"))
        kernels = tuple(
            Kernel(tuple(map(str, k["steps"])), f"{k['backend']}: {k['kernel']}", _seconds(k))
            for k in report["kernels"]
        )
        summary = f"{microseconds(_seconds(report['call']))} a call on {report['device']}"
        profile = Profile(dict(report["dims"]), summary, kernels)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Error(f"is not a profile: {cause}", place, hint) from None
    timed, steps = {step for kernel in kernels for step in kernel.steps}, {step.result for step in plan.steps}
    if timed != steps:
        name = min(timed ^ steps)
        cause = f"it has no time for the step {name}" if name in steps else f"there is no step {name}"
        raise Error(f"is a profile of another graph: {cause}", place, hint)
    return profile


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"


def _seconds(figures: Any) -> float:
    seconds = float(figures["seconds"])
    if not 0 <= seconds < math.inf:
        raise ValueError(f"it has a time of {seconds} seconds")
    return seconds
