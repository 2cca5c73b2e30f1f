"""What a user may choose about how an engine is built, and what the engine says of its choices."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from opgraph.errors import Error, did_you_mean

BACKENDS = ("cudnn", "cuda")


@dataclass(frozen=True)
class Options:
    tune: bool = True
    backends: tuple[str, ...] = BACKENDS
    allow_tf32: bool = False
    deterministic: bool = False
    max_plans: int = 10
    max_workspace: int | None = None
    hopper: bool = True

    def __post_init__(self) -> None:
        choices = f"the back ends are {' and '.join(BACKENDS)}"
        if not self.backends:
            raise Error("backends is empty", hint=choices)
        for name in self.backends:
            if not isinstance(name, str) or name not in BACKENDS:
                raise Error(f"unknown back end {name}", hint=did_you_mean(str(name), BACKENDS) or choices)
        for name in ("tune", "allow_tf32", "deterministic", "hopper"):
            if not isinstance(flag := getattr(self, name), Hashable) or flag not in (True, False):
                raise Error(f"{name} must be True or False, not {flag!r}")
        if not self.hopper and "cuda" not in self.backends:
            raise Error("cuDNN cannot be kept from Hopper's instructions", hint="allow the cuda back end")
        workspace = 0 if self.max_workspace is None else self.max_workspace
        for name, limit in (("max_plans", self.max_plans), ("max_workspace", workspace)):
            if not isinstance(limit, int) or limit < 0:
                raise Error(f"{name} must be a whole number, 0 or more, not {limit!r}")


@dataclass(frozen=True)
class Placement:
    """What runs some steps, named by their results; its time if it was tuned; and why not the others."""

    steps: tuple[str, ...]
    backend: str
    kernel: str
    microseconds: float | None = None
    passed_over: tuple[tuple[str, str], ...] = ()
