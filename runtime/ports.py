"""The rules on the caller's arrays, which are the same on every device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from opgraph.errors import Diagnostic, Error, did_you_mean
from opgraph.ops.indexing import stray_index
from opgraph.plan import Plan, Port
from opgraph.plan.indices import IndexInput
from opgraph.sizes import concrete, evaluate, show
from opgraph.steps import Move
from opgraph.types import DTYPES, as_numpy
from runtime.overlaps import footprint, overlapping

Launcher: TypeAlias = Callable[[list[int], int], None]  # takes each port's address, and a stream's handle


def named(ports: Sequence[Port], given: Any) -> Any:
    """One array as a dict, where there is one port. All else is left for `check_names` to judge."""
    return {ports[0].name: given} if len(ports) == 1 and is_array(given) else given


def is_array(value: Any) -> bool:
    protocols = ("__array__", "__dlpack__", "__cuda_array_interface__")
    return not isinstance(value, Mapping) and any(hasattr(value, name) for name in protocols)


def check_names(plan: Plan, inputs: object, out: object) -> None:
    if not isinstance(inputs, Mapping) or not (out is None or isinstance(out, Mapping)):
        example = ", ".join(f"{port.name!r}: array" for port in plan.inputs)
        message = "inputs and out= must be dicts of arrays by name, or an array where there is only one"
        raise Error(message, hint=f"the inputs are {{{example}}}")
    faults = [Diagnostic(f"input {port.name} is missing") for port in plan.inputs if port.name not in inputs]
    for role, given, ports in (("input", inputs, plan.inputs), ("output", out or {}, plan.outputs)):
        known = dict.fromkeys(port.name for port in ports)
        for name in given:
            if name not in known:
                hint = did_you_mean(str(name), known) or f"its {role}s are {', '.join(known) or 'none'}"
                faults.append(Diagnostic(f"{plan.name} has no {role} {name}", hint=hint))
    if faults:
        raise Error(faults)


def check_arrays(plan: Plan, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, int]:
    """Checks dtypes and shapes, and gives the named sizes."""
    faults = []
    for role, given, ports in (("input", inputs, plan.inputs), ("out", out, plan.outputs)):
        for port in ports:
            wanted, array = plan.tensors[port.tensor].dtype, given.get(port.name)
            if array is None or array.dtype == DTYPES[wanted]:
                continue
            if not (wanted == "f8" and array.dtype == np.uint8 and not isinstance(array, np.ndarray)):
                faults.append(Diagnostic(f"{role} {port.name} is {array.dtype} but must be {DTYPES[wanted]}"))
    if faults:
        raise Error(faults)
    dims = plan.read_dims({name: tuple(array.shape) for name, array in inputs.items()})
    for port in plan.outputs:
        shape = concrete(plan.port_shape(port), dims)
        if (array := out.get(port.name)) is None:
            continue
        if tuple(array.shape) != shape:
            raise Error(f"out {port.name} has shape {show(array.shape)} but must be {show(shape)}")
        if array.size and any(n > 1 and not stride for n, stride in zip(shape, array.strides, strict=True)):
            raise Error(f"out {port.name} is broadcast, so its elements share memory")
    return dims


def check_indices(
    uses: Iterable[IndexInput], inputs: Mapping[str, np.ndarray], dims: Mapping[str, int]
) -> None:
    """For arrays on the host. To look into one on the GPU, the call would have to wait for it."""
    for use in uses:
        if stray := stray_index(inputs[use.name], size := evaluate(use.size, dims)):
            raise Error(
                f"input {use.name} holds {stray}, but axis {use.axis} of {use.table} has {size} entries"
            )


def check_overlaps(plan: Plan, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> None:
    """An `out=` array may be an input only where a pointwise step is that input's last reader."""
    written = [port for port in plan.outputs if out.get(port.name) is not None]
    if not written:
        return
    ports = [*written, *plan.inputs]
    footprints = [footprint(out[port.name]) for port in written]
    footprints += [footprint(inputs[port.name]) for port in plan.inputs]
    readers: dict[str, list[int]] = {}
    for i, j in overlapping(footprints, len(written)):
        port, other = ports[i], ports[j]
        if j < len(written):
            raise Error(f"out {port.name} and out {other.name} share memory")
        readers = readers or _readers(plan)
        same = footprints[i] == footprints[j] and port.nhwc == other.nhwc
        if not (same and _is_last_pointwise_reader(plan, readers, other, port)):
            hint = "out= may be an input only where a pointwise step of the same layout reads it last"
            raise Error(f"out {port.name} shares memory with input {other.name}", hint=hint)


def logical(array: Any, port: Port) -> Any:
    """The caller's array with its axes in logical order."""
    return array.transpose(0, 3, 1, 2) if port.nhwc else array


def outward(array: Any, port: Port) -> Any:
    """A logical array with its axes as the caller has them."""
    return array.transpose(0, 2, 3, 1) if port.nhwc else array


def host_array(value: Any, what: str) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array__"):
        try:
            array = as_numpy(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise Error(f"{what} cannot be read as a NumPy array: {error}") from None
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    raise Error(f"{what} must be an array, not {type(value).__name__}")


def host_out(value: Any, name: str) -> np.ndarray:
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        raise Error(f"out {name} must be a writeable NumPy array, as the inputs are on the host")
    return value


def is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (2, 13)  # CUDA, and CUDA managed
    return hasattr(value, "__cuda_array_interface__")


def _readers(plan: Plan) -> dict[str, list[int]]:
    """The indices of the steps that read each tensor."""
    readers: dict[str, list[int]] = {}
    for index, step in enumerate(plan.steps):
        for tensor in step.reads:
            readers.setdefault(tensor, []).append(index)
    return readers


def _is_last_pointwise_reader(plan: Plan, readers: Mapping[str, list[int]], source: Port, port: Port) -> bool:
    views, pending, latest = {source.tensor}, [source.tensor], -1
    while pending:
        for index in readers.get(pending.pop(), ()):
            step, latest = plan.steps[index], max(latest, index)
            # A back end may run a move as a view of the same memory.
            if isinstance(step.head, Move) and step.result not in views:
                views.add(step.result)
                pending.append(step.result)
    if latest < 0 or (last := plan.steps[latest]).result != port.tensor or last.head is not None:
        return False
    return all(o.tensor == source.tensor and not o.trailing for o in last.operands if o.tensor in views)
