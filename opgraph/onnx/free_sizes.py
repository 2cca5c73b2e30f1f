"""The sizes that a model leaves free: their names, their defaults, and what its ops force them to be."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Mapping, Sequence, Set

from opgraph.dims import Shapes, merged_dims
from opgraph.ir import fresh_name
from opgraph.onnx.model import Model
from opgraph.onnx.signs import Signs
from opgraph.onnx.size_search import equated, forced_name, satisfying
from opgraph.sizes import Condition, Size, named, names_in
from opgraph.syntax.spelling import is_bare

_MADE_UP = re.compile(r"|unk__\d+|None|\?|-1|s\d+")  # what exporters call a size that has no name
_NO_LABEL = ("", "None", "?", "-1")  # two of these need not be one size
_USUAL = {2: 128, 3: 128, 4: 224, 5: 32}  # by rank, past the first axis
_SMALL = 8  # at higher ranks
MAX_MOVES = 8  # imports that are done again because a default moved under a slice


class FreeSizes:
    """What is known of a model's free sizes. It grows over several imports: see `revise`.

    `defaults` has a value for each name, and meets every condition so far. Those that the caller gave, in
    `dims` or with data, never move. The others are our guesses, and move wherever the ops need them.
    """

    def __init__(
        self, model: Model, nhwc: Container[str], dims: Mapping[str, int], data: Shapes, signs: Signs
    ) -> None:
        self.signs = signs
        self._axes, self._usual, self._made_up, self._like_n = _named_axes(model, nhwc)
        shapes = ((port.name, port.shape or ()) for port in model.inputs)
        self._labels = {
            label: (port, axis)
            for port, shape in shapes
            for axis, label in enumerate(shape)
            if isinstance(label, str) and label not in _NO_LABEL
        }
        self._batches = {name for (_, axis), name in self._axes.items() if not axis}
        seen: dict[str, int] = {}
        self._fixable = set(dims) | (self._like_n if "N" in dims else set())
        for port in model.inputs:
            shape = data.get(port.name, ())
            for axis, size in enumerate(shape if len(shape) == len(port.shape or ()) else ()):
                if name := self._axes.get((port.name, axis)):
                    self._fixable.add(name)
                    seen |= {name: size} if size is not None else {}
        like_n = dict.fromkeys(self._like_n, dims["N"]) if "N" in dims else {}
        self.defaults = merged_dims(self._usual | like_n | seen, dims)
        self._dims, self._held = set(dims), {*seen, *dims}
        self._stands_for: dict[str, int | str] = {}
        self._moves = 0
        self._forget()

    def of_axis(self, port: str, axis: int) -> Size:
        size = self._resolved(self._axes[port, axis])
        return size if isinstance(size, int) else named(size)

    def by_label(self) -> dict[str, Size]:
        """The sizes that the model's inputs name, by the model's names."""
        return {label: self.of_axis(*axis) for label, axis in self._labels.items()}

    def free(self) -> dict[str, int]:
        """The names that are left, with their defaults."""
        return {name: value for name, value in self.defaults.items() if name not in self._stands_for}

    def are_given(self, names: Set[str]) -> bool:
        """Whether the caller has values for all of `names`, which an op may then ask for."""
        return names <= self._fixable

    def record(self, conditions: Iterable[Condition], *, tentative: bool = False) -> None:
        """Keeps conditions that hold. A tentative one is there only because the defaults are as they are."""
        kept = self._tentative if tentative else self._conditions
        kept |= {(c.left - c.right, c.relation): c for c in conditions}

    def fit(self, conditions: Sequence[Condition]) -> bool:
        """Moves our guesses until `conditions` hold too, and says whether they do."""
        if not any(c.fault(self.defaults) for c in conditions):
            return True
        needed = [*conditions, *self._conditions.values()]
        for tentative in [list(self._tentative.values())] * bool(self._tentative) + [[]]:
            if found := satisfying(needed + tentative, self.defaults, self._held, self._batches):
                self.defaults.update(found)
                self._moved = True
                return True
        return False

    def give_up_on(self, conditions: Sequence[Condition]) -> set[str]:
        """Notes conditions that cannot be met, and gives the guesses that they involve."""
        names = names_in(*(c.left - c.right for c in conditions if c.fault(self.defaults)))
        self._ones |= {name for name in names & self._held if self.defaults[name] == 1}
        return names - self._held

    def revise(self, wanted: Set[str], *, refused: bool) -> bool:
        """Takes in what an import found, and says whether to do it again. Ops need `wanted` as numbers."""
        before = dict(self._stands_for)
        again = self._moved and (refused or bool(self._tentative)) and self._moves < MAX_MOVES
        self._moves += again
        if not (again and self._tentative):  # a slice may now cut otherwise, and force other sizes
            self._apply_forced(wanted)
        if not again and self._stands_for == before:
            # As a number, a size of 1 broadcasts.
            self._fix((wanted & self._fixable) - self._like_n - {"N"} | self._ones)
        if not again and self._stands_for == before and wanted & (self._like_n | {"N"}):
            self._join_batches()
        if not again and self._stands_for == before:
            self._fix(wanted & self._fixable)
        self._forget()
        return again or self._stands_for != before

    def _forget(self) -> None:
        self._conditions: dict[tuple, Condition] = {}
        self._tentative: dict[tuple, Condition] = {}
        self._ones: set[str] = set()
        self._moved = False

    def _apply_forced(self, wanted: Set[str]) -> None:
        """A name that the caller could rely on stays, unless an op cannot do with it."""
        met = [c for c in self._conditions.values() if not c.fault(self.defaults)]
        for pair in filter(None, map(equated, met)):
            names = [name for name in self.free() if name in map(self._resolved, pair)]
            spare = [n for n in names if n in self._made_up - self._dims - {"N"}]
            if len({self._usual[n] for n in names}) == 1:  # as they are, the caller may set both
                spare = [n for n in spare if n in self._like_n or wanted & set(names)]
            spare = spare or [n for n in names if n in wanted and n != "N"]
            if len(names) == 2 and spare:
                self._join(spare[-1], names[names[0] == spare[-1]])
        for name in map(self._resolved, filter(None, map(forced_name, met))):
            if isinstance(name, str):
                unusual = self.defaults[name] != self._usual[name] and name not in self._dims
                self._fix({name} if unusual or name in wanted else set())

    def _join_batches(self) -> None:
        """Where shape arithmetic mixes the batch sizes that have no name, they are taken to be one."""
        free = self.free()
        for name in sorted(self._like_n & free.keys() - self._dims):
            if free[name] == free.get("N"):
                self._join(name, "N")

    def _join(self, name: str, other: str) -> None:
        self._stands_for[name] = other
        for names in (self._held, self._fixable):
            names |= {other} if name in names else set()

    def _fix(self, names: Set[str]) -> None:
        self._stands_for |= {name: value for name, value in self.free().items() if name in names}

    def _resolved(self, size: int | str) -> int | str:
        while isinstance(size, str) and size in self._stands_for:
            size = self._stands_for[size]
        return size


def _named_axes(
    model: Model, nhwc: Container[str]
) -> tuple[dict[tuple[str, int], str], dict[str, int], set[str], set[str]]:
    """The name of each free size by input and axis, each name's usual value, the names that we made up, and
    those of them that are first axes after the one called N.
    """
    axes: dict[tuple[str, int], str] = {}
    by_label: dict[str, str] = {}
    usual: dict[str, int] = {}
    made_up, like_n = set[str](), set[str]()
    labels = {size for port in model.inputs for size in port.shape or () if isinstance(size, str)}
    for port in model.inputs:
        rank = len(port.shape or ())
        letters = "NHWC" if port.name in nhwc else {3: "NTC", 4: "NCHW", 5: "NCDHW"}.get(rank, "NT")
        for axis, label in enumerate(port.shape or ()):
            if isinstance(label, int):
                continue
            ours = label in model.default_sizes
            unnamed = bool(_MADE_UP.fullmatch(label))
            if label in by_label:
                name = by_label[label]
            elif not axis and not ours and "N" not in usual:
                name = "N"
            elif not axis and not ours and unnamed:
                like_n.add(name := fresh_name("N", {*usual, *labels}))
            else:
                name = fresh_name(
                    label if is_bare(label) and not unnamed else letters[axis : axis + 1] or "S", usual
                )
            if label not in _NO_LABEL:
                by_label[label] = name
            made_up |= {name} if unnamed else set()
            axes[port.name, axis] = name
            usual.setdefault(name, model.default_sizes.get(label, _USUAL.get(rank, _SMALL) if axis else 1))
    return axes, usual, made_up, like_n
