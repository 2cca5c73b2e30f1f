"""From an attention step to cuDNN's SDPA."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from opgraph.steps import Attention
from runtime.gpu.cuda.attention import by_head
from runtime.gpu.cuda.pointwise import copy
from runtime.gpu.cuda.staging import arranged
from runtime.gpu.cudnn.graphs import GraphSpec, Operation, TensorSpec
from runtime.gpu.cudnn.launch import CudnnLaunch
from runtime.gpu.problem.candidates import Launch, Offer, Problem, Refusal
from runtime.gpu.problem.views import allocate, row_major


def offers(problem: Problem) -> Iterator[Offer | Refusal]:
    head, problem = problem.step.head, by_head(problem)
    assert isinstance(head, Attention)
    q, k, v = problem.sources[:3]
    reasons = {
        "it takes only f16 and bf16": q.dtype not in ("f16", "bf16"),
        "it is given no masks, as it does not promise zeros for a query with no key": len(problem.sources)
        > 3,
        "it fuses nothing after it": bool(problem.step.formula) or problem.result.dtype != q.dtype,
        "its plans have fixed sizes": problem.varies,
        "it takes heads of a multiple of 8 channels": q.shape[3] % 8 or v.shape[3] % 8,
        "it takes two keys or more": problem.tuned(k.shape[1]) < 2,
    }
    if reason := next((reason for reason, holds in reasons.items() if holds), None):
        yield Refusal("cudnn", "sdpa", reason)
    else:
        yield Offer("cudnn", "sdpa", partial(_launches, problem, head))


def _launches(problem: Problem, head: Attention) -> list[Launch]:
    launches, order, result = list[Launch](), row_major(4), problem.result
    is_dense = result.is_dense(order) and result.alignment(3) == 16
    written = result if is_dense else allocate("result", result.dtype, result.shape, order)
    sources = [arranged(view, order, launches) for view in problem.sources]
    views = tuple(view.permuted((0, 2, 1, 3)) for view in (*sources, written))
    tensors = tuple(TensorSpec(n, v.dtype, v.shape, v.strides) for n, v in zip("qkvy", views, strict=True))
    options = {"attn_scale": head.scales[0], "use_causal_mask": head.causal, "generate_stats": False}
    spec = GraphSpec(tensors, (Operation("sdpa", ("q", "k", "v"), tuple(options.items())),))
    return [*launches, CudnnLaunch(spec, views), *(() if is_dense else copy(written, result))]
