"""`opgraph.torch.compile`, and the module that it gives."""

from __future__ import annotations

import inspect
import logging
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from opgraph import compiler
from opgraph.errors import Diagnostic, Error, did_you_mean
from opgraph.ir import Graph
from opgraph.ops import OPS
from opgraph.plan import Plan
from opgraph.quantizer.api import quantize
from opgraph.quantizer.recipe import DTYPES, HALVES
from opgraph.torch.runner import ENGINE_OPTIONS, MAX_VARIANTS, Route, Runner, check_options, remember
from opgraph.torch.watch import ModuleWatch
from opgraph.tracing.calls import Call, bound, example_in
from opgraph.tracing.export import choices_of_axes, warn_of_training
from opgraph.tracing.structure import Builder, builder, flatten
from opgraph.tracing.trace import trace
from runtime import Engine

_log = logging.getLogger("opgraph")

SAMPLES = 512  # a loader may hold a whole training set
_QUANTIZER_OPTIONS = tuple(
    name
    for name, parameter in inspect.signature(quantize).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in ("device", "dtype")
)


def compile(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    data: Any = None,
    dtype: str | None = None,
    zero_padding: bool = False,
    **options: Any,
) -> CompiledModule:
    """A module that computes what `model` does in eval mode, on opgraph's engine.

    `args` and `kwargs` are an example call. `args` may also be one tensor, or a dict of keyword arguments.
    With neither, the first batch of `data` is the example. `data` is as for `opgraph.quantize`.
    `dtype` is "i8", "f8", "f16", "bf16", or "f32" for the model's own precision. By default it is "i8" with
    data, and 16 bits without. `options` are those of `runtime.Engine` and of `opgraph.quantize`.
    `zero_padding` is as for `opgraph.compile`.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule | CompiledModule):
        raise Error(f"the model must be a plain torch.nn.Module, not {type(model).__name__}")
    check_options(options, (*ENGINE_OPTIONS, *_QUANTIZER_OPTIONS))
    if dtype is not None and dtype not in (known := (*DTYPES, "f32")):
        raise Error(
            f"dtype must be {', '.join(DTYPES)} or f32, not {dtype!r}", hint=did_you_mean(str(dtype), known)
        )
    if dtype in ("i8", "f8") and data is None:
        raise Error(f"dtype {dtype} needs data to calibrate on", hint="f16, bf16 and f32 need none")
    if not (kwargs is None or isinstance(kwargs, Mapping)):
        raise Error(f"kwargs must be a dict, not {type(kwargs).__name__}")
    if isinstance(args, Mapping):
        args, kwargs = (), {**args, **(kwargs or {})}
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    first_pass = data
    if args or kwargs:
        example = bound(model, args, kwargs or {})
    elif data is None:
        raise Error("compile needs an example input", hint="opgraph.torch.compile(model, (example,))")
    else:
        example, first_pass = example_in(model, data)
    warn_of_training(model)
    example = replace(example, tensors=[tensor.detach().clone() for tensor in example.tensors])
    return CompiledModule(model, example, _Recipe(data, dtype, options, zero_padding), first_pass)


@dataclass(frozen=True)
class _Recipe:
    data: Any
    dtype: str | None
    options: Mapping[str, Any]
    zero_padding: bool

    def lowered(self, graph: Graph, data: Any, device: Any) -> Graph:
        dtype, data = self.dtype or ("i8" if self.calibrates else "f16"), data if self.calibrates else None
        types = {graph.types[node.name].dtype for node in graph.nodes if OPS[node.op].is_product}
        if dtype == "f32" or (self.dtype is None and data is None and "f32" not in types):
            return graph
        given = {name: value for name, value in self.options.items() if name in _QUANTIZER_OPTIONS}
        device = self.options.get("device", str(device))
        return quantize(graph, data, dtype=dtype, device=device, **{"limit": SAMPLES, **given}).graph

    @property
    def calibrates(self) -> bool:
        return self.data is not None and self.dtype not in ("f32", *HALVES)


@dataclass(frozen=True)
class _Variant:
    """What is compiled from one example."""

    runner: Runner
    result: Builder


@dataclass(frozen=True)
class _Build:
    """All that is made from one state of the weights. The first variant is for the caller's own example."""

    variants: list[_Variant]
    weights: tuple[Any, Any] | None  # the dtype and the device of the first float parameter
    routes: dict[Any, tuple[Route, Builder]] = field(default_factory=dict)


class CompiledModule(torch.nn.Module):
    """Is called as `model` is, and compiles again when its weights change. Results have no gradients."""

    _build: _Build
    _watch: ModuleWatch

    def __init__(self, model: Any, example: Call, recipe: _Recipe, data: Any) -> None:
        super().__init__()
        self.model, self.training = model, model.training
        self._recipe, self._lock = recipe, threading.Lock()
        self._compile(example, data, ModuleWatch(model))

    @property
    def graph(self) -> Graph:
        """The graph that runs, with its weights."""
        return self._current().variants[0].runner.trace.graph

    @property
    def plan(self) -> Plan:
        return self.engine.plan

    @property
    def engine(self) -> Engine:
        return self._current().variants[0].runner.engine

    @property
    def config(self) -> Any:
        """A Hugging Face model's, where its callers look up labels and lengths."""
        return self.model.config

    def refresh(self) -> None:
        """Compiles again, after a change that cannot be seen, such as a new hook or a write through NumPy."""
        with self._lock:
            self._recompile(ModuleWatch(self.model))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.forward)(*args, **kwargs)
        build = self._current()
        tensors: list[Any] = []
        key = [flatten(args, tensors), flatten(kwargs, tensors) if kwargs else None]
        for tensor in tensors:
            key += (tensor.shape, tensor.dtype, tensor.device)
            if tensor.requires_grad and torch.is_grad_enabled():
                warnings.warn("no gradient flows back through a compiled module to its input", stacklevel=4)
        if (found := build.routes.get(known := tuple(key))) is None:
            with self._lock:  # a trial of the model must not meet its export
                found = remember(build.routes, known, self._route(build, bound(self.model, args, kwargs)))
        route, result = found
        return result(route(tensors))

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Error("a compiled module cannot be pickled or copied", hint="save its .model or its .plan")

    def _route(self, build: _Build, call: Call) -> tuple[Route, Builder]:
        """Shapes that no variant takes get one of their own, unless it would have to be calibrated."""
        first = build.variants[0].runner
        order = first.example.order_in(call)
        first.check_kinds(given := [call.tensors[place] for place in order])
        faults: list[Diagnostic] = []
        for variant in build.variants:
            try:
                return variant.runner.route(call.tensors, order), variant.result
            except Error as error:
                faults = faults or list(error.diagnostics)
        if self._recipe.calibrates or len(build.variants) == MAX_VARIANTS:
            raise Error(
                [*faults[:-1], replace(faults[-1], hint="compile again, with an example of this shape")]
            )
        example = replace(first.example, tensors=[tensor.detach().clone() for tensor in given])
        try:
            variant = self._variant(example, None, image_sizes=True)
        except Error as error:
            raise Error([*faults, *error.diagnostics]) from None
        build.variants.append(variant)
        return variant.runner.route(call.tensors, order), variant.result

    def _current(self) -> _Build:
        if self._watch.may_have_changed():
            with self._lock:
                watch = ModuleWatch(self.model, self._watch)
                if watch.state == self._watch.state:
                    self._watch = watch
                else:
                    _log.warning("the model's weights have changed, so it is compiled again")
                    self._recompile(watch)
        return self._build

    def _recompile(self, watch: ModuleWatch) -> None:
        if self._recipe.calibrates and isinstance(self._recipe.data, Iterator):
            hint = "give data that can be read again, such as a list or a DataLoader"
            raise Error("the model has changed, and the data to calibrate it on is used up", hint=hint)
        example = self._build.variants[0].runner.example
        before, now = self._build.weights, _first_weights(self.model)
        if before and now:  # the example follows .to() and .half()
            tensors = [t.to(now[1], now[0] if t.dtype == before[0] else t.dtype) for t in example.tensors]
            example = replace(example, tensors=tensors)
        self._compile(example, self._recipe.data, watch)

    def _compile(self, example: Call, data: Any, watch: ModuleWatch) -> None:
        recipe = self._recipe
        image_sizes = recipe.calibrates or bool({"H", "W"} & set(recipe.options.get("sizes") or ()))
        variant = self._variant(example, data, image_sizes=image_sizes, sizes=recipe.options.get("sizes"))
        self._build = _Build([variant], _first_weights(self.model))
        self._watch = ModuleWatch(self.model, watch)

    def _variant(self, example: Call, data: Any, *, image_sizes: bool, sizes: Any = None) -> _Variant:
        traced = trace(self.model, example, choices_of_axes(example.tensors, image_sizes=image_sizes))
        traced = replace(traced, graph=self._recipe.lowered(traced.graph, data, traced.device))
        options = {name: value for name, value in self._recipe.options.items() if name in ENGINE_OPTIONS}
        plan = compiler.compile(traced.graph, zero_padding=self._recipe.zero_padding)
        runner = Runner(self.model, example, traced, plan, options | {"sizes": sizes})
        return _Variant(runner, builder(traced.result))


def _first_weights(model: Any) -> tuple[Any, Any] | None:
    weights = (*model.parameters(), *model.buffers())
    return next(((weight.dtype, weight.device) for weight in weights if weight.is_floating_point()), None)
