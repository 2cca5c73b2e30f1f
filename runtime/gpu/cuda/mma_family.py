"""Which of the mma.sync kernels are offered for a conv or matmul, and how many tilings of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from runtime.gpu.cuda import mma, mma_conv, mma_halo, mma_split
from runtime.gpu.cuda.hopper_matmul import Quantized
from runtime.gpu.problem.candidates import Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit

MOST_TILINGS = 5
MOST_OF_A_KERNEL = 3  # while another is in the running
HOPELESS = 2.0  # times the best's cycles


def offers(
    problem: Problem, target: Target, quantized: Quantized | None = None, most: int = MOST_TILINGS
) -> Iterator[Offer | Refusal]:
    """The likely best first. With `quantized`, the problem's own result is never stored."""
    try:
        found = _estimates(mma.as_conv(problem), target, quantized)
    except Unfit as unfit:
        yield Refusal("cuda", "mma_conv", str(unfit))
        return
    if problem.chosen:
        yield from (offer for _, offer in found if problem.chosen.endswith(offer.name))
        return
    found.sort(key=lambda pair: pair[0])
    hopeful = [offer for cycles, offer in found if cycles <= HOPELESS * found[0][0]]
    kernels = [offer.name.split()[0] for offer in hopeful]
    order = sorted(range(len(hopeful)), key=lambda i: kernels[:i].count(kernels[i]) >= MOST_OF_A_KERNEL)
    yield from (hopeful[i] for i in order[:most])


def _estimates(conv: mma.Conv, target: Target, quantized: Quantized | None) -> list[tuple[float, Offer]]:
    """Every tiling, with its cycles."""
    if conv.outputs.product.block % 32:
        raise Unfit("its blocks are no multiple of 32 terms")
    found = [
        (mma_conv.cycles(conv, t, target), f"mma_conv {t}", partial(mma_conv.launches, conv, t, quantized))
        for t in mma_conv.tilings(conv, target, quantized)
    ]
    for name, kernel in {} if quantized else {"mma_split": mma_split, "mma_halo": mma_halo}.items():
        found += [
            (kernel.cycles(conv, t, target), f"{name} {t}", partial(kernel.launches, conv, t))
            for t in kernel.tilings(conv, target)
        ]
    if not found:
        raise Unfit("no tile has room for its blocks or its operands")
    return [(cycles, Offer("cuda", name, make)) for cycles, name, make in found]
