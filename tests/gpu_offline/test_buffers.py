"""Views against NumPy's, and the arena against brute force. Neither needs a GPU."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pytest
from networks import addresses

from runtime.gpu.build.arena import ALIGNMENT, lay_out_arena
from runtime.gpu.problem.views import (
    allocate,
    common_shape,
    constant,
    inverse,
    merged_axes,
    repacked,
    row_major,
)


def numbers(random, low, high, count):
    return tuple(random.integers(low, high + 1, count).tolist())


def random_views(seed):
    """New views, each with NumPy's view of the same elements in an array that counts its own places."""
    random = np.random.default_rng(seed)
    for _ in range(100):
        rank = int(random.integers(1, 5))
        shape, order = numbers(random, 1, 4, rank), tuple(random.permutation(rank).tolist())
        margins = tuple(numbers(random, 0, 2 * (random.random() < 0.3), 2) for _ in shape)
        outer = [size + sum(pair) for size, pair in zip(shape, margins, strict=True)]
        whole = np.arange(math.prod(outer)).reshape([outer[a] for a in order]).transpose(np.argsort(order))
        inner = whole[tuple(slice(m[0], m[0] + size) for size, m in zip(shape, margins, strict=True))]
        yield random, allocate("x", "f16", shape, order, margins), order, whole, inner


def same(view, array):
    np.testing.assert_array_equal(addresses(view), array, strict=True)


def test_a_new_view_and_its_margins_fill_their_buffer():
    for _, view, order, whole, inner in random_views(0):
        same(view, inner)
        same(view.grown(view.margins), whole)
        assert view.buffer.nbytes == 2 * whole.size
        assert view.is_dense(order) == inner.transpose(order).flags.c_contiguous
        assert view.has_room(view.margins)
        assert not view.has_room(((0, view.margins[0][1] + 1), *view.margins[1:]))


def test_views_of_a_view_are_numpys():
    for random, view, order, whole, inner in random_views(1):
        axis = int(random.integers(view.rank))
        size, start = view.shape[axis], int(random.integers(view.shape[axis]))
        turned, wide = view.permuted(order), view.expanded(axis, 2)
        same(turned.grown(turned.margins), whole.transpose(order))
        same(turned.permuted(inverse(order)), inner)
        same(wide.grown(wide.margins), np.expand_dims(whole, (axis, axis + 1)))
        same(view.sliced(axis, start, size - start), inner.take(range(start, size), axis))
        outer = 2 if size % 2 == 0 else size
        same(view.split(axis, outer), inner.reshape(*view.shape[:axis], outer, -1, *view.shape[axis + 1 :]))
        spread = view.broadcast(shape := (2, *(3 if n == 1 else n for n in view.shape)))
        same(spread, np.broadcast_to(inner, shape))
        same(spread.unbroadcast(), inner[None])


def test_a_reshape_is_a_view_exactly_where_numpys_is():
    copies = 0
    for random, view, _, whole, inner in (each for seed in range(5) for each in random_views(seed)):
        shape = [1] * int(random.integers(1, 5))
        for factor in (f for size in view.shape for f in ([2, 2] if size == 4 else [size])):
            shape[random.integers(len(shape))] *= factor
        found, expected = view.reshaped(shape), inner.reshape(shape)
        assert (found is not None) == np.shares_memory(expected, whole)
        copies += found is None
        if found:
            same(found, expected)
            room = addresses(found.grown(found.margins or ((0, 0),) * found.rank))
            assert np.unique(room).size == room.size
            assert np.isin(room, whole).all()
    assert 50 < copies < 450


def test_any_views_of_two_shapes_take_their_common_shape():
    for first, second, common in [
        ((2, 4, 64, 49), (2, 256, 7, 7), (2, 4, 64, 7, 7)),
        ((1, 12), (3, 1, 4), (3, 4)),
        ((2, 3), (3, 2), (3, 2)),  # there is none
        ((0, 4), (2, 0), (2, 0)),
    ]:
        assert common_shape(first, second) == common


def test_merged_axes_walk_the_same_elements():
    for _, view, _, _, inner in random_views(2):
        dense = allocate("y", "f32", view.shape, row_major(view.rank))
        assert merged_axes([dense]) == ([(view.size, (1,))] if view.size > 1 else [])
        axes = merged_axes([view, dense])
        for index, (each, expected) in enumerate([(view, inner.ravel()), (dense, np.arange(view.size))]):
            merged = each.strided([size for size, _ in axes], [strides[index] for _, strides in axes])
            np.testing.assert_array_equal(addresses(merged).ravel(), expected)


def test_alignment_is_that_of_every_run():
    for random, view, _, _, inner in random_views(3):
        axis = int(random.integers(view.rank))
        starts = 2 * inner.take(0, axis)
        assert view.alignment(axis) == max(n for n in (1, 2, 4, 8, 16) if not np.any(starts % n))


def test_constants_are_read_and_repacked_through_their_views():
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    whole = constant("w", "f32", values.shape, lambda: values)
    parts = [whole.permuted((2, 0, 1)).sliced(0, start, 2) for start in (0, 1)]
    packed = [repacked(part, "negated", (2, 2, 3), np.negative) for part in parts]
    np.testing.assert_array_equal(packed[1].array(), -values.transpose(2, 0, 1)[1:3])
    assert packed[0].buffer.name != packed[1].buffer.name  # equal names would share memory


def launches(*groups):
    return [SimpleNamespace(views=tuple(views)) for views in groups]


@pytest.mark.parametrize("seed", range(20))
def test_no_buffer_overwrites_a_live_one_or_a_border(seed):
    random = np.random.default_rng(seed)
    views = [allocate("plain", "i8", [size], (0,)) for size in numbers(random, 1, 9000, 14)]
    for size, fill in zip(numbers(random, 1, 2, 10), numbers(random, -1, 0, 10), strict=True):
        views.append(allocate("framed", "i8", [700 * size], (0,), ((3, 3),), fill))
    touched = [[] for _ in range(16)]
    lives = {view: sorted(numbers(random, 0, 3, 2) + random.integers(13)) for view in views}
    for view, life in lives.items():
        for moment in life:
            touched[moment].append(view)
    arena = lay_out_arena(launches(*touched))
    spans = {v: (arena.offsets[v.buffer], arena.offsets[v.buffer] + v.buffer.nbytes) for v in views}
    assert all(low % ALIGNMENT == 0 and 0 <= low < high <= arena.nbytes for low, high in spans.values())
    for a, b in itertools.combinations(views, 2):
        if spans[a][0] < spans[b][1] and spans[b][0] < spans[a][1]:
            assert lives[a][1] < lives[b][0] or lives[b][1] < lives[a][0]
            assert a.fill == b.fill
            assert a.fill is None or spans[a] == spans[b]
    memory = np.full(arena.nbytes, 7)
    for offset, byte, length in arena.fills:
        memory[offset : offset + length] = byte
    assert len(arena.fills) == 2  # one for each byte
    for view in views:
        assert set(memory[slice(*spans[view])]) == {7 if view.fill is None else view.fill % 256}


@pytest.mark.parametrize("fill", [None, -128])
def test_a_chain_takes_turns_in_two_slots_and_ports_and_constants_take_none(fill):
    port = allocate("x", "i8", [10**6], (0,), is_port=True)
    weights = constant("w", "i8", [10**6], lambda: None)
    chain = [port, *(allocate("t", "i8", [4 * ALIGNMENT - 2], (0,), ((1, 1),), fill) for _ in range(9))]
    arena = lay_out_arena(launches(*((a, weights, b) for a, b in itertools.pairwise(chain))))
    assert arena.nbytes == 8 * ALIGNMENT
