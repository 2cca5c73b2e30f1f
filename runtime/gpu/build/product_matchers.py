"""Finds the kernels for a conv or matmul, alone or with the steps beside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

from opgraph.steps import (
    Product,
)
from runtime.gpu.cuda import (
    blocks,
    chains,
    depthwise,
    depthwise_mma,
    depthwise_tiles,
    gated_conv,
    hopper_chain,
    hopper_conv,
    hopper_matmul,
    hopper_stem,
    mma_chain,
    mma_family,
    patches,
    phases,
    pixels,
    products,
    separable,
    stem,
    wgmma,
)
from runtime.gpu.cudnn import batches, lowering
from runtime.gpu.problem import transposed
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal, Target
from runtime.gpu.problem.epilogues import with_epilogues_joined
from runtime.gpu.problem.prologues import as_prologue
from runtime.gpu.problem.upsampling import with_upsampling_joined

Offers: TypeAlias = Iterator[Offer | Refusal]
Matcher: TypeAlias = Callable[[Sequence[Problem], Target, Sequence[str]], Offers]


def is_product(problem: Problem) -> bool:
    return isinstance(problem.step.head, Product)


def _is_thin(problem: Problem) -> bool:
    return is_product(problem) and blocks.is_thin_conv(problem)


def _is_dense(conv: Problem) -> bool:
    return not (stem.is_stem(conv) or depthwise.is_depthwise(conv))


def _feeds_only(first: Problem, second: Problem) -> bool:
    once = first.uses == 1 and second.step.reads.count(first.step.result) == 1
    return once and second.step.sources[:1] == (first.step.result,)


def _thin_conv(problems: Sequence[Problem]) -> tuple[Problem | None, Problem, Sequence[Problem]] | None:
    """The pointwise step that only a thin conv reads, if there is one; that conv; and the steps after it."""
    if _is_thin(problems[0]):
        return None, problems[0], problems[1:]
    if len(problems) > 1 and problems[0].step.head is None and _is_thin(problems[1]):
        return (problems[0], problems[1], problems[2:]) if _feeds_only(*problems[:2]) else None
    return None


def _own(problem: Problem, target: Target) -> Offers:
    """The mma.sync kernels take the bytes that the others refuse or are poor at."""
    if transposed.is_transposed(problem):
        yield from phases.offers(problem, target, _own)
        return
    found = list(_hopper_or_depthwise(problem, target))
    if problem.sources[0].dtype in ("i8", "u8") and not _has_offer(found):
        yield from mma_family.offers(problem, target)
    elif _has_offer(found) and not depthwise.is_depthwise(problem):
        found = mma_family.beside_hoppers(problem, target, found)
    yield from found


def _hopper_or_depthwise(problem: Problem, target: Target) -> Offers:
    if depthwise.is_depthwise(problem) and problem.sources[0].dtype in ("i8", "u8"):
        tiled, plain = depthwise_tiles.offers([problem], target), depthwise.offers(problem, target)
        on_dp4a = (*plain, *tiled) if depthwise.is_small(problem) else (*tiled, *plain)
        yield from depthwise_mma.beside(problem, target, on_dp4a)
    elif hopper_matmul.is_matmul(problem, target) and not hopper_matmul.is_classifier(problem):
        yield from hopper_matmul.offers(problem, target)
    elif wgmma.is_byte_product(problem, target):
        yield from hopper_conv.offers(problem, target)


def _has_offer(found: Sequence[Offer | Refusal]) -> bool:
    return any(isinstance(offer, Offer) for offer in found)


def _specialized(problem: Problem, target: Target, backends: Sequence[str]) -> Offers:
    own = list(_own(problem, target)) if "cuda" in backends else []
    yield from own
    cudnn: list[Offer | Refusal]
    if problem.product.block:
        cudnn = [Refusal("cudnn", "fused", "it has no product with block scales")]
    elif problem.live and _has_offer(own):
        cudnn = [Refusal("cudnn", "fused", "it cannot skip the rows of padded tokens")]
    elif not problem.varies:
        cudnn = list(lowering.offers(problem))
    else:  # cuDNN would build anew at each tuned size
        cudnn = [] if _has_offer(own) else list(batches.offers(problem))
    yield from cudnn
    is_half_conv = problem.product.slide and problem.sources[0].dtype in ("f16", "bf16")
    is_served = "cudnn" in backends and _has_offer(cudnn)
    if is_half_conv and not is_served and wgmma.is_product(problem, target):
        yield from (own := list(hopper_conv.offers(problem, target)))
    if problem.sources[0].dtype in ("f16", "bf16") and not is_served and not _has_offer(own):
        yield from mma_family.offers(problem, target)


def _on_blocks(problems: Sequence[Problem], target: Target, backends: Sequence[str]) -> Offers:
    if not (found := _thin_conv(problems)) or found[2]:
        return
    cut, conv = blocks.blocked(found[1], found[0])
    yield from _behind_a_stem(found[1], _after_a_cut("blocks", [cut], conv, target, backends))


def _on_patches(problems: Sequence[Problem], target: Target, backends: Sequence[str]) -> Offers:
    *before, conv = problems
    is_made = len(before) == 1 and before[0].step.head is None and _feeds_only(before[0], conv)
    if patches.is_patch_embedding(conv) and (is_made or not before):
        found = _after_a_cut("patches", *patches.as_matmul(conv, *before), target, backends)
        yield from _behind_a_stem(conv, found)


def _behind_a_stem(conv: Problem, found: Offers) -> Offers:
    """The stem's kernel makes no copy of the image, and is faster wherever it applies."""
    for offer in found:
        yield replace(offer, fallback=True) if isinstance(offer, Offer) and stem.is_stem(conv) else offer


def _after_a_cut(
    name: str, cut: list[Launch], product: Problem, target: Target, backends: Sequence[str]
) -> Offers:
    """The offers for a product that reads what the launches of `cut` have regrouped."""

    def after_the_cut(offer: Offer) -> list[Launch]:
        return [*cut, *offer.make()]

    for offer in (
        *_specialized(product, target, backends),
        Offer("cuda", "tiled", partial(products.tiled, product)),
    ):
        named = replace(offer, name=f"{name} + {offer.name}")
        yield replace(named, make=partial(after_the_cut, named)) if isinstance(named, Offer) else named


def _product(problems: Sequence[Problem], target: Target, backends: Sequence[str]) -> Offers:
    if len(problems) == 1 and is_product(problem := problems[0]):
        is_regrouped = _is_thin(problem) or patches.is_patch_embedding(problem)
        for offer in _specialized(problem, target, backends):
            yield replace(offer, fallback=True) if is_regrouped and isinstance(offer, Offer) else offer


def _product_and_pointwise(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    joined = with_epilogues_joined(problems)
    if len(joined) == 1 < len(problems) and not _is_thin(joined[0]):
        yield from _own(joined[0], target)


def _pointwise_and_product(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    joined = with_epilogues_joined(problems)
    if len(joined) == 2 and (prologue := as_prologue(*joined)):
        yield from gated_conv.offers(prologue, joined[1], target)
        if wgmma.is_byte_product(joined[1], target):
            yield from hopper_conv.offers(joined[1], target, prologue)


def _product_and_pool(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    conv, *after = with_epilogues_joined(problems)
    is_dense = wgmma.is_byte_product(conv, target) and _is_dense(conv)
    if len(after) == 1 and is_dense and hopper_conv.can_pool(conv, after[0]):
        yield from hopper_conv.offers(conv, target, pool=after[0])


def _product_and_upsampling(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    conv, *after = with_epilogues_joined(problems)
    if len(after) != 1 or not is_product(conv) or conv.sources[0].dtype not in ("i8", "u8"):
        return
    if conv.product.form == "conv" and _is_dense(conv) and (joined := with_upsampling_joined(conv, after[0])):
        yield from (replace(offer, name=f"upsampling {offer.name}") for offer in _own(joined, target))


def _product_and_scales(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    is_matmul = len(problems) == 3 and is_product(problems[0]) and not problems[0].product.slide
    if is_matmul and (quantized := hopper_matmul.quantized_by(*problems)):
        family = hopper_matmul if hopper_matmul.is_matmul(problems[0], target) else mma_family
        yield from family.offers(problems[0], target, quantized)


def _chain(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    if len(joined := with_epilogues_joined(problems)) in (2, 3) and (found := chains.chain_of(joined)):
        kernel = hopper_chain if wgmma.is_product(found.middle, target) else mma_chain
        yield from kernel.offers(found, target)


def _separable(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    if len(joined := with_epilogues_joined(problems)) in (2, 3) and all(map(_feeds_only, joined, joined[1:])):
        yield from separable.offers(joined, target)


def _expanded_depthwise(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    if len(joined := with_epilogues_joined(problems)) == 2:
        yield from depthwise_tiles.offers(joined, target)


def _stem(problems: Sequence[Problem], target: Target, _: Sequence[str]) -> Offers:
    """A conv of few channels, perhaps with a pointwise step before it and a max pool after it."""
    if not any(map(stem.is_stem, problems[:2])) or target.capability < 80:
        return
    joined = with_epilogues_joined(problems)
    maker = joined[0] if joined[0].step.head is None else None
    conv, *pools = joined[bool(maker) :]
    if len(pools) > 1 or not stem.is_stem(conv) or not all(map(_feeds_only, joined, joined[1:])):
        return
    if (not maker or pixels.can_make(maker)) and all(map(stem.can_pool, pools)):
        yield from hopper_stem.offers(maker, conv, pools[0], target) if pools else ()
        yield from stem.offers(maker, conv, pools[0] if pools else None, target)


PRODUCT_MATCHERS: dict[str, Matcher] = {
    "stem": _stem,
    "patches": _on_patches,
    "blocks": _on_blocks,
    "product": _product,
    "joined product": _product_and_pointwise,
    "pointwise + product": _pointwise_and_product,
    "product + pool": _product_and_pool,
    "product + upsampling": _product_and_upsampling,
    "quantized product": _product_and_scales,
    "chain": _chain,
    "separable": _separable,
    "depthwise_tiles": _expanded_depthwise,
}
