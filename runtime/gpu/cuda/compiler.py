"""Compiles kernels with NVRTC, which needs no GPU."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

from opgraph.errors import Error
from runtime.cache import key_of
from runtime.gpu.problem.candidates import Target

FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Kernel:
    """The function `name` in `kernels/<name>.cu`, compiled with `problem` as its `problem.cuh`."""

    name: str
    problem: str


@functools.cache
def sources() -> dict[str, str]:
    files = resources.files("runtime.gpu.cuda").joinpath("kernels").iterdir()
    return {f.name: f.read_text("utf-8") for f in sorted(files, key=str) if f.name.endswith((".cu", ".cuh"))}


@functools.cache
def sources_digest(kernel: str | None = None) -> str:
    """Of one kernel's source and the headers, or of all."""
    texts = {
        n: text for n, text in sources().items() if not kernel or n == f"{kernel}.cu" or n.endswith(".cuh")
    }
    return hashlib.sha256(repr((texts, FLAGS)).encode()).hexdigest()


def cubin_key(kernel: Kernel, target: Target) -> str:
    capabilities = (target.capability, target.real_capability)
    return key_of("cubin", kernel, capabilities, target.nvrtc, sources_digest(kernel.name))


def nvrtc_version() -> tuple[int, ...]:
    from cuda.bindings import nvrtc

    return tuple(nvrtc.nvrtcVersion()[1:])


@functools.cache
def architecture(capability: int) -> str:
    """What NVRTC compiles for: the GPU itself, or PTX for the newest one before it that NVRTC knows."""
    from cuda.bindings import nvrtc

    known = _checked(*nvrtc.nvrtcGetSupportedArchs())
    if capability in known:
        return "sm_90a" if capability == 90 else f"sm_{capability}"  # plain sm_90 lacks wgmma
    return f"compute_{max((each for each in known if each < capability), default=capability)}"


def compile_kernel(kernel: Kernel, target: Target) -> bytes:
    """A cubin, or PTX for the driver to compile if the GPU is newer than NVRTC. Releases the GIL."""
    from cuda.bindings import nvrtc

    headers = {name: text for name, text in sources().items() if name.endswith(".cuh")}
    headers["problem.cuh"] = kernel.problem
    file, arch = f"{kernel.name}.cu", architecture(target.real_capability or target.capability)
    text = sources()[file]
    if target.real_capability:  # the source is read as the older GPU's compiler would read it
        text = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {target.capability}0\n#line 1\n{text}"
        arch = arch.removesuffix("a")
    texts, names = [each.encode() for each in headers.values()], [name.encode() for name in headers]
    flags = [flag.encode() for flag in (*FLAGS, f"-arch={arch}")]
    program = _checked(*nvrtc.nvrtcCreateProgram(text.encode(), file.encode(), len(names), texts, names))

    def fetch(size_of: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(_checked(*size_of(program)))
        _checked(*get(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status:
            log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0")
            raise Error(
                f"NVRTC cannot compile {file}: {status.name}", hint=log.decode(errors="replace")[:2000]
            )
        if arch.startswith("compute"):
            return fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        return fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise Error(f"NVRTC failed: {status.name}")
    return result
