"""A launch of a cuDNN plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from runtime.cache import key_of
from runtime.gpu.cudnn.graphs import GraphSpec
from runtime.gpu.cudnn.library import versions
from runtime.gpu.cudnn.plans import BoundPlan, LoadedPlan, shared_handle
from runtime.gpu.problem.candidates import Bound, Target
from runtime.gpu.problem.varying import Point
from runtime.gpu.problem.views import View, allocate


def plan_key(spec: GraphSpec, engine: str, target: Target) -> str:
    return key_of("cudnn", spec, engine, target, versions())


@functools.cache
def _on_the_host(value: float) -> np.ndarray:
    """The cache keeps its address valid."""
    return np.array([value], np.float32)


@dataclass(frozen=True)
class CudnnLaunch:
    """A graph on views, one for each of its tensors. It can run once it has been given an engine."""

    spec: GraphSpec
    tensors: tuple[View, ...] = field(repr=False)
    engine: str = ""
    workspace: View | None = field(default=None, repr=False)
    builds_on_the_gpu = True

    @property
    def views(self) -> tuple[View, ...]:
        return (*self.tensors, self.workspace) if self.workspace else self.tensors

    @property
    def may_race(self) -> bool:
        """Whether it could touch memory too soon, if it starts while the kernel before it ends.

        On Hopper, some engines of cuDNN 9.19 do start early, and wait for that kernel before they read x but
        not before they read a residual. Nor is more known of run-time weights, or of the workspace.
        """
        return bool(self.workspace) or not all(view.is_constant for view in self.tensors[1:-1])

    def with_engine(self, engine: str, workspace: int) -> CudnnLaunch:
        return replace(
            self,
            engine=engine,
            workspace=allocate("workspace", "u8", [workspace], (0,)) if workspace else None,
        )

    def code_key(self, target: Target) -> str:
        return plan_key(self.spec, self.engine, target)

    def build_code(self, target: Target) -> bytes:
        """A choice can outlive its plan, which may have been damaged, or have lost to a longer span."""
        return shared_handle().rebuild(self.spec, self.engine)

    def load(self, code: bytes) -> LoadedPlan:
        return shared_handle().load(self.spec, self.engine, code)

    def bind(self, loaded: LoadedPlan, addresses: Sequence[int], point: Point, target: Target) -> Bound:
        scalars = (_on_the_host(value).ctypes.data for _, value in self.spec.scalars)
        pointers = dict(enumerate((*addresses[: len(self.tensors)], *scalars), 1))
        return BoundPlan(loaded, pointers, addresses[-1] if self.workspace else 0)
