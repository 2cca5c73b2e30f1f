"""Photos from Python: a graph that takes their bytes, and their pixels for it. See docs/photos.md."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from opgraph.check import require_types
from opgraph.errors import Error
from opgraph.files import path_of, place_of
from opgraph.inputs import photos, preparation
from opgraph.inputs.decoders import Decode
from opgraph.inputs.photos import Photo, Placement
from opgraph.ir import Graph
from opgraph.plan import Plan
from opgraph.quantizer.api import float_graph
from opgraph.weights import Weights

__all__ = ["Photo", "Placement", "prepare", "read", "read_folder"]


def prepare(
    source: Any,
    weights: Weights = None,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    bgr: bool = False,
    fit: str | None = None,
) -> Graph:
    """A graph, with its weights, whose image inputs take `u8` photos and compute `(pixel - mean) / std`.

    `source` is as for `opgraph.compile`. The rest is as the commands' options are.
    """
    wanted = preparation.Preparation.of(mean, std, bgr, fit)
    require_types(graph := float_graph(source, weights, None), "take other photos")
    return preparation.prepare(graph, wanted)


def read(photo: str | os.PathLike[str] | bytes, plan: Plan) -> Photo:
    """The photo in a file, or in a file's bytes, fitted as the plan's image input says."""
    source = bytes(photo) if isinstance(photo, bytes | bytearray | memoryview) else path_of(photo)
    return photos.log_warnings(photos.fitted(source, _frame(plan)))


def read_folder(
    folder: str | os.PathLike[str], plan: Plan, *, decoder: str = "cpu"
) -> Generator[tuple[Path, Photo], None, None]:
    """Each photo in and under `folder` with its path, in order of name, decoded ahead on all cores.

    One that cannot be read is logged and skipped. With `decoder="gpu"`, JPEGs are decoded and scaled there.
    """
    from runtime.jpegs import decoder_named

    frame, path, decode = _frame(plan), path_of(folder), decoder_named(decoder)
    if not path.exists():
        raise Error("no such file or folder", place_of(path))
    return _readable(photos.find(path), frame, decode)


def _readable(
    files: Sequence[Path], frame: photos.Frame, decode: Decode
) -> Generator[tuple[Path, Photo], None, None]:
    with closing(decode(files, frame, 1)) as decoded:
        for file, photo in zip(files, decoded, strict=True):
            if isinstance(photo, photos.UnreadablePhoto):
                photos.pass_over(photo)
            else:
                yield file, photos.log_warnings(photo)


def _frame(plan: Plan) -> photos.Frame:
    if not isinstance(plan, Plan):
        raise Error(f"plan must be a Plan, not {type(plan).__name__}", hint="call opgraph.compile first")
    frames = photos.frames_of(plan)
    if not frames:
        raise Error(
            f"{plan.name} has no u8 image input", hint="opgraph.photos.prepare makes one of a float input"
        )
    if len(set(frames.values())) > 1:
        raise Error(f"the inputs {', '.join(frames)} of {plan.name} take photos in different forms")
    return next(iter(frames.values()))
