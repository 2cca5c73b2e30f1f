"""Which of the mma.sync kernels are offered for a conv or matmul, and how many tilings of each."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from runtime.gpu.cuda import mma, mma_conv, mma_halo, mma_split
from runtime.gpu.cuda.hopper_matmul import Quantized
from runtime.gpu.problem.candidates import Offer, Problem, Refusal, Target
from runtime.gpu.problem.unfit import Unfit

KERNELS = {"mma_conv": mma_conv, "mma_split": mma_split, "mma_halo": mma_halo}
MOST_TILINGS, MOST_BESIDE_HOPPERS = 5, 3
WIDEST_GROUP = 32
HOPELESS = 2.0  # times the best's cycles


def offers(
    problem: Problem, target: Target, quantized: Quantized | None = None, most: int = MOST_TILINGS
) -> Iterator[Offer | Refusal]:
    """The likely best first. With `quantized`, the problem's own result is never stored."""
    try:
        found = _estimates(replace(mma.as_conv(problem), quantized=quantized), target)
    except Unfit as unfit:
        yield Refusal("cuda", "mma_conv", str(unfit))
        return
    found.sort(key=lambda pair: pair[0])
    hopeful = [offer for cycles, offer in found if cycles <= HOPELESS * found[0][0]]
    kernels = [offer.name.split()[0] for offer in hopeful]
    # No kernel takes much more than half of the places while another is in the running.
    order = sorted(range(len(hopeful)), key=lambda i: kernels[:i].count(kernels[i]) > most // 2)
    yield from (hopeful[i] for i in order[:most])


def narrow_offers(problem: Problem, target: Target) -> Iterator[Offer | Refusal]:
    """For a conv whose groups are too narrow to fill a wgmma, so that they compete with Hopper's kernel."""
    w = problem.sources[1]
    if (
        problem.product.form == "conv"
        and w.dtype == "i8"
        and problem.product.groups > 1
        and w.shape[1] <= WIDEST_GROUP
    ):
        yield from offers(problem, target, most=MOST_BESIDE_HOPPERS)


def _estimates(conv: mma.Conv, target: Target) -> list[tuple[float, Offer]]:
    """Every tiling, or the one that an earlier build chose, with its cycles."""
    if conv.outputs.product.block % 32:
        raise Unfit("its blocks are no multiple of 32 terms")
    found, chosen = [], conv.outputs.chosen
    for name, kernel in KERNELS.items():
        if (chosen and name not in chosen) or (conv.quantized and kernel is not mma_conv):
            continue
        for tiling in kernel.tilings(conv, target):
            offer = Offer("cuda", f"{name} {tiling}", partial(kernel.launches, conv, tiling))
            if not chosen or chosen.endswith(offer.name):
                found.append((kernel.cycles(conv, tiling, target), offer))
    if not found:
        raise Unfit("no tile has room for its blocks or its operands")
    return found
