"""A small encoder that ends in each way that packing tells apart, and the packed heads in plain loops."""

from dataclasses import replace
from functools import cache

import numpy as np

import opgraph
from opgraph.weights import random_weights
from runtime.cpu.attention import attention
from runtime.cpu.pieces import whole
from runtime.gpu.problem.packed_heads import PackedAttention, Packing

ENCODER = """opgraph 1
use "opgraph:layers"

block layer(x, mask) {
  attended = x |> self_attention(2, mask)
  projected = dense(attended, 64) + x
  mixed = projected |> layernorm(1e-5)
  up = mixed |> dense(128) |> gelu
  down = dense(up, 64) + mixed
  normed = down |> layernorm(1e-5)
  return normed
}

graph encoder(N=6, T=12) {
  input ids: i64[N, T]
  input mask: i64[N, T]
  param positions: f32[512, 64]
  real = equal(mask, 1)
  words = ids |> embedding(100, 64)
  x = words + slice(positions, [0], [T]) |> layernorm(1e-5)
  y = x |> repeat(layer, count=2, mask=reshape(real, [N, 1, 1, T]))
  flags = reshape(mask, [N, T, 1])
  labels = y |> reshape([N*T, 64]) |> dense(5)
  output hidden = y
  output mean = masked_mean(y, real)
  output weighted = sum(y * cast(flags, f32), axes=[1])
  output largest = max(where(equal(flags, 0), -1e9, y), axes=[1])
  output logits = y |> first_token |> dense(3)
  output second = slice(y, [1], [2], [1])
  output shown = where(cast(flags, bool), y, 0)
  output flat = where(reshape(real, [N*T, 1]), labels, 0)
  output product = y * cast(flags, f32)
  output plain_mean = mean(y, axes=[1])
  output last = slice(y, [T - 1], [T], [1])
  output best = argmax(y, axis=2)
}"""


@cache
def _quantized(dtype):
    graph, data = opgraph.parse(ENCODER), None if dtype == "f16" else batch(8, 12)
    return opgraph.quantize(graph, data, weights=random_weights(graph), dtype=dtype, device="cpu").graph


def encoder(outputs, dtype="i8"):
    """With the outputs that are named, between spaces."""
    graph = _quantized(dtype)
    return replace(graph, outputs=tuple(each for each in graph.outputs if each.name in outputs.split()))


def batch(samples, tokens, seed=0):
    """Rows that are full, empty, padded on either side, and with holes. A 2 is no key, yet is pooled."""
    random = np.random.default_rng(seed)
    lengths, at = random.integers(1, tokens + 1, (samples, 1)), np.arange(tokens)
    kinds = [at >= 0, at < 0, at < lengths, at >= tokens - lengths, random.integers(0, 3, (samples, tokens))]
    mask = np.choose((np.arange(samples)[:, None] + seed) % len(kinds), kinds)
    return {"ids": random.integers(0, 100, (samples, tokens)), "mask": mask.astype(np.int64)}


def tables_by_loops(head, flags):
    samples, tokens = flags[0].shape
    tables = {name: np.zeros(samples * tokens, np.int32) for name in ("tokens", "positions", "rows")}
    spans, row = np.zeros((samples, 4), np.int32), 0
    for sample in range(samples):
        keys = [at for at in range(tokens) if flags[0][sample, at]]
        shown = [
            any(f[sample, at] != n for f, n in zip(flags, head.hidden, strict=True)) for at in range(tokens)
        ]
        live = keys + [at for at in range(tokens) if at not in keys and (at < head.leading or shown[at])]
        spans[sample, :3] = row, len(keys), len(live)
        for at in live:
            tables["tokens"][row], tables["positions"][row] = sample * tokens + at, at
            tables["rows"][sample * tokens + at] = row
            row += 1
    spans[:, 3] = row
    return {"spans": spans} | {name: table.reshape(samples, tokens) for name, table in tables.items()}


def _packing(head, *_):
    return lambda flags, sizes: [(whole(sizes), tables_by_loops(head, flags)[head.table])]


def _packed_attention(head, *_):
    """Each sample by itself, with no mask. Rows that are not live hold NaN."""

    def run(sources, sizes):
        q, k, v = (x.reshape(1, -1, x.shape[2]) for x in sources[:3])
        s = np.full((1, q.shape[1], sizes[2]), np.nan, np.float32)
        for sample, (start, keys, live, _) in enumerate(sources[3]):
            first, count = (start, live) if head.packed_queries else (sample * sizes[1], sizes[1])
            own = q[:, first : first + count], k[:, start : start + keys], v[:, start : start + keys]
            for _, part in attention(head, own, (1, count, sizes[2])):
                s[:, first : first + count] = part
        yield whole(sizes), s.reshape(sizes)

    return run


CPU_RUNNERS = {Packing: _packing, PackedAttention: _packed_attention}
