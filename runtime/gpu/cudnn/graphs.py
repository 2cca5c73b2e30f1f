"""A frontend graph as plain data, which can be printed, hashed and sent to another process."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Operation:
    """A call of the `pygraph` method `op`. The i-th operation's result is named `t<i>`."""

    op: str
    inputs: tuple[str, ...]
    options: tuple[tuple[str, Any], ...] = ()


@dataclass(frozen=True)
class GraphSpec:
    """The first operation is a product, a norm or SDPA. The last one makes the last tensor.

    `scalars` are f32 values on the host. Uids count from 1, through the tensors and then those.
    """

    tensors: tuple[TensorSpec, ...]
    operations: tuple[Operation, ...]
    scalars: tuple[tuple[str, float], ...] = ()

    @property
    def accumulator(self) -> str:
        return "i32" if self.tensors[0].dtype == "i8" else "f32"
