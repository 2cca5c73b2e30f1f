"""Runs a transposed conv as one launch of any conv kernel for each of its phases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from runtime.gpu.cuda.staging import arranged
from runtime.gpu.problem import transposed
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal
from runtime.gpu.problem.views import channels_last

MOST_OFFERS = 3  # each has a kernel to compile for every phase


def offers(problem: Problem, offers_for: Callable[[Problem], Iterable[Offer | Refusal]]) -> Iterator[Offer]:
    """The best offers for each phase together, then the second best, and so on."""
    x, staging = problem.sources[0], list[Launch]()
    margins = ((0, 0), (0, -x.shape[1] % 16), *transposed.border(problem))
    image = arranged(x, channels_last(x.rank), staging, margins, problem.product.x_fill, signed=True)
    convs = transposed.as_phases(replace(problem, chosen=""), image)
    convs.sort(key=lambda conv: -math.prod(conv.sources[1].shape))
    found = (
        [offer for offer in offers_for(conv) if isinstance(offer, Offer)][:MOST_OFFERS] for conv in convs
    )
    for parts in zip(*found, strict=False):
        yield Offer("cuda", f"phases of {parts[0].name}", partial(_launches, staging, parts))


def _launches(staging: Sequence[Launch], parts: Sequence[Offer]) -> list[Launch]:
    return [*staging, *(launch for part in parts for launch in part.make())]
