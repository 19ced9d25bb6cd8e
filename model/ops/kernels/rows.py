"""What all the kernels share: addressing, loads and stores, and the band rule.

Tensors are contiguous. A *row* is one head of one token: row `(token * KH + kv_head) * G + g` of q, and row
`column * KH + kv_head` of k, with tokens and columns counted through the whole batch. A tile packs the G heads of
consecutive tokens, so it is full at any group size. Rows fit in 32 bits, and widen when they become addresses.

The constant `SHAPE` is a `Shape`, `BAND` a `Band`, and so on. Scores are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
LOWEST = tl.constexpr(-3e38)  # the log-sum-exp of no keys: finite, so that differences of two are not NaN
NEVER = tl.constexpr(2**31 - 1)

# Triton would compile again for lengths that are 1 or divisible by 16, and for slices that are not aligned.
kernel = triton.jit(
    do_not_specialize=["B", "T", "S", "C", "block_count", "pair_count", "row_count", "run_length", "window_keys"],
    do_not_specialize_on_alignment=["Positions", "Starts", "Gates", "DGates", "Lse", "Delta", "Owners", "Order"],
)


class Shape(NamedTuple):
    KH: int  # KV heads
    G: int  # query heads for each
    D: int  # size of a query or key
    E: int  # size of a value
    precision: str  # of float32 products


@triton.constexpr_function
def padded(size: int, least: int = 16) -> int:
    """Tiles have sides that are powers of two, and 16 or more where they are multiplied."""
    return max(1 << (size - 1).bit_length(), least)


@triton.jit
def load_rows(X, rows, live, WIDTH: tl.constexpr):
    d = tl.arange(0, padded(WIDTH))[None, :]
    return tl.load(X + rows.to(tl.int64)[:, None] * WIDTH + d, mask=live[:, None] & (d < WIDTH), other=0)


@triton.jit
def store_rows(X, rows, live, WIDTH: tl.constexpr, x, ADD: tl.constexpr = False):
    d = tl.arange(0, padded(WIDTH))[None, :]
    at = X + rows.to(tl.int64)[:, None] * WIDTH + d
    mask = live[:, None] & (d < WIDTH)
    if ADD:
        tl.atomic_add(at, x, mask=mask, sem="relaxed")
    else:
        tl.store(at, x.to(X.dtype.element_ty), mask=mask)


@triton.jit
def locate(B, SHAPE: tl.constexpr):
    """This program's tile, batch row and KV head. One grid axis holds all three, as only the first is long enough."""
    program = tl.program_id(0)
    return program // (B * SHAPE.KH), program // SHAPE.KH % B, program % SHAPE.KH


@triton.jit
def query_rows(packed, b, h, T, SHAPE: tl.constexpr):
    """The rows of q behind packed indices, `t * G + g`."""
    t = (packed.to(tl.uint32) // SHAPE.G).to(tl.int32)  # unsigned division needs no correction for the sign
    return (b * T * SHAPE.KH + h) * SHAPE.G + t * ((SHAPE.KH - 1) * SHAPE.G) + packed


@triton.jit
def band_columns(Positions, Starts, b, t, T, S, BAND: tl.constexpr):
    """`Band.columns` for tokens t of batch row b. Tokens past the end repeat the last one."""
    t = tl.minimum(t, T - 1)
    position = tl.load(Positions + b * T + t).to(tl.int32)
    if BAND.trailing:
        first = S - T + t - position
    else:
        first = tl.load(Starts + b * T + t).to(tl.int32) // BAND.stride
    stop = first + tl.maximum(position + (1 + BAND.stride - BAND.block), 0) // BAND.stride
    if BAND.units > 0:
        skipped = tl.maximum(position // BAND.unit - (BAND.units - 1), 0) * BAND.unit
        first += tl.where(position >= BAND.whole, skipped, 0)
    return tl.maximum(first, 0), tl.minimum(stop, S)
