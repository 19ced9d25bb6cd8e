"""Decoding. A program serves one group of one token.

For a band and for NSA, this is the second launch. The first is `band_forward`, with the keys split among programs.
"""

import triton
import triton.language as tl

from skimlm.model.ops.kernels import selection, softmax
from skimlm.model.ops.kernels.band import attend_columns, load_keys
from skimlm.model.ops.kernels.far import gated_sum
from skimlm.model.ops.kernels.rows import LOG2E, band_columns, kernel, load_rows, padded, store_rows


@triton.jit
def _merge_splits(Parts, PartLse, M: tl.constexpr, SPLITS: tl.constexpr, SHAPE: tl.constexpr):
    rows = tl.program_id(0) * SHAPE.G + tl.arange(0, M)
    live = tl.arange(0, M) < SHAPE.G
    out, top, mass = softmax.start(M, SHAPE)
    out, top, mass = softmax.absorb_parts(out, top, mass, Parts, PartLse, rows, live, SPLITS, SHAPE)
    out, lse = softmax.finish(out, top, mass)
    return rows, live, out, lse


@kernel
def band_decode(Parts, PartLse, Out, SHAPE: tl.constexpr, SPLITS: tl.constexpr):
    rows, live, out, _ = _merge_splits(Parts, PartLse, padded(SHAPE.G, 1), SPLITS, SHAPE)
    store_rows(Out, rows, live, SHAPE.E, out)


@triton.jit
def _attend_band(q, K, V, Positions, Starts, b, t, h, T, S, SHAPE: tl.constexpr, BAND: tl.constexpr, N: tl.constexpr):
    first, stop = band_columns(Positions, Starts, b, t + tl.zeros((q.shape[0],), tl.int32), T, S, BAND)
    out, top, mass = softmax.start(q.shape[0], SHAPE)
    key_row = b * S * SHAPE.KH + h
    low = tl.min(first)
    high = tl.max(stop)
    return attend_columns(out, top, mass, q, K, V, key_row, first, stop, low, high, None, None, SHAPE, N)


@triton.jit
def _attend_far(
    out, top, mass, q, K, V, Far, key_row, key_count, S, SIZE: tl.constexpr, SHAPE: tl.constexpr, N: tl.constexpr
):
    """Absorb the first `key_count` keys of the blocks whose first columns `Far` lists. A column of -1 is no block."""
    for begin in range(0, key_count, N):
        at = begin + tl.arange(0, N)
        first = tl.load(Far + at // SIZE, mask=at < key_count, other=-1).to(tl.int32)
        k, v = load_keys(K, V, key_row, tl.where(first < 0, S, first + at % SIZE), S, SHAPE)
        products = tl.where(first[None, :] < 0, float("-inf"), tl.dot(q, k.T, input_precision=SHAPE.precision))
        out, top, mass = softmax.absorb(out, top, mass, products, v, SHAPE)
    return out, top, mass


@kernel
def block_decode(
    Q, K, V, Far, Positions, Starts, Out, T, S,
    SHAPE: tl.constexpr, PICKS: tl.constexpr, NEAR: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) // PICKS.pickers
    h = tl.program_id(0) % PICKS.pickers // (PICKS.pickers // SHAPE.KH)
    b = token // T
    rows = tl.program_id(0) * SHAPE.G + tl.arange(0, M)
    live = tl.arange(0, M) < SHAPE.G
    q = load_rows(Q, rows, live, SHAPE.D)
    out, top, mass = _attend_band(q, K, V, Positions, Starts, b, token % T, h, T, S, SHAPE, NEAR, N)
    Far += tl.program_id(0) * PICKS.slots
    key_row = b * S * SHAPE.KH + h
    key_count = PICKS.slots * PICKS.block_size
    out, top, mass = _attend_far(out, top, mass, q, K, V, Far, key_row, key_count, S, PICKS.block_size, SHAPE, N)
    out, _ = softmax.finish(out, top, mass)
    store_rows(Out, rows, live, SHAPE.E, out)


@kernel
def nsa_decode(
    Q, KSelected, VSelected, KWindow, VWindow, Gates, Positions, Starts, Parts, PartLse, Products, Picks, Out,
    T, S, C, window_keys,
    SHAPE: tl.constexpr, BLOCKS: tl.constexpr, NEAR: tl.constexpr, WINDOW: tl.constexpr, SPLITS: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Picks blocks, M at a time, from the compressed branch's saved `Products`, and runs the other two branches."""
    COUNT: tl.constexpr = BLOCKS.select_count - 2
    token = tl.program_id(0) // SHAPE.KH
    h = tl.program_id(0) % SHAPE.KH
    b = token // T
    t = token % T
    start = tl.load(Starts + token).to(tl.int32)
    last = selection.candidates_end(tl.load(Positions + token).to(tl.int32), BLOCKS)

    heads, _, _, lse = _merge_splits(Parts, PartLse, padded(SHAPE.G, 1), SPLITS, SHAPE)
    best = selection.no_picks(1, COUNT, TAKEN=1)
    for begin in range(1, last, M):
        j = begin + tl.arange(0, M)[:, None]
        scores = tl.zeros((M, 1), tl.float32)
        for g in tl.range(SHAPE.G, loop_unroll_factor=4):
            head = tl.program_id(0) * SHAPE.G + g
            Row = Products + head.to(tl.int64) * C
            head_lse = tl.sum(tl.where(heads == head, lse, 0))
            for phase in tl.static_range(selection.phase_count(BLOCKS)):
                key, shared = selection.overlapping(j, phase, BLOCKS)
                key += start // BLOCKS.compress_stride
                products = tl.load(Row + key, mask=(j < last) & (key < C), other=float("-inf"))
                scores += shared * tl.exp2(products * (LOG2E * SHAPE.D**-0.5) - head_lse)
        best = selection.keep_best(best, scores, j, j < last)
    # The picks pass through memory, where a loop can index them and fetch their keys ahead.
    Picks += tl.program_id(0) * COUNT
    slot = tl.arange(0, best.shape[0])[:, None]
    tl.store(Picks + slot, start + selection.picked_blocks(best) * BLOCKS.select_block, mask=slot < COUNT)
    tl.debug_barrier()

    rows, live, compressed, _ = _merge_splits(Parts, PartLse, padded(SHAPE.G), SPLITS, SHAPE)
    q = load_rows(Q, rows, live, SHAPE.D)
    out, top, mass = _attend_band(q, KSelected, VSelected, Positions, Starts, b, t, h, T, S, SHAPE, NEAR, N)
    key_row = b * S * SHAPE.KH + h
    key_count = tl.where(last > 0, COUNT * BLOCKS.select_block, 0)
    out, top, mass = _attend_far(
        out, top, mass, q, KSelected, VSelected, Picks, key_row, key_count, S, BLOCKS.select_block, SHAPE, N
    )
    selected, _ = softmax.finish(out, top, mass)
    out, top, mass = _attend_band(q, KWindow, VWindow, Positions, Starts, b, t, h, T, window_keys, SHAPE, WINDOW, N)
    window, _ = softmax.finish(out, top, mass)
    store_rows(Out, rows, live, SHAPE.E, gated_sum(Gates, rows, live, compressed, selected, window))
