"""Notices changed weights. A cheap test says that they may have changed, and digests say if they have."""

from __future__ import annotations

import functools
import gc
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from opgraph.torch.counters import mark, reader, table_reader
from opgraph.tracing.digests import digest_of

# By a tensor's id, the `touched` set of each watch on it.
_watchers: dict[int, list[set[int]]] = {}


class TensorWatch:
    """The `digests` of some tensors, which the caller keeps alive. Those of `earlier` are reused."""

    def __init__(self, tensors: Sequence[Any], earlier: TensorWatch | None = None) -> None:
        _listen()
        known = earlier._unchanged() if earlier else {}
        self._held = [weakref.ref(tensor) for tensor in tensors]
        self._touched = {id(tensor) for tensor in tensors if tensor.is_inference()}
        if self._touched and not earlier:
            message = (
                "weights that were made in inference mode do not count their changes, so every call compares "
            )
            warnings.warn(
                message + "them all, which is slow. Load and move the model outside it.", stacklevel=2
            )
        counted = [tensor for tensor in tensors if not tensor.is_inference()]
        ids = {id(tensor) for tensor in counted}
        for key in ids:
            _watchers.setdefault(key, []).append(self._touched)
        weakref.finalize(self, _forget, ids, self._touched)
        self._read = reader(counted)
        self._reading, self._marks = self._read(), {id(tensor): mark(tensor) for tensor in counted}
        self.digests = [known.get(id(tensor)) or digest_of(tensor) for tensor in tensors]

    def may_have_changed(self) -> bool:
        return bool(self._touched) or self._read() != self._reading

    def _unchanged(self) -> dict[int, Hashable]:
        alive = [
            (tensor, d)
            for held, d in zip(self._held, self.digests, strict=True)
            if (tensor := held()) is not None
        ]
        return {id(t): d for t, d in alive if id(t) not in self._touched and mark(t) == self._marks[id(t)]}


class ModuleWatch:
    """Two watches have equal `state` if the model had the same submodules, and weights of equal values."""

    def __init__(self, model: Any, earlier: ModuleWatch | None = None) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        registries: list[dict[str, Any]] = []
        self._tables: list[dict[str, Any]] = []  # those whose values are compared one by one
        weights: dict[tuple[str, str], Any] = {}
        for path, module in modules.items():
            tables = [module._parameters, module._buffers, module._modules, vars(module)]
            held = {k: v for table in tables for k, v in table.items() if isinstance(v, torch.Tensor)}
            weights |= {(path, key): tensor for key, tensor in held.items()}
            registries += [table for table in tables[:3] if table]
            self._tables += [vars(module)] * any(key in vars(module) for key in held)
            registries += [module._modules] * (hasattr(module, "append") and not module._modules)
        if (versions := table_reader(registries)) is None:
            self._tables += registries
        self._read_versions = versions or (lambda: None)
        self._versions = self._read_versions()
        self._entries = gc.get_referents(*self._tables)  # the quickest way to all their values
        self._weights = list(weights.values())
        self._tensors: TensorWatch = TensorWatch(self._weights, earlier._tensors if earlier else None)
        devices = [tensor.device for tensor in weights.values()]
        self.state = modules, list(weights), devices, self._tensors.digests

    def may_have_changed(self) -> bool:
        if self._read_versions() != self._versions:
            return True
        try:
            return gc.get_referents(*self._tables) != self._entries or self._tensors.may_have_changed()
        except (RuntimeError, ValueError):  # two entries are not one object, and compare element by element
            return True


def _touch(tensors: Iterable[Any]) -> None:
    for key in map(id, tensors):
        for touched in _watchers.get(key, ()):
            touched.add(key)


def _forget(ids: set[int], touched: set[int]) -> None:
    for key in ids:
        _watchers[key] = [other for other in _watchers[key] if other is not touched]
        if not _watchers[key]:
            del _watchers[key]


@functools.cache
def _listen() -> None:
    """Some common writes pass the version counters by: `.data`, a fused optimizer, and a norm's training."""
    data, norm = torch.Tensor.data, torch.nn.modules.batchnorm._NormBase

    def get(parameter: Any) -> Any:
        _touch([parameter])
        return data.__get__(parameter)

    def put(parameter: Any, value: Any) -> None:
        _touch([parameter])
        data.__set__(parameter, value)

    @functools.wraps(norm.train)
    def train(module: Any, mode: bool = True) -> Any:
        if module.training and not mode:
            _touch(module.buffers(recurse=False))
        return super(norm, module).train(mode)

    torch.nn.Parameter.data = property(get, put, doc=data.__doc__)
    norm.train = train
    register_optimizer_step_post_hook(
        lambda optimizer, *_: _touch(p for group in optimizer.param_groups for p in group["params"])
    )
