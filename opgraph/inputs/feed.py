"""Matches the files that a user names to a graph's inputs, and cuts their values into batches."""

from __future__ import annotations

import itertools
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

import numpy as np

from opgraph.errors import Diagnostic, Error, Place, WrongCall
from opgraph.files.arrays import UNNAMED, as_f8, check_unnamed
from opgraph.inputs import datasets, photos
from opgraph.inputs.arguments import arrays_in, named_path
from opgraph.inputs.datasets import Data
from opgraph.inputs.decoders import Decode, decode_all
from opgraph.inputs.photos import Photo, Placement, UnreadablePhoto
from opgraph.inputs.random import random_input
from opgraph.inputs.recycling import Recycler
from opgraph.plan import Plan
from opgraph.sizes import Size, evaluate, named, names_in, solve
from opgraph.types import DTYPES, LIMITS, WHOLE, Arrays, is_float


@dataclass(frozen=True)
class Feed:
    """Values for every input of `plan`. Those in `batched` hold `count` samples along axis 0.

    A sample whose photo cannot be read is left out of every input, and its index joins `passed_over`.
    For the inputs that it names, `placements` gathers where each photo that has been read lies, by its index.
    """

    plan: Plan
    data: Mapping[str, Data]
    batched: tuple[str, ...]
    count: int
    labels: tuple[str, ...]
    passed_over: set[int] = field(default_factory=set)
    placements: Mapping[str, dict[int, Placement]] = field(default_factory=dict)
    random: tuple[str, ...] = ()  # the inputs that were not given

    @property
    def labels_read(self) -> list[str]:
        return [label for index, label in enumerate(self.labels) if index not in self.passed_over]

    @property
    def placements_read(self) -> dict[str, list[Placement]]:
        read = [index for index in range(self.count) if index not in self.passed_over]
        return {name: [found[index] for index in read] for name, found in self.placements.items()}

    @property
    def batch_axis(self) -> Size:
        """The size that the graph declares for its batches."""
        return _shapes(self.plan)[self.batched[0]][0] if self.batched else 1

    @property
    def batch_size(self) -> int:
        return max(evaluate(self.batch_axis, self.plan.dims), 1)

    @property
    def any_batch_size(self) -> bool:
        return any(self.batch_axis == named(name) for name in self.plan.dims)

    def whole(self) -> dict[str, np.ndarray]:
        if self._has_batches_of_photos:
            return self._first_batch(self.count, fill=False)
        return {name: self._typed(name, data.whole()) for name, data in self.data.items()}

    def batches(self, size: int, fill: bool) -> Generator[tuple[dict[str, np.ndarray], int], None, None]:
        """Inputs, and how many samples they hold. With `fill`, a short batch repeats them up to `size`."""
        rest = {
            name: self._typed(name, d.whole()) for name, d in self.data.items() if name not in self.batched
        }
        with closing(self._readable(size) if self._has_batches_of_photos else self._slices(size)) as batches:
            for parts in batches:
                count = len(parts[self.batched[0]]) if self.batched else 1
                chosen = np.arange(size) % count if fill and count < size else slice(count)
                yield rest | {name: self._typed(name, rows[chosen]) for name, rows in parts.items()}, count

    @property
    def _has_batches_of_photos(self) -> bool:
        return any(self.data[name].photos for name in self.batched)

    def _slices(self, size: int) -> Generator[dict[str, np.ndarray], None, None]:
        streams = {name: self.data[name].rows(size) for name in self.batched}
        for start in range(0, self.count, size):
            yield {name: next(rows)[: self.count - start] for name, rows in streams.items()}

    def _readable(self, size: int) -> Generator[dict[str, np.ndarray], None, None]:
        recycler = Recycler()

        def joined(name: str, rows: list[np.ndarray]) -> np.ndarray:
            return recycler.joined(rows) if self.data[name].photos else np.concatenate(rows)

        with closing(self._samples(size)) as samples:
            while batch := list(itertools.islice(samples, size)):
                yield {name: joined(name, [sample[name] for sample in batch]) for name in self.batched}
        if len(self.passed_over) == self.count:
            raise Error(f"none of the {self.count:,} photos can be read")

    def _samples(self, batch_size: int) -> Generator[dict[str, np.ndarray], None, None]:
        wanted = [index for index in range(self.count) if index not in self.passed_over]
        with ExitStack() as stack:
            decoders = {name: decode for name in self.batched if (decode := self.data[name].photos)}
            decoded = {
                name: stack.enter_context(closing(decode(wanted, batch_size)))
                for name, decode in decoders.items()
            }
            streams = {name: self.data[name].rows(1) for name in self.batched if name not in decoded}
            for index in range(self.count):
                rows = {name: next(stream) for name, stream in streams.items()}
                if index not in self.passed_over:
                    found = {name: next(stream) for name, stream in decoded.items()}
                    if pixels := self._pixels(index, found):
                        yield rows | pixels

    def _pixels(self, index: int, found: Mapping[str, Photo | UnreadablePhoto]) -> dict[str, np.ndarray]:
        """A sample's photos, each as a batch of one; or none, if one of them is unreadable."""
        pixels = {}
        for name, photo in found.items():
            if isinstance(photo, UnreadablePhoto):
                if self.count == 1:
                    raise photo
                self.passed_over.add(index)
                photos.pass_over(photo)
                return {}
            pixels[name] = photos.log_warnings(photo).pixels[None]
            if name in self.placements:
                self.placements[name][index] = photo.placement
        return pixels

    def first(self) -> dict[str, np.ndarray]:
        """The inputs of one call: all of the values, or one batch if they are photos."""
        return self._first_batch(self.batch_size, fill=True) if self.labels else self.whole()

    def _first_batch(self, size: int, *, fill: bool) -> dict[str, np.ndarray]:
        with closing(self.batches(size, fill)) as batches:
            return next(batches)[0]

    def plan_for(self, inputs: Arrays) -> Plan:
        """The plan, set to build for the sizes of `inputs`, which it checks."""
        return replace(self.plan, dims=self.plan.read_dims({name: a.shape for name, a in inputs.items()}))

    def _typed(self, name: str, array: np.ndarray) -> np.ndarray:
        """Floats convert to the declared float type, and integers to the declared one if they fit."""
        type = self.plan.graph.types[name]
        dtype = DTYPES[type.dtype]
        if array.dtype == UNNAMED and type.dtype == "f8":
            return as_f8(np.asarray(array), f"input {name}")
        if array.dtype == dtype or (is_float(array.dtype) and type.dtype not in LIMITS):
            with np.errstate(over="ignore"):
                return np.asarray(array, dtype)
        if array.dtype.kind in "iub" and type.dtype in WHOLE:
            low, high = LIMITS[type.dtype]
            if array.dtype != bool and (outside := array[(array < low) | (array > high)]).size:
                raise Error(f"input {name} holds {outside[0]}, which is outside {type.dtype}'s range")
            return np.asarray(array, dtype)
        hint = "it takes stored values, round(real / scale) + zero_point" if type.scale is not None else None
        raise Error(f"input {name} is {type.dtype}, but is given {array.dtype.name}", hint=hint)


def open_feed(
    plan: Plan,
    given: Iterable[str],
    seed: int | None = None,
    limit: int | None = None,
    option: str = "--input",
    *,
    samples: bool = False,
    decode: Decode = decode_all,
) -> Feed:
    """`given` holds `[NAME=]PATH`s. With a `seed`, inputs that are left out get random values.

    With `samples`, no results are joined, so inputs with as many rows are batched together under any name.
    """
    shapes = _shapes(plan)
    data: dict[str, Data] = {}
    for argument in given:
        for name, values in _opened(plan, argument, option, decode).items():
            if data.setdefault(name, values) is not values:
                raise WrongCall(f"{option}: input {name} is given twice")
            if values.unnamed:
                check_unnamed({f"input {name}": plan.graph.types[name].dtype}, Place(argument))
    labels = next((values.labels for values in data.values() if values.labels), ())
    leading = [
        name for name in sorted(data, key=lambda n: not data[n].labels) if data[name].shape and shapes[name]
    ]

    if seed is None and (lacking := [name for name in shapes if name not in data]):
        hint = f"give it as {option} {lacking[0]}=FILE" + ", or add --random" * (option == "--input")
        faults = [Diagnostic(f"no values for input {name}: {plan.graph.types[name]}") for name in lacking]
        raise Error([*faults[:-1], Diagnostic(faults[-1].message, hint=hint)])
    known = [pair for name, values in data.items() for pair in zip(shapes[name], values.shape, strict=False)]
    dims = {**plan.dims, **solve(known)}
    random = tuple(name for name in shapes if name not in data)
    for port in (port for port in plan.inputs if port.name in random):
        data[port.name] = datasets.of_array(random_input(plan, port, dims, seed or 0))

    batched = _batched(shapes, data, leading[0]) if leading else ()
    count = data[batched[0]].shape[0] if batched else 1
    if samples and batched and shapes[batched[0]][0] in (rows := _row_counts(plan)):
        alike = (name for name in leading if shapes[name][0] in rows and data[name].shape[0] == count)
        batched = tuple(dict.fromkeys([*batched, *alike]))
    boxed = [name for name, frame in photos.frames_of(plan).items() if frame.fit != "crop"]
    placements: dict = {name: {} for name in boxed if name in batched and data[name].photos}
    return Feed(plan, data, batched, min(count, limit or count), labels, placements=placements, random=random)


def _shapes(plan: Plan) -> dict[str, tuple[Size, ...]]:
    return {port.name: plan.port_shape(port) for port in plan.inputs}


def _row_counts(plan: Plan) -> set[Size]:
    """The named sizes that stand on first axes alone, and are tied to no other axis."""
    inner = names_in(*(size for shape in _shapes(plan).values() for size in shape[1:]))
    ties = [names_in(c.left - c.right) for c in plan.conditions if c.relation == "=="]
    tied = {name for names in ties if len(names) == 2 and names & inner for name in names}
    return {named(name) for name in plan.dims.keys() - inner - tied}


def _batched(shapes: Mapping[str, tuple[Size, ...]], data: Mapping[str, Data], first: str) -> tuple[str, ...]:
    """The inputs whose axis 0 counts the same samples as that of `first`; none if it is no batch."""
    size, count = shapes[first][0], data[first].shape[0]
    if names_in(size) & names_in(*(other for shape in shapes.values() for other in shape[1:])):
        return ()
    alike = [name for name, shape in shapes.items() if shape[:1] == (size,)]
    for name in alike:
        if data[name].shape[:1] != (count,) and (names_in(size) or data[name].labels):
            raise Error(f"input {first} has {count} samples but {name} has shape {list(data[name].shape)}")
    return tuple(name for name in alike if data[name].shape[:1] == (count,))


def _opened(plan: Plan, argument: str, option: str, decode: Decode) -> dict[str, Data]:
    inputs = [port.name for port in plan.inputs]
    name, path = named_path(inputs, argument)
    if not photos.names_photos(path) and (found := arrays_in(inputs, name, path)):
        return found
    if name is None:
        message = f"say which input takes {argument!r}, as NAME=PATH; the inputs are {', '.join(inputs)}"
        raise WrongCall(f"{option}: {message}")
    if (frame := photos.frames_of(plan).get(name)) is None:
        type = next(value.type for value in plan.graph.inputs if value.name == name)
        if type.dtype != "u8" and photos.image_shape(type, plan.dims):
            raise photos.needs_normalization(name, type, Place(str(path)))
        message = f"input {name} is {type}, so it takes no photos, which have rank 4 and 1 or 3 channels"
        raise Error(message, Place(str(path)), "give prepared values in a .npy file")
    return {name: datasets.of_photos(path, frame, decode)}
