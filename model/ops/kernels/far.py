"""Far blocks, key-major: a program holds a block and gathers the queries that picked it.

A *pair* is one pick of one group, numbered `group * slots + slot`. `Owners` holds the pairs' blocks in sorted
order and `Order` the pairs. Each program takes the next PAIRS of them, so its work is the same whatever was picked.
A block of more than N keys is cut into pieces along the second grid axis. A *group* here is the `SHAPE.G`
heads that pick together, which may be fewer than share a KV head.
"""

import triton
import triton.language as tl

from skimlm.model.ops.kernels import softmax
from skimlm.model.ops.kernels.rows import NEVER, kernel, load_rows, store_rows


@triton.jit
def _segment(Owners, pair_count, PAIRS: tl.constexpr):
    at = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    return tl.load(Owners + at, mask=at < pair_count, other=NEVER), tl.program_id(0) * PAIRS


@triton.jit
def _block_rows(owner, B, S, SHAPE: tl.constexpr, PICKS: tl.constexpr, N: tl.constexpr):
    inside = tl.program_id(1) * N + tl.arange(0, N)
    column = owner % (B * S) + inside
    return column * SHAPE.KH + owner // (B * S), (inside < PICKS.block_size) & (column < B * S)


@triton.jit
def _queries(Order, packed, end, SHAPE: tl.constexpr, PICKS: tl.constexpr):
    """The pairs, the rows of q and the heads behind packed indices, `place in Order * G + g`."""
    live = packed < end * SHAPE.G
    packed = packed.to(tl.uint32)
    pair = tl.load(Order + packed // SHAPE.G, mask=live, other=0).to(tl.uint32)
    g = packed % SHAPE.G
    return pair, pair // PICKS.slots * SHAPE.G + g, g, live


@triton.jit
def _products(a, b, is_key, SHAPE: tl.constexpr, PICKS: tl.constexpr, N: tl.constexpr):
    products = tl.dot(a, b.T, input_precision=SHAPE.precision)
    if PICKS.block_size % N != 0:
        products = tl.where(is_key, products, float("-inf"))
    return products


@kernel
def far_forward(
    Q, K, V, Owners, Order, Parts, PartLse, B, S, pair_count,
    SHAPE: tl.constexpr, PICKS: tl.constexpr, PAIRS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A finished partial result for each pair and piece."""
    owners, begin = _segment(Owners, pair_count, PAIRS)
    owner = tl.min(owners)
    while owner < NEVER:
        end = begin + tl.sum((owners == owner).to(tl.int32))
        key_rows, real = _block_rows(owner, B, S, SHAPE, PICKS, N)
        k = load_rows(K, key_rows, real, SHAPE.D)
        v = load_rows(V, key_rows, real, SHAPE.E)
        for at in range(begin * SHAPE.G, end * SHAPE.G, M):
            pair, rows, g, live = _queries(Order, at + tl.arange(0, M), end, SHAPE, PICKS)
            products = _products(load_rows(Q, rows, live, SHAPE.D), k, real[None, :], SHAPE, PICKS, N)
            out, lse = softmax.attend_once(products, v, SHAPE)
            parts = (pair * tl.num_programs(1) + tl.program_id(1)) * SHAPE.G + g
            store_rows(Parts, parts, live, SHAPE.E, out)
            tl.store(PartLse + parts, lse, mask=live)
        begin = end
        owner = tl.min(tl.where(owners > owner, owners, NEVER))


@kernel
def far_backward(
    Q, K, V, Owners, Order, Lse, DOut, Delta, DQ, DK, DV, B, S, pair_count,
    SHAPE: tl.constexpr, PICKS: tl.constexpr, PAIRS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Adds to all three gradients, which are float32.

    Scores are `[keys, queries]` and dq is made transposed, so that no product takes a transposed product as its input.
    Triton 3.4 to 3.7.0 can miscompile that on Hopper (flash-linear-attention, pull request 826).
    """
    owners, begin = _segment(Owners, pair_count, PAIRS)
    owner = tl.min(owners)
    while owner < NEVER:
        end = begin + tl.sum((owners == owner).to(tl.int32))
        key_rows, real = _block_rows(owner, B, S, SHAPE, PICKS, N)
        k = load_rows(K, key_rows, real, SHAPE.D)
        v = load_rows(V, key_rows, real, SHAPE.E)
        dk = tl.zeros(k.shape, tl.float32)
        dv = tl.zeros(v.shape, tl.float32)
        for at in range(begin * SHAPE.G, end * SHAPE.G, M):
            _pair, rows, _g, live = _queries(Order, at + tl.arange(0, M), end, SHAPE, PICKS)
            q = load_rows(Q, rows, live, SHAPE.D)
            dout = load_rows(DOut, rows, live, SHAPE.E)
            lse = tl.load(Lse + rows, mask=live, other=0)
            delta = tl.load(Delta + rows, mask=live, other=0)
            products = _products(k, q, real[:, None], SHAPE, PICKS, N)
            dweights = tl.dot(v, dout.T, input_precision=SHAPE.precision)
            weights, dscores = softmax.score_gradients(products, dweights, lse[None, :], delta[None, :], SHAPE)
            dscores = dscores.to(q.dtype)
            dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision=SHAPE.precision)
            dk = tl.dot(dscores, q, dk, input_precision=SHAPE.precision)
            dq = tl.dot(k.T, dscores, input_precision=SHAPE.precision)
            store_rows(DQ, rows, live, SHAPE.D, dq.T * SHAPE.D**-0.5, ADD=True)
        store_rows(DK, key_rows, real, SHAPE.D, dk * SHAPE.D**-0.5, ADD=True)
        store_rows(DV, key_rows, real, SHAPE.E, dv, ADD=True)
        begin = end
        owner = tl.min(tl.where(owners > owner, owners, NEVER))


@triton.jit
def _fold_parts(
    Near, Lse, Parts, PartLse, rows, live, has_far, PARTS: tl.constexpr, SHAPE: tl.constexpr, GAPS: tl.constexpr
):
    """Folds the far parts into `Near` and `Lse`, which hold the near blocks' result. Returns the new output."""
    out = load_rows(Near, rows, live, SHAPE.E).to(tl.float32)
    top = tl.load(Lse + rows, mask=live, other=0)
    mass = tl.full(top.shape, 1.0, tl.float32)
    out, top, mass = softmax.absorb_parts(out, top, mass, Parts, PartLse, rows, has_far, PARTS, SHAPE, GAPS)
    out, lse = softmax.finish(out, top, mass)
    tl.debug_barrier()  # a value may be loaded by several threads, and all must have it before one overwrites it
    store_rows(Near, rows, has_far, SHAPE.E, out)
    tl.store(Lse + rows, lse, mask=has_far)
    return out


@kernel
def combine_blocks(Near, Lse, Parts, PartLse, row_count, SHAPE: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr):
    rows = tl.program_id(0) * M + tl.arange(0, M)
    live = rows < row_count
    _fold_parts(Near, Lse, Parts, PartLse, rows, live, live, PARTS, SHAPE, GAPS=True)


@triton.jit
def gated_sum(Gates, rows, live, compressed, selected, window):
    Gates += rows.to(tl.int64) * 3
    out = tl.load(Gates, mask=live, other=0).to(tl.float32)[:, None] * compressed
    out += tl.load(Gates + 1, mask=live, other=0).to(tl.float32)[:, None] * selected
    return out + tl.load(Gates + 2, mask=live, other=0).to(tl.float32)[:, None] * window


@kernel
def combine_branches(
    Compressed, Selected, Lse, Window, Parts, PartLse, Gates, Positions, Out, T,
    SHAPE: tl.constexpr, BLOCKS: tl.constexpr, PARTS: tl.constexpr, M: tl.constexpr,
):  # fmt: skip
    """Finishes NSA's selected branch, then applies the gates."""
    rows = tl.program_id(0) * M + tl.arange(0, M)
    live = rows < T * (SHAPE.KH * SHAPE.G)
    position = tl.load(Positions + rows // (SHAPE.KH * SHAPE.G), mask=live, other=0)
    has_far = position >= BLOCKS.select_count * BLOCKS.select_block
    selected = _fold_parts(Selected, Lse, Parts, PartLse, rows, live, has_far, PARTS, SHAPE, GAPS=False)
    compressed = load_rows(Compressed, rows, live, SHAPE.E)
    window = load_rows(Window, rows, live, SHAPE.E)
    store_rows(Out, rows, live, SHAPE.E, gated_sum(Gates, rows, live, compressed, selected, window))
