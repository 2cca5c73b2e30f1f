"""Times attention beside PyTorch's in fp16, on q, k and v that are slices of one tensor.

python benchmarks/attention.py
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial

import cupy
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import opgraph
import runtime
from runtime.gpu.device.clocks import time_each

# The batch, the tokens, the heads and their width.
SHAPES = [(256, 197, 12, 64), (256, 128, 12, 64), (512, 128, 12, 32), (16, 1500, 6, 64)]


def ours(x: torch.Tensor, heads: int) -> tuple[Callable[[], object], str]:
    """A call and its kernel. The last sample is compared with the CPU's."""
    (batch, tokens, width), integer = x.shape, x.dtype == torch.int8
    q, k, v = (f"slice(x, [{i * width // 3}], [{(i + 1) * width // 3}], [2])" for i in range(3))
    plan = opgraph.compile(
        opgraph.parse(f"""opgraph 1
        graph layer(N={batch}) {{
          input x: {"i8" if integer else "f16"}[N, {tokens}, {width}]{"(scale=0.03)" * integer}
          output y = attention({q}, {k}, {v}, heads={heads}) {"|> requantize(scale=0.01)" * integer}
        }}""")
    )
    engine = runtime.Engine(plan, "cuda")
    out = engine(inputs := {"x": cupy.from_dlpack(x)})  # the host takes far less time for CuPy's arrays
    expected = runtime.execute(plan, {"x": x[-1:].cpu().numpy()}, device="cpu")["y"]
    np.testing.assert_allclose(out["y"][-1:].get(), expected, rtol=0, atol=0 if integer else 2e-3)
    return lambda: engine(inputs, out), engine.explain()[-1].kernel


def peer(x: torch.Tensor, heads: int, backend: SDPBackend) -> None:
    with sdpa_kernel(backend):
        torch.nn.functional.scaled_dot_product_attention(
            *x.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        )


def microseconds(call: Callable[[], object]) -> float:
    """Of calls that are queued back to back, so an idle host's time is hidden."""
    return statistics.median(time_each(lambda: [call() for _ in range(10)], 12)[2:]) * 1e5


def main() -> None:
    print(torch.cuda.get_device_name())
    for batch, tokens, heads, depth in SHAPES:
        x = torch.randn(batch, tokens, 3 * heads * depth, device="cuda").half()
        calls = [ours((x / 0.03).round().clamp(-128, 127).to(torch.int8), heads), ours(x, heads)]
        for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
            calls.append((partial(peer, x, heads, backend), f"PyTorch's {backend.name}"))
        for call, name in calls:
            print(f"{batch}×{heads}×{tokens}×{depth}, {name}: {microseconds(call):.1f} µs", flush=True)


if __name__ == "__main__":
    main()
