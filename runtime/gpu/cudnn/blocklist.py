"""cuDNN engines that must not run. Users add their own in the JSON file that OPGRAPH_BLOCKLIST names."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from opgraph.errors import Error, Place, did_you_mean
from runtime.gpu.cudnn.graphs import GraphSpec
from runtime.gpu.cudnn.library import release

_FORMS = {
    "engine": (r"eng\d+(_k\d+=-?\d+)*", "eng4, or one setting of it such as eng4_k24=3"),
    "cudnn": (r"\d+(\.\d+){0,2}", "9, 9.19 or 9.19.0"),
    "op": (
        "conv_fprop|conv_dgrad|conv_wgrad|matmul|sdpa|layernorm|rmsnorm",
        "conv_fprop, conv_dgrad, conv_wgrad, matmul, sdpa, layernorm or rmsnorm",
    ),
    "dtype": ("i8|f8|f16|bf16|f32", "i8, f8, f16, bf16 or f32"),
    "reason": ("(?s).*", "text"),
}


@dataclass(frozen=True)
class Block:
    """A field that is None matches everything."""

    engine: str
    cudnn: str | None = None
    op: str | None = None
    dtype: str | None = None
    reason: str = "no reason given"

    def matches(self, spec: GraphSpec, engine: str, version: int) -> bool:
        return (
            f"{engine}_".startswith(f"{self.engine}_")
            and (self.cudnn is None or f"{release(version)}.".startswith(f"{self.cudnn}."))
            and self.op in (None, spec.operations[0].op)
            and self.dtype in (None, spec.tensors[0].dtype)
        )


@dataclass(frozen=True)
class _FusedWithNoKnobs(Block):
    """Leaves the engine's other settings, and the unrelated engine that has its number for a bare product."""

    def matches(self, spec: GraphSpec, engine: str, version: int) -> bool:
        return engine == self.engine and len(spec.operations) > 1 and super().matches(spec, engine, version)


BUILT_IN = (
    # Seen in 9.19 on Hopper. With an f16 result it writes twice the bytes, so it must not even be tried.
    Block("eng0", "9", "matmul", "f32", "it uses TF32 with no note of it, and overruns a narrower result"),
    # Likewise seen. From its first launch on, CUDA keeps room for that stack in every thread of the GPU.
    _FusedWithNoKnobs(
        "eng8", "9", "conv_fprop", "f32", "it is slow, and its stack takes gigabytes of the GPU"
    ),
)


def blocklist() -> tuple[Block, ...]:
    path = os.environ.get("OPGRAPH_BLOCKLIST")
    return BUILT_IN + (_read(path) if path else ())


def _read(path: str) -> tuple[Block, ...]:
    try:
        entries = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise Error(f"cannot read the blocklist: {error.strerror}", Place(path)) from None
    except (ValueError, RecursionError) as error:
        raise Error(f"the blocklist is not JSON: {error}", Place(path)) from None
    if not isinstance(entries, list):
        raise Error(
            "the blocklist must be a list", Place(path), 'as in [{"engine": "eng4", "cudnn": "9.19"}]'
        )
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or "engine" not in entry:
            raise Error("an entry must be an object with an engine", Place(path, pointer=f"/{index}"))
        for key, value in entry.items():
            place = Place(path, pointer=f"/{index}/{key}")
            if key not in _FORMS:
                raise Error(f"unknown key {key}", place, did_you_mean(key, _FORMS))
            if not isinstance(value, str) or not re.fullmatch(_FORMS[key][0], value):
                raise Error(f"{key} must be a string: {_FORMS[key][1]}", place)
    return tuple(Block(**entry) for entry in entries)
