"""Loads cuDNN, and turns a `GraphSpec` into a real frontend graph."""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from runtime.gpu.cudnn.graphs import GraphSpec

DATA_TYPES = {
    "i8": "INT8",
    "u8": "UINT8",
    "i32": "INT32",
    "f8": "FP8_E4M3",
    "f16": "HALF",
    "bf16": "BFLOAT16",
    "f32": "FLOAT",
}
NORMS = ("layernorm", "rmsnorm")


@functools.cache
def shared_library() -> Any:
    """libcudnn, with the libraries that it opens by name loaded first, from their wheels if need be."""
    import ctypes

    from cuda.pathfinder import load_nvidia_dynamic_lib

    # With runtimes for two CUDAs on the machine, the frontend would take the older, whichever cuDNN is for.
    os.environ.setdefault("CUDNN_FRONTEND_CUDART_LIB_NAME", load_nvidia_dynamic_lib("cudart").abs_path)
    load_nvidia_dynamic_lib("nvrtc")
    library = ctypes.CDLL(load_nvidia_dynamic_lib("cudnn").abs_path)
    library.cudnnGetVersion.restype = library.cudnnGetCudartVersion.restype = ctypes.c_size_t
    return library


@functools.cache
def cuda_runtime() -> Any:
    """The libcudart that the frontend calls."""
    import ctypes

    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)


@functools.cache
def frontend() -> ModuleType:
    """The `cudnn` package. Older ones import PyTorch if it is installed, so this waits for a graph."""
    shared_library()
    import cudnn

    return cudnn


@functools.cache
def versions() -> tuple[int, str]:
    """cuDNN's version, as 91900 for 9.19.0, and the frontend's."""
    from importlib import metadata

    return shared_library().cudnnGetVersion(), metadata.version("nvidia-cudnn-frontend")


def release(version: int) -> str:
    """9.19.0 for 91900."""
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


@functools.cache
def cudnn_fault() -> str | None:
    try:
        versions()
    except Exception as error:
        return f"cuDNN cannot be loaded: {first_line(error)}"
    return None


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def operation_graph(spec: GraphSpec, handle: Any = None) -> Any:
    """The graph, validated and built by cuDNN, but with no plan yet. This much needs no GPU."""
    cudnn = frontend()
    types = {dtype: getattr(cudnn.data_type, name) for dtype, name in DATA_TYPES.items()}
    # From 1.30 on, the frontend asks the driver for a handle and for the GPU's memory, unless given these.
    blank = handle is None and hasattr(cudnn, "Handle")
    graph = cudnn.pygraph(
        intermediate_data_type=types["f32"],
        compute_data_type=types["f32"],
        handle=cudnn.Handle(None) if blank else handle,
        **({"sm_version": 90} if handle is None else {}),  # SDPA's rules would ask the driver for it
    )
    if blank:
        graph.deselect_workspace_greater_than(0)
    *inputs, output = spec.tensors
    values = {
        tensor.name: graph.tensor(
            list(tensor.shape), list(tensor.strides), types[tensor.dtype], name=tensor.name, uid=uid
        )
        for uid, tensor in enumerate(inputs, 1)
    }
    for uid, (name, _) in enumerate(spec.scalars, len(spec.tensors) + 1):
        values[name] = graph.tensor([1] * 4, [1] * 4, types["f32"], is_pass_by_value=True, name=name, uid=uid)
    for index, operation in enumerate(spec.operations):
        options = {
            key: list(value) if isinstance(value, tuple) else value for key, value in operation.options
        }
        compute = types["f32" if index else spec.accumulator]
        arguments = [values[name] for name in operation.inputs]
        if operation.op in NORMS:
            options |= dict(zip(("input", "scale", "bias", "epsilon"), arguments, strict=True))
            options["norm_forward_phase"], arguments = cudnn.norm_forward_phase.INFERENCE, []
        value = getattr(graph, operation.op)(*arguments, **options, compute_data_type=compute)
        if operation.op in ("sdpa", *NORMS):
            value, *_ = value  # the others are for training
        values[f"t{index}"] = value.set_data_type(compute)
        if not index:  # a gradient's shape cannot be inferred
            value.set_dim(list(output.shape))
    value.set_output(True).set_data_type(types[output.dtype]).set_uid(len(spec.tensors))
    value.set_dim(list(output.shape)).set_stride(list(output.strides))
    graph.validate()
    graph.build_operation_graph()
    return graph
