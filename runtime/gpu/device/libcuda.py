"""The driver's calls that CuPy lacks: launch attributes, tensor maps, and graphs made from their nodes.

Nothing here captures a stream. A capture fails when any other thread synchronizes the device, and makes that
call fail too.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from opgraph.errors import Error
from runtime.gpu.problem.candidates import Bound

Call = Callable[[int], None]  # work to queue on a stream


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise Error(f"the GPU failed: {status.name}")
    return result


_MAY_START_EARLY = cuda.CUlaunchAttribute()
_MAY_START_EARLY.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_MAY_START_EARLY.value.programmaticStreamSerializationAllowed = 1
_EARLY_EDGE = cuda.CUgraphEdgeData()  # the same, between two kernel nodes
_EARLY_EDGE.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
_EARLY_EDGE.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
_add_edges = getattr(cuda, "cuGraphAddDependencies_v2", cuda.cuGraphAddDependencies)  # CUDA 13 drops the _v2


class BoundKernel:
    """A kernel of one struct argument. For `starts_early`, see `await_inputs` in ptx.cuh."""

    def __init__(
        self, function: Any, blocks: int, threads: int, shared: int, args: bytes, *, starts_early: bool
    ) -> None:
        self.starts_early = starts_early
        self._function, self._handle = function, cuda.CUfunction(function.ptr)
        self._sizes = (blocks, threads, shared)
        self._args = ctypes.c_char_p(args)  # its address is that of a list of one argument
        self._list = ctypes.addressof(self._args)
        self._config: Any = None
        self._stream: int | None = None

    def __call__(self, stream: int) -> None:
        if stream != self._stream:
            self._config = self._sized(cuda.CUlaunchConfig())
            self._config.hStream = self._stream = stream
            if self.starts_early:
                self._config.attrs, self._config.numAttrs = [_MAY_START_EARLY], 1
        if status := cuda.cuLaunchKernelEx(self._config, self._handle, self._list, 0)[0]:
            raise Error(f"a kernel failed to launch: {status.name}")

    def add_to(self, graph: Any) -> Any:
        node = self._sized(cuda.CUDA_KERNEL_NODE_PARAMS())
        node.func, node.kernelParams = self._handle, self._list
        return _checked(*cuda.cuGraphAddKernelNode(graph, None, 0, node))

    def _sized(self, launch: Any) -> Any:
        launch.gridDimX, launch.blockDimX, launch.sharedMemBytes = self._sizes
        launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
        return launch


class BoundFence(BoundKernel):
    """The kernel in fence.cu."""


class Record:
    """Records one of CuPy's events, so that the launches between two of them can be timed inside a graph."""

    starts_early = False

    def __init__(self, event: Any) -> None:
        self._event = event

    def __call__(self, stream: int) -> None:
        _checked(*cuda.cuEventRecord(self._event.ptr, stream))

    def add_to(self, graph: Any) -> Any:
        return _checked(*cuda.cuGraphAddEventRecordNode(graph, None, 0, self._event.ptr))


def add_child(graph: Any, populate: Callable[[int], bool]) -> Any:
    """The node of a graph that `populate` fills, given its handle; or None if it says that it cannot."""
    child = _checked(*cuda.cuGraphCreate(0))
    try:
        return (
            _checked(*cuda.cuGraphAddChildGraphNode(graph, None, 0, child)) if populate(int(child)) else None
        )
    finally:
        cuda.cuGraphDestroy(child)


class _Graph:
    """A CUDA graph under way. A node may start early on one node before it, and lets one after it do so."""

    def __init__(self) -> None:
        self.graph = _checked(*cuda.cuGraphCreate(0))
        weakref.finalize(self, cuda.cuGraphDestroy, self.graph).atexit = False
        self.launches: list[Bound] = []
        self.nodes: dict[int, Any] = {}  # by the launch's number
        self.open: set[int] = set()  # those on which no node starts early yet

    def add(self, number: int, launch: Bound, waits: Sequence[int]) -> bool:
        """Launches that it waits for and that are in no node have been queued before this graph."""
        if (node := launch.add_to(self.graph)) is None:
            return False
        early = next((other for other in waits if launch.starts_early and other in self.open), None)
        for other in (other for other in waits if other in self.nodes):
            _checked(
                *_add_edges(
                    self.graph, [self.nodes[other]], [node], [_EARLY_EDGE] if other == early else None, 1
                )
            )
        self.open.difference_update([early])
        self.open.update([number] * launch.starts_early)
        self.launches.append(launch)
        self.nodes[number] = node
        return True

    def calls(self) -> list[Call]:
        """A kernel alone is launched sooner than its graph."""
        is_lone_kernel = len(self.launches) == 1 and isinstance(self.launches[0], BoundKernel)
        return [*self.launches] if is_lone_kernel or not self.launches else [_replay(self.graph)]


def as_graphs(launches: Sequence[Bound], waits: Sequence[Sequence[int]] | None = None) -> list[Call]:
    """The same work in fewer calls: a CUDA graph for each run of launches that can be its nodes.

    Each launch follows those whose numbers it has in `waits`, or by default the one before it. A cuDNN plan's
    node waits for them to end, so only a plan that is launched directly keeps its fence. That includes a last
    fence, whose plan the caller launches.
    """
    calls, graph, fences = list[Call](), _Graph(), list[Bound]()
    before: Sequence[int] = ()
    for number, launch in enumerate(launches):
        if not fences:
            before = waits[number] if waits else [number - 1]
        if isinstance(launch, BoundFence):
            fences = [launch]
            continue
        if not graph.add(number, launch, before):
            calls += [*graph.calls(), *fences, launch]
            graph = _Graph()
        fences = []
    return calls + graph.calls() + fences


def _replay(graph: Any) -> Call:
    ready = _checked(*cuda.cuGraphInstantiate(graph, 0))

    def replay(stream: int) -> None:
        _checked(*cuda.cuGraphLaunch(ready, stream))

    weakref.finalize(replay, cuda.cuGraphExecDestroy, ready).atexit = False
    return replay


def l2_promotion(shape: Sequence[int], strides: Sequence[int]) -> str:
    """Whole lines are fetched, unless the rows are slices of wider ones and end inside a line."""
    return "NONE" if shape[0] % 128 and strides[1] - shape[0] >= 32 else "L2_128B"


def encode_tensor_map(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    steps: Sequence[int],
    corners: tuple[Sequence[int], Sequence[int]] | None,
) -> bytes:
    """TMA's descriptor of a tensor of bytes: tiled, or with `corners` im2col. Axis 0 is the fastest."""
    sizes = ([*map(cuda.cuuint64_t, numbers)] for numbers in (shape, strides[1:]))
    tensor = (cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8, len(shape), address, *sizes)
    settings = (
        [*map(cuda.cuuint32_t, steps)],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box[0]}B"),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{l2_promotion(shape, strides)}"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if corners:
        status, encoded = cuda.cuTensorMapEncodeIm2col(*tensor, *map(list, corners), *box, *settings)
    else:
        status, encoded = cuda.cuTensorMapEncodeTiled(*tensor, [*map(cuda.cuuint32_t, box)], *settings)
    if status:
        raise Error(
            f"the driver refuses a tensor map of {list(shape)} in boxes of {list(box)}: {status.name}"
        )
    return ctypes.string_at(encoded.getPtr(), 128)
