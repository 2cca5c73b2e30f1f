"""Small graphs for the tests of the GPU runtime, with seeded weights and inputs."""

import numpy as np
import pytest

import opgraph
import runtime
from opgraph.sizes import concrete
from opgraph.types import saturate
from opgraph.weights import random_weights

CONV = """opgraph 1
graph one(N=2) {
  input x: i8[N, 32, 9, 9](scale=0.05, layout=nhwc)
  param w: i8[32, 32, 3, 3](scale=0.002)
  param b: f32[32]
  output y = conv(x, w, pad=1) |> bias(b) |> relu |> requantize(scale=0.2)
}"""

BLOCK = """opgraph 1
block unit(x, taps) {
  param w: i8[32, 32, taps, taps](scale=0.001)
  param b: f32[32]
  return conv(x, w, pad=same) |> bias(b)
}
graph net(N=4, H=10) {
  input x: i8[N, 32, H, 12](scale=0.05, zero_point=3)
  param fc: i8[10, 32](scale=0.01)
  a = unit(x, 1) |> relu |> requantize(scale=0.02, zero_point=-128)
  b = unit(a, 3) |> relu |> requantize(scale=0.02, zero_point=-128)
  c = unit(b, 3) |> add(a) |> requantize(scale=0.05, zero_point=7)
  output p = max_pool(c, window=2)
  output logits = global_avg_pool(c) |> requantize(scale=0.05) |> flatten |> linear(fc)
}"""


def compiled(text, **dims):
    graph = opgraph.parse(text)
    return opgraph.compile(graph, random_weights(graph), dims)


def plan_of(statements):
    """A graph's statements, parted by line ends or semicolons, compiled with random weights."""
    return compiled("opgraph 1\ngraph g() {\n" + statements.replace(";", "\n") + "\n}")


def inputs_for(plan, seed=0, **dims):
    random, arrays = np.random.default_rng(seed), {}
    for port in plan.inputs:
        shape, dtype = concrete(plan.port_shape(port), plan.dims | dims), plan.tensors[port.tensor].dtype
        spread = 40 if dtype in ("i8", "u8", "f8") else 1
        arrays[port.name] = saturate(random.standard_normal(shape) * spread + 128 * (dtype == "u8"), dtype)
    return arrays


def assert_as_on_cpu(plan, inputs, outputs):
    expected = runtime.execute(plan, inputs, device="cpu")
    assert outputs.keys() == expected.keys()
    for name, array in outputs.items():
        array = array if isinstance(array, np.ndarray) else array.get()
        assert array.dtype == expected[name].dtype
        np.testing.assert_array_equal(array, expected[name], err_msg=name)


def assert_like_the_cpu(plan, inputs, outputs, tolerance=1e-3):
    """The same bytes if the plan is exact, and otherwise a `y` within `tolerance` of the CPU's norm."""
    if all(map(plan.is_exact, plan.steps)):
        assert_as_on_cpu(plan, inputs, outputs)
        return
    got, expected = (each["y"].astype(np.float64) for each in (outputs, runtime.execute(plan, inputs, "cpu")))
    assert np.linalg.norm(got - expected) <= tolerance * np.linalg.norm(expected)


def addresses(view):
    """Each element's place in the buffer."""
    steps = (index * stride for index, stride in zip(np.indices(view.shape), view.strides, strict=True))
    return view.offset + sum(steps, np.zeros(view.shape, int))


def require_hopper():
    from runtime.gpu.device import driver

    if driver.current_target().capability != 90:
        pytest.skip("it needs a Hopper GPU")
