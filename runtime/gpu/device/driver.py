"""Devices, memory, arrays, and streams, through CuPy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np
from cupy_backends.cuda.libs import nvrtc

from opgraph.errors import Error
from runtime.gpu.problem.candidates import Target

Array = cupy.ndarray
OutOfMemory = cupy.cuda.memory.OutOfMemoryError
CUDA_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
TO_DEVICE, TO_HOST = 1, 2
get_device, set_device = cupy.cuda.runtime.getDevice, cupy.cuda.runtime.setDevice
current_stream = cupy.cuda.get_current_stream


def current_target() -> Target:
    return _target(get_device())


@functools.cache
def _target(device: int) -> Target:
    found = cupy.cuda.runtime.getDeviceProperties(device)
    capability, shared = found["major"] * 10 + found["minor"], found["sharedMemPerBlockOptin"]
    return Target(
        found["name"].decode(), capability, found["multiProcessorCount"], shared, nvrtc.getVersion()
    )


def device_count() -> int:
    return cupy.cuda.runtime.getDeviceCount()


def free_memory() -> int:
    return cupy.cuda.runtime.memGetInfo()[0]


def reserve(nbytes: int) -> Any:
    """Memory outside CuPy's pool, at `.ptr`. Freeing it waits for the kernels that use it."""
    for last_try in (False, True):
        try:
            return cupy.cuda.MemoryPointer(cupy.cuda.Memory(max(nbytes, 1)), 0)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            if error.status != 2:
                raise
            if last_try:
                raise OutOfMemory(nbytes, 0) from None
            cupy.get_default_memory_pool().free_all_blocks()


def scratch_pool() -> Callable[[int], Any]:
    """An allocator for the tuner's short-lived buffers. Its memory goes when it does."""
    return cupy.cuda.MemoryPool(lambda nbytes: reserve(nbytes)).malloc


def start_upload(address: int, values: np.ndarray, stream: Any) -> None:
    """`values` is contiguous, and must last until the stream has copied it. Likewise for a download."""
    if values.size:
        cupy.cuda.runtime.memcpyAsync(address, values.ctypes.data, values.nbytes, TO_DEVICE, stream.ptr)


def start_download(values: np.ndarray, address: int, stream: Any) -> None:
    if values.size:
        cupy.cuda.runtime.memcpyAsync(values.ctypes.data, address, values.nbytes, TO_HOST, stream.ptr)


def upload(address: int, values: np.ndarray, stream: Any) -> None:
    start_upload(address, values := np.ascontiguousarray(values), stream)
    stream.synchronize()


def fill(address: int, byte: int, nbytes: int, stream: Any) -> None:
    cupy.cuda.runtime.memsetAsync(address, byte, nbytes, stream.ptr)


def wrap(memory: Any, offset: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
    """An array on `memory`. The offset and strides count bytes."""
    return cupy.ndarray(tuple(shape), _held_as(dtype), memory + offset, tuple(strides))


def foreign(address: int, nbytes: int, device: int) -> Any:
    """Memory that another library owns, and keeps for as long as it is used."""
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, nbytes, None, device), 0)


def empty(
    dtype: np.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
    nbytes: int,
    allocate: Callable[[int], Any] | None = None,
) -> Any:
    return cupy.ndarray(shape, _held_as(dtype), (allocate or cupy.cuda.alloc)(nbytes), strides)


@functools.cache
def _held_as(dtype: np.dtype) -> np.dtype:
    """CuPy has no float8, so f8 is held as its bytes."""
    return np.dtype(np.uint8) if dtype.name.startswith("float8") else dtype


def bits(array: Any) -> Any:
    """The same memory as unsigned integers, which CuPy can copy and compare whatever the dtype."""
    return array.view(f"u{array.itemsize}")


def to_device(array: np.ndarray, send: Callable[[np.ndarray], Any] | None = None) -> Any:
    """A copy with the same order of axes in memory. `send` gives a row-major copy on the GPU."""
    order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    source = bits(array).transpose(order)
    copy = send(source) if send else cupy.asarray(np.asarray(source, order="C"))
    return copy.transpose(np.argsort(order).tolist()).view(_held_as(array.dtype))


def to_host(array: Any, dtype: np.dtype) -> np.ndarray:
    return bits(array).get(order="C").view(dtype)


def adopt(value: Any) -> Any:
    """Another library's GPU array as CuPy's, with no copy, ordered before the current stream."""
    if hasattr(value, "__dlpack__"):
        return cupy.from_dlpack(value)
    # Told of the producer's stream, CuPy would make the host wait for it.
    interface = dict(value.__cuda_array_interface__)
    if producer := interface.pop("stream", None):
        current_stream().wait_event(as_stream(producer).record())
    return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface, owner=value))


def copy(to: Any, source: Any) -> None:
    cupy.copyto(bits(to), bits(source))


_flag_unequal = cupy.ElementwiseKernel(
    "T a, T b", "raw int32 flag", "if (a != b) flag[0] = 1", "flag_unequal"
)


def same_bits(a: Any, b: Any) -> bool:
    flag = cupy.zeros(1, np.int32)
    _flag_unequal(bits(a), bits(b), flag)
    return not flag.get()[0]


def new_stream() -> Any:
    return cupy.cuda.Stream(non_blocking=True)


def new_event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


def as_stream(stream: Any) -> Any:
    """CuPy's stream for one of CuPy's or PyTorch's, or for a raw handle."""
    if isinstance(stream, cupy.cuda.stream._BaseStream):
        return stream
    handle = (
        stream.__cuda_stream__()[1]
        if hasattr(stream, "__cuda_stream__")
        else getattr(stream, "cuda_stream", stream)
    )
    if not isinstance(handle, int) or isinstance(handle, bool):
        raise Error(f"stream must be a CUDA stream or its handle, not {type(stream).__name__}")
    builtin = {0: cupy.cuda.Stream.null, 1: cupy.cuda.Stream.null, 2: cupy.cuda.Stream.ptds}
    return builtin.get(handle) or cupy.cuda.Stream.from_external(_Handle(handle))


class _Handle(int):
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)


class OnDevice:
    """Makes `device` current, and turns CUDA's exceptions into ours. A class, as every call pays for it."""

    __slots__ = ("before", "device")

    def __init__(self, device: int) -> None:
        self.device = device

    def __enter__(self) -> None:
        try:
            self.before = get_device()
            set_device(self.device)  # also gives a new thread its context
        except CUDA_ERRORS as error:
            hint = "other processes may be using it: nvidia-smi lists them"
            raise Error(f"device cuda:{self.device} cannot be used: {error}", hint=hint) from None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.before != self.device:
            set_device(self.before)
        if error is None:
            return
        if isinstance(error, OutOfMemory):
            raise Error(f"out of GPU memory: {error}", hint="use a smaller batch") from None
        if isinstance(error, CUDA_ERRORS):
            raise Error(f"the GPU failed: {error}") from None


def load_function(cubin: bytes, name: str, shared: int) -> Any:
    module = cupy.cuda.Module()
    module.load(cubin)
    function = module.get_function(name)
    if shared:
        cupy.cuda.driver.funcSetAttribute(function.ptr, 8, shared)  # the most dynamic shared memory
    return function
