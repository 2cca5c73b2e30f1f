"""Whether this machine has a GPU that opgraph can use, and if not, why."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
from importlib import metadata

from opgraph.errors import Error, did_you_mean
from runtime import cache

NO_GPU = "no NVIDIA GPU was found"


@functools.cache
def gpu_fault() -> str | None:
    """Why `device="cuda"` cannot work, or None if it can."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "the GPU has no driver library, libcuda.so.1" if os.path.exists("/dev/nvidia0") else NO_GPU
    if status := driver.cuInit(0):
        return NO_GPU if status in (34, 100) else f"the NVIDIA driver failed to start, with error {status}"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    extra = f"cuda{min(max(version.value // 1000, 12), 13)}"
    try:
        from runtime.gpu.driver import current_target

        target = current_target()
    except Exception as error:
        cause = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        return f"CuPy cannot use the GPU ({cause}): install opgraph with its {extra} extra"
    if target.capability < 80:
        return f"{target.name} has compute capability {target.capability / 10}, and opgraph needs 8.0"
    return None


def resolve(device: str) -> str:
    """The device that `device` means here: "cpu", "cuda" or "cuda:N"."""
    kind, colon, index = str(device).partition(":")
    if kind not in ("auto", "cpu", "cuda") or (colon and not (kind == "cuda" and index.isdecimal())):
        hint = did_you_mean(kind, ("auto", "cpu", "cuda")) if not colon else None
        raise Error(f"unknown device {device}", hint=hint or "the devices are auto, cpu, cuda and cuda:N")
    if kind == "cpu" or (fault := gpu_fault()) is None:
        return "cuda" if kind == "auto" else str(device)
    if kind == "cuda":
        raise Error(f"device {device} cannot be used: {fault}")
    if fault != NO_GPU:
        _say_once(f"opgraph runs on the CPU: {fault}")
    return "cpu"


def survey() -> dict[str, str]:
    """What `opgraph doctor` shows of the GPU side."""
    found = {"GPU": gpu_fault() or ""}
    if not found["GPU"]:
        from runtime.cudnn.library import cudnn_fault
        from runtime.gpu.driver import current_target, driver_version

        target = current_target()
        found["GPU"] = f"{target.name}, compute capability {target.capability / 10}"
        found["driver"] = f"CUDA {driver_version()}"
        found["cuDNN back end"] = cudnn_fault() or "loads"
    packages = {
        "CuPy": ("cupy-cuda13x", "cupy-cuda12x", "cupy"),
        "cuDNN": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
        "cuDNN frontend": ("nvidia-cudnn-frontend",),
        "NVRTC": ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"),
    }
    for label, names in packages.items():
        versions = [d.version for name in names for d in metadata.distributions(name=name)]
        found[label] = versions[0] if versions else "not installed"
    return found | {"cache": str(cache.folder())}


@functools.cache
def _say_once(message: str) -> None:
    logging.getLogger("opgraph").warning(message)
