"""Calibration data from files or from Python, which can be read several times in flat memory."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opgraph.dims import Shapes
from opgraph.errors import Error, Place, WrongCall, blaming
from opgraph.files.arrays import write_arrays
from opgraph.inputs import datasets, photos
from opgraph.inputs.batches import by_name, is_batch, peek
from opgraph.inputs.feed import Feed, open_feed
from opgraph.inputs.shapes import ARRAY_FILES, given_shapes, of_samples
from opgraph.plan import Plan
from opgraph.types import Arrays, as_numpy, numpy_lacks

BATCH = 4  # calibration holds every step's result for a whole batch


@dataclass(frozen=True)
class Samples:
    """`feeds()` gives `count` samples in all, from the start, each time that it is called."""

    found: int
    feeds: Callable[[], Iterable[Feed]]
    files: Sequence[Path] = ()  # those that were found in a folder of arrays
    passed_over: Collection[int] = ()  # the photos among those `found` that proved unreadable

    @property
    def count(self) -> int:
        return self.found - len(self.passed_over)

    def batches(self) -> Iterator[tuple[Arrays, int]]:
        """Inputs, and how many samples they hold. A graph of a fixed batch size gets full batches."""
        for feed in self.feeds():
            yield from feed.batches(
                BATCH if feed.any_batch_size else feed.batch_size, not feed.any_batch_size
            )


@dataclass
class Upcoming:
    """Data from Python, whose first batch can be looked at before there is a plan. `data` still gives it."""

    data: Any

    def shapes(self, inputs: Sequence[str]) -> Shapes:
        if isinstance(self.data, str | os.PathLike):
            return given_shapes([os.fspath(self.data)], inputs, samples=True)
        first, self.data = peek(self.data)
        return of_samples({name: a.shape for batch in first for name, a in _inputs(inputs, batch).items()})


def from_files(plan: Plan, given: Sequence[str], limit: int | None, option: str = "--data") -> Samples:
    """`given` holds `[NAME=]PATH`s, or one folder with a file of arrays for each batch."""
    files = _batch_files(plan, given[0]) if len(given) == 1 else []
    if not files:
        feed = open_feed(plan, given, limit=limit, option=option, samples=True)
        return Samples(feed.count, lambda: [feed], passed_over=feed.passed_over)
    count = sum(feed.count for feed in _feeds(plan, files, limit, option))
    return Samples(count, lambda: _feeds(plan, files, limit, option), files)


@contextmanager
def from_python(plan: Plan, data: Any, limit: int | None) -> Iterator[Samples]:
    """`data` is a path, one batch, or an iterable of batches, which is read once and kept on disk."""
    if isinstance(data, str | os.PathLike):
        try:
            samples = from_files(plan, [os.fspath(data)], limit, "data")
        except WrongCall:
            names = ", ".join(port.name for port in plan.inputs)
            hint = "an .npz with an array for each would do"
            raise Error(f"holds one input, but the graph has {names}", Place(os.fspath(data)), hint) from None
        yield samples
        return
    if not isinstance(data, Iterable):
        raise Error(f"data must be a path, arrays or an iterable of batches, not {type(data).__name__}")
    with tempfile.TemporaryDirectory(prefix="opgraph-") as folder:

        def file(number: int) -> Path:
            return Path(folder, f"{number}.npz")

        count = number = 0
        for number, batch in enumerate([data] if is_batch(data) else data, 1):
            with blaming(Place(f"batch {number} of the data")):
                write_arrays(file(number), _inputs([port.name for port in plan.inputs], batch))
                count += _checked_feed(plan, file(number), limit and limit - count, "data").count
            if count == limit:
                break
        yield Samples(count, lambda: _feeds(plan, map(file, range(1, number + 1)), limit, "data"))


def _batch_files(plan: Plan, argument: str) -> list[Path]:
    """The files of arrays in and under `[NAME=]PATH`, if it is a folder whose samples are not photos."""
    path = argument.removeprefix(f"{plan.inputs[0].name}=") if len(plan.inputs) == 1 else argument
    folder = Path(path).expanduser()
    files = photos.files_under(folder) if os.path.isdir(folder) else []
    if not (arrays := [file for file in files if file.suffix.lower() in ARRAY_FILES]):
        return []
    pictures = [file for file in files if file.suffix.lower() in photos.SUFFIXES]
    if pictures and len(plan.inputs) == 1 and photos.frames_of(plan):
        images = {file: count for file in arrays if (count := _images_in(file))}
        if not images:  # they are labels or the like
            return []
        if sum(images.values()) <= len(pictures):
            if path != argument:
                return []
            message = f"holds both photos, such as {pictures[0]}, and arrays of images, such as {min(images)}"
            hint = f"keep one kind in the folder, or choose the photos as {plan.inputs[0].name}={folder}"
            raise Error(message, Place(str(folder)), hint)
    photos.warn_of_skipped(set(files) - set(arrays), len(files), "as the samples are in the files of arrays")
    return arrays


def _images_in(file: Path) -> int:
    """How many images the largest array in `file` holds, to judge by its shape."""
    try:
        is_npy = file.suffix.lower() == ".npy"
        arrays = [datasets.of_npy(file)] if is_npy else datasets.of_archive(file).values()
    except Error:
        return 0
    shapes = [data.shape for data in arrays if len(data.shape) in (3, 4)]
    return max((s[0] if len(s) == 4 else 1 for s in shapes if {s[-3], s[-1]} & {1, 3}), default=0)


def _feeds(plan: Plan, files: Iterable[Path], limit: int | None, option: str) -> Iterator[Feed]:
    count = 0
    for file in files:
        with blaming(Place(str(file))):
            feed = _checked_feed(plan, file, limit and limit - count, option)
        yield feed
        if (count := count + feed.count) == limit:
            return


def _checked_feed(plan: Plan, file: Path, limit: int | None, option: str) -> Feed:
    """Tries a first batch, so that a wrong shape or dtype shows before any long work."""
    feed = open_feed(plan, [str(file.absolute())], limit=limit, option=option, samples=True)
    if first := next(Samples(feed.count, lambda: [feed]).batches(), None):
        feed.plan_for(first[0])
    return feed


def _inputs(names: Sequence[str], batch: Any) -> dict[str, np.ndarray]:
    return {name: _on_host(name, value) for name, value in by_name(names, batch).items()}


def _on_host(name: str, value: Any) -> np.ndarray:
    try:
        is_cupys = hasattr(value, "get") and hasattr(value, "__cuda_array_interface__")
        array = as_numpy(value.get() if is_cupys else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input {name} cannot be read as an array: {error}") from None
    if numpy_lacks(array.dtype.name):  # an .npz has no name for them
        return array.astype(np.float32)
    if array.dtype.kind not in "iufb":
        raise Error(f"input {name} must hold numbers, not {array.dtype.name}")
    return array
