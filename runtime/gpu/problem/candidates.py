"""What a back end is asked, and what it offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from opgraph.ir.windows import Pads
from opgraph.steps import Pool, Product, Step
from runtime.gpu.problem.unfit import Unfit
from runtime.gpu.problem.varying import FIXED, Point, varies
from runtime.gpu.problem.views import View

MIN_SHARED_MEMORY = 99 * 1024


@dataclass(frozen=True)
class Target:
    """A model of GPU. The defaults describe an H100, for listing candidates where there is no GPU."""

    name: str = "NVIDIA H100"
    capability: int = 90
    multiprocessors: int = 132
    shared_memory: int = 232448  # the most that a block may have
    nvrtc: tuple[int, ...] = (13, 0)
    # What it has, if it is held to less.
    real_capability: int = 0
    real_shared_memory: int = 0

    def without_hopper(self) -> Target:
        """With only the instructions and the shared memory that every GPU from sm_80 on has."""
        if self.capability < 90:
            return self
        shared = min(self.shared_memory, MIN_SHARED_MEMORY)
        return Target(
            self.name, 80, self.multiprocessors, shared, self.nvrtc, self.capability, self.shared_memory
        )


@dataclass(frozen=True, eq=False)
class Problem:
    """A step on views. Operands are broadcast to the result's shape.

    `uses` counts the later steps that read the result or a view of it, and the caller if it is an output.
    Where sizes vary, `tuned` gives the values at which it should be fastest. `chosen` names the
    candidate that an earlier build settled on, so that a back end need not rank the others.

    Where tokens are packed, `live` is one i32 on the GPU: how many of the result's rows matter, in row-major
    order. A kernel may leave the rest unwritten. It is final before the kernel ahead of this one starts.

    A norm with `statistics` stores each row's there too, for a later step that makes its result again.
    A conv with `copies` stores its result in each of those views too.
    """

    step: Step
    sources: tuple[View, ...]
    operands: tuple[View, ...]
    result: View
    exact: bool = True
    uses: int = 1
    tuned: Point = FIXED
    chosen: str = ""
    live: View | None = None
    statistics: View | None = None
    copies: tuple[View, ...] = ()

    @property
    def product(self) -> Product:
        assert isinstance(self.step.head, Product)
        return self.step.head

    @property
    def varies(self) -> bool:
        return any(varies(*v.shape, *v.strides) for v in (*self.sources, *self.operands, self.result))

    def pads(self) -> Pads:
        """The padding of the image that the head's window slides over."""
        head, shapes = self.step.head, [view.shape[2:] for view in (*self.sources, self.result)]
        if isinstance(head, Pool):
            return (
                head.slide.pads(shapes[0], head.window)
                if head.slide and head.window
                else ((0, 0),) * len(shapes[0])
            )
        assert self.product.slide
        image, window = {"conv": (0, 1), "conv_transpose": (2, 1), "conv_weight_grad": (1, 2)}[
            self.product.form
        ]
        return self.product.slide.pads(shapes[image], shapes[window])

    def border_and_pads(self) -> tuple[Pads, Pads]:
        """A conv's padding, as the part that must stand in the image and the part left to the kernel.

        cuDNN and TMA pad with stored zeros, so a zero point needs a border.
        """
        pads = self.pads()
        none = ((0, 0),) * len(pads)
        return (pads, none) if self.product.x_fill != self.product.x_offset else (none, pads)

    def without_formula(self) -> Problem:
        """Stands in for a step that a kernel of several steps has room for, and is not given."""
        return replace(self, step=replace(self.step, formula=()), operands=())

    def reshape_outputs(self, change: Callable[[View], View]) -> Problem:
        """With the same change of axes made to the result, its copies and every operand."""
        operands, copies = (tuple(map(change, views)) for views in (self.operands, self.copies))
        return replace(self, result=change(self.result), operands=operands, copies=copies)


class Bound(Protocol):
    """A launch with its addresses and sizes filled in."""

    starts_early: bool  # whether it is a kernel that may start before the kernel before it ends

    def __call__(self, stream: int) -> None:
        """Launches it."""

    def add_to(self, graph: Any) -> Any:
        """Adds it to a CUDA graph and gives its node, or None if it can only be launched directly."""


class Launch(Protocol):
    """One call on a stream. Its `repr` says all that its speed depends on, and goes into cache keys."""

    @property
    def builds_on_the_gpu(self) -> bool:
        """Whether `build_code` needs the calling thread's GPU."""

    @property
    def views(self) -> tuple[View, ...]:
        """All that it reads or writes."""

    def code_key(self, target: Target) -> str:
        """The cache key of its cubin or cuDNN plan."""

    def build_code(self, target: Target) -> bytes:
        """That cubin or plan."""

    def load(self, code: bytes) -> Any:
        """The code, ready on the current GPU."""

    def bind(self, loaded: Any, addresses: Sequence[int], point: Point, target: Target) -> Bound:
        """The launch of `loaded` on the views at `addresses`, with its sizes as at `point`."""


@dataclass(frozen=True)
class Candidate:
    """One way to run one step, or several. Its views declare its layouts, packed weights and scratch.

    A `fallback` is built only if nothing before it from the same back end works.
    """

    backend: str
    name: str
    launches: tuple[Launch, ...]
    fallback: bool = False


@dataclass(frozen=True)
class Refusal:
    """Why a back end does not offer a candidate."""

    backend: str
    name: str
    reason: str


@dataclass(frozen=True)
class Offer:
    """A candidate whose launches are yet to be made, which takes longer than naming it."""

    backend: str
    name: str
    make: Callable[[], Sequence[Launch]]
    fallback: bool = False

    def made(self) -> Candidate | Refusal:
        try:
            return Candidate(self.backend, self.name, tuple(self.make()), self.fallback)
        except Unfit as unfit:
            return Refusal(self.backend, self.name, str(unfit))
