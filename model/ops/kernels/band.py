"""Attention over a band. It serves the window, compressed keys, NSA's near blocks, SBLA and packed dense input."""

import triton
import triton.language as tl

from skimlm.model.ops.kernels import softmax
from skimlm.model.ops.kernels.rows import (
    band_columns,
    kernel,
    load_rows,
    locate,
    padded,
    query_rows,
    store_rows,
)


@triton.jit
def query_tile(Positions, Starts, B, T, S, SHAPE: tl.constexpr, BAND: tl.constexpr, M: tl.constexpr):
    """This program's queries and their bands. The last tiles have the most keys, so they go first."""
    tile, b, h = locate(B, SHAPE)
    packed = (tl.cdiv(T * SHAPE.G, M) - 1 - tile) * M + tl.arange(0, M)
    first, stop = band_columns(Positions, Starts, b, packed // SHAPE.G, T, S, BAND)
    return b, h, packed, first, stop


@triton.jit
def load_keys(K, V, key_row, columns, high, SHAPE: tl.constexpr):
    """`key_row` is the row of column 0."""
    rows = key_row + columns * SHAPE.KH
    live = columns < high
    return load_rows(K, rows, live, SHAPE.D), load_rows(V, rows, live, SHAPE.E)


@triton.jit
def attend_columns(
    out, top, mass, q, K, V, key_row, first, stop, low, high, Products, live, SHAPE: tl.constexpr, N: tl.constexpr
):
    """Absorb the keys from `low` to `high`. `Products`, if given, points at a row of raw products for each query."""
    all_from = tl.max(first)
    all_to = tl.min(stop)
    for column in range(low, high, N):
        columns = column + tl.arange(0, N)
        k, v = load_keys(K, V, key_row, columns, high, SHAPE)
        products = softmax.band_products(q, k, column, first, stop, (column < all_from) | (column + N > all_to), SHAPE)
        if Products is not None:
            tl.store(Products[:, None] + columns[None, :], products, mask=live[:, None] & (columns < high)[None, :])
        out, top, mass = softmax.absorb(out, top, mass, products, v, SHAPE)
    return out, top, mass


@kernel
def band_forward(
    Q, K, V, Positions, Starts, Out, Lse, Products, B, T, S,
    SHAPE: tl.constexpr, BAND: tl.constexpr, SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """With SPLITS above 1 the second grid axis shares out the keys, and the results are parts for `absorb_parts`."""
    b, h, packed, first, stop = query_tile(Positions, Starts, B, T, S, SHAPE, BAND, M)
    rows = query_rows(packed, b, h, T, SHAPE)
    live = packed < T * SHAPE.G
    key_row = b * S * SHAPE.KH + h
    low = tl.min(first)
    high = tl.max(stop)
    if SPLITS > 1:
        share = tl.cdiv(high - low, SPLITS * N) * N
        low += tl.program_id(1) * share
        high = tl.minimum(low + share, high)
    q = load_rows(Q, rows, live, SHAPE.D)
    out, top, mass = softmax.start(M, SHAPE)
    if Products is not None:
        Products += rows.to(tl.int64) * S
    out, top, mass = attend_columns(out, top, mass, q, K, V, key_row, first, stop, low, high, Products, live, SHAPE, N)
    out, lse = softmax.finish(out, top, mass)
    if SPLITS > 1:
        rows = (rows // SHAPE.G * SPLITS + tl.program_id(1)) * SHAPE.G + rows % SHAPE.G
    store_rows(Out, rows, live, SHAPE.E, out)
    tl.store(Lse + rows, lse, mask=live)


@triton.jit
def packed_statistics(Statistics, b, h, T, SHAPE: tl.constexpr):
    """Where a KV head's log-sum-exps and deltas lie by packed index, and how many there are with their padding.

    A key tile needs one of each in every column, which is cheap only when they are contiguous and aligned.
    """
    count = tl.cdiv(T * SHAPE.G, 16) * 16
    Lse = Statistics + (b * SHAPE.KH + h).to(tl.int64) * 2 * count
    return Lse, Lse + count, count


@kernel
def band_query_gradient(
    Q, K, V, Positions, Starts, Out, Lse, DOut, Statistics, Delta, DQ, EarlierDQ, Gates, DGates, GatedDOut, B, T, S,
    SHAPE: tl.constexpr, BAND: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Writes dq, added to `EarlierDQ` if given, and the `Statistics` and `Delta` that the key gradients need.

    For a branch of NSA it also writes the gate's gradient and the branch's own dout. Gates are 3 apart.
    """
    b, h, packed, first, stop = query_tile(Positions, Starts, B, T, S, SHAPE, BAND, M)
    rows = query_rows(packed, b, h, T, SHAPE)
    live = packed < T * SHAPE.G
    key_row = b * S * SHAPE.KH + h
    q = load_rows(Q, rows, live, SHAPE.D)
    dout = load_rows(DOut, rows, live, SHAPE.E)
    out = load_rows(Out, rows, live, SHAPE.E).to(tl.float32)
    delta = tl.sum(out * dout, 1)
    lse = tl.load(Lse + rows, mask=live, other=float("inf"))
    # The gate scales dq at the end. A dout that was computed here would make the products below run one by one.
    gated_delta = delta
    scale = tl.full((M,), SHAPE.D**-0.5, tl.float32)
    if Gates is not None:
        at = rows.to(tl.int64) * 3
        tl.store(DGates + at, delta.to(DGates.dtype.element_ty), mask=live)
        gate = tl.load(Gates + at, mask=live, other=0).to(tl.float32)
        gated_dout = (gate[:, None] * dout).to(q.dtype)
        store_rows(GatedDOut, rows, live, SHAPE.E, gated_dout)
        gated_delta = tl.sum(out * gated_dout, 1)
        scale = scale * gate
    tl.store(Delta + rows, gated_delta, mask=live)
    PackedLse, PackedDelta, count = packed_statistics(Statistics, b, h, T, SHAPE)
    tl.store(PackedLse + packed, lse, mask=packed < count)
    tl.store(PackedDelta + packed, gated_delta, mask=packed < count)

    dq = tl.zeros((M, padded(SHAPE.D)), tl.float32)
    all_from = tl.max(first)
    all_to = tl.min(stop)
    high = tl.max(stop)
    for column in range(tl.min(first), high, N):
        k, v = load_keys(K, V, key_row, column + tl.arange(0, N), high, SHAPE)
        dweights = tl.dot(dout, v.T, input_precision=SHAPE.precision)
        products = softmax.band_products(q, k, column, first, stop, (column < all_from) | (column + N > all_to), SHAPE)
        _, dscores = softmax.score_gradients(products, dweights, lse[:, None], delta[:, None], SHAPE)
        dq = tl.dot(dscores.to(k.dtype), k, dq, input_precision=SHAPE.precision)
    dq *= scale[:, None]
    if EarlierDQ is not None:
        dq += load_rows(EarlierDQ, rows, live, SHAPE.D)
    store_rows(DQ, rows, live, SHAPE.D, dq)


@triton.jit
def _queries_of(Positions, Starts, b, low, high, T, S, BAND: tl.constexpr):
    """The range of tokens that see any of the columns `low` to `high`, and the range that see them all.

    Bands never move back, so each bound is a count of tokens. Four 256-way searches find them side by side.
    """
    which = tl.arange(0, 4)
    limit = tl.where(which % 2 == 0, low + 1, high)[:, None]
    count = tl.zeros((4,), tl.int32)
    step = T + 1
    for _ in tl.static_range(3):  # Triton 3.9 does not pipeline a loop whose start comes out of another loop
        step = tl.cdiv(step, 256)
        t = count[:, None] + tl.arange(1, 257)[None, :] * step - 1
        first, stop = band_columns(Positions, Starts, b, t, T, S, BAND)
        count += step * tl.sum(((tl.where(which[:, None] < 2, stop, first) < limit) & (t < T)).to(tl.int32), 1)
    any_from = tl.sum(tl.where(which == 0, count, 0))
    all_from = tl.sum(tl.where(which == 1, count, 0))
    all_to = tl.sum(tl.where(which == 2, count, 0))
    any_to = tl.sum(tl.where(which == 3, count, 0))
    return any_from, any_to, all_from, all_to


@kernel
def band_key_gradients(
    Q, K, V, Positions, Starts, DOut, Statistics, DK, DV, B, T, S, run_length,
    SHAPE: tl.constexpr, BAND: tl.constexpr, ADD: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A program holds N keys and walks up to `run_length` packed queries. With ADD, several programs share the keys."""
    tile, b, h = locate(B, SHAPE)
    columns = tile * N + tl.arange(0, N)
    key_row = b * S * SHAPE.KH + h
    any_from, any_to, all_from, all_to = _queries_of(Positions, Starts, b, tile * N, tile * N + N, T, S, BAND)
    begin = (any_from * SHAPE.G + tl.program_id(1) * run_length) // 16 * 16
    end = tl.minimum(begin + run_length, any_to * SHAPE.G)
    if ADD:  # noqa: SIM102 (a constant, so it must not share an `and` with a value)
        if begin >= end:
            return
    k, v = load_keys(K, V, key_row, columns, S, SHAPE)
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    Lse, Delta, count = packed_statistics(Statistics, b, h, T, SHAPE)
    for at in range(begin, end, M):
        packed = tl.multiple_of(at, 16) + tl.arange(0, M)
        rows = query_rows(packed, b, h, T, SHAPE)
        live = packed < T * SHAPE.G
        q = load_rows(Q, rows, live, SHAPE.D)
        dout = load_rows(DOut, rows, live, SHAPE.E)
        # Past the padding, q and dout are zeros, which add nothing whatever their weights.
        lse = tl.load(Lse + packed, packed < count, other=0)
        delta = tl.load(Delta + packed, packed < count, other=0)
        dweights = tl.dot(v, dout.T, input_precision=SHAPE.precision)
        products = tl.dot(k, q.T, input_precision=SHAPE.precision)
        if (at < all_from * SHAPE.G) | (at + M > all_to * SHAPE.G):
            first, stop = band_columns(Positions, Starts, b, packed // SHAPE.G, T, S, BAND)
            visible = (columns[:, None] >= first[None, :]) & (columns[:, None] < stop[None, :])
            products = tl.where(visible, products, float("-inf"))
        weights, dscores = softmax.score_gradients(products, dweights, lse[None, :], delta[None, :], SHAPE)
        dv = tl.dot(weights.to(q.dtype), dout, dv, input_precision=SHAPE.precision)
        dk = tl.dot(dscores.to(q.dtype), q, dk, input_precision=SHAPE.precision)
    store_rows(DK, key_row + columns * SHAPE.KH, columns < S, SHAPE.D, dk * SHAPE.D**-0.5, ADD)
    store_rows(DV, key_row + columns * SHAPE.KH, columns < S, SHAPE.E, dv, ADD)
