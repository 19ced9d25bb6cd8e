"""Choosing blocks: NSA's scores and the best of them, and the search of `best_blocks`."""

import triton
import triton.language as tl

from skimlm.model.ops.geometry import Blocks
from skimlm.model.ops.kernels.rows import LOG2E, NEVER, kernel, load_rows, locate, padded, query_rows

FILLER = tl.constexpr(2**63 - 1)


@triton.jit
def overlapping(j, phase, BLOCKS: tl.constexpr):
    """The `phase`-th compressed key that overlaps block j, and how many tokens they share."""
    begin = (phase + 1) * BLOCKS.compress_stride - BLOCKS.compress_block
    shared = tl.minimum(begin + BLOCKS.compress_block, BLOCKS.select_block) - tl.maximum(begin, 0)
    lead: tl.constexpr = BLOCKS.compress_block // BLOCKS.compress_stride - 1
    return j * (BLOCKS.select_block // BLOCKS.compress_stride) + (phase - lead), shared * 1.0


@triton.constexpr_function
def phase_count(blocks: Blocks) -> int:
    return (blocks.select_block + blocks.compress_block) // blocks.compress_stride - 1


@triton.jit
def candidates_end(position, BLOCKS: tl.constexpr):
    """A query chooses among blocks 1 up to this one, exclusive. Every key that overlaps them is visible to it."""
    own = position // BLOCKS.select_block
    return tl.where(own >= BLOCKS.select_count, own - 1, 0)


@kernel
def block_scores(
    Q, K, Lse, Positions, Starts, Scores, B, T, C, block_count,
    SHAPE: tl.constexpr, BLOCKS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    """Scores, `[B, KH, blocks, T]`, from the compressed branch's log-sum-exp. Only candidates' are meaningful.

    Keys are visited a phase at a time, so each lines up with its block and no tile needs a mask or a shuffle.
    TOKENS is so small that only the first token's document can be long enough to have a choice.
    """
    GROUP: tl.constexpr = padded(SHAPE.G, 1)
    tile, b, h = locate(B, SHAPE)
    begin = (tl.cdiv(T, TOKENS) - 1 - tile) * TOKENS
    end = tl.minimum(begin + TOKENS, T)
    t = begin + tl.arange(0, M) // GROUP
    g = tl.arange(0, M) % GROUP
    rows = ((b * T + t) * SHAPE.KH + h) * SHAPE.G + g
    live = (t < end) & (g < SHAPE.G)
    q = load_rows(Q, rows, live, SHAPE.D)
    lse = tl.load(Lse + rows, mask=live, other=float("inf"))

    tokens = begin + tl.arange(0, M // GROUP)
    last = tl.max(candidates_end(tl.load(Positions + b * T + tokens, mask=tokens < end, other=0).to(tl.int32), BLOCKS))
    last = tl.minimum(last, block_count)
    base = tl.load(Starts + b * T + begin).to(tl.int32) // BLOCKS.compress_stride
    Scores += (b * SHAPE.KH + h).to(tl.int64) * block_count * T
    scores = tl.zeros((M, N), tl.float32)
    # One flat loop, so that loads stay pipelined from one tile of blocks to the next.
    for step in range(tl.cdiv(last - 1, N) * phase_count(BLOCKS)):
        j = 1 + step // phase_count(BLOCKS) * N + tl.arange(0, N)
        phase = step % phase_count(BLOCKS)
        key, shared = overlapping(j, phase, BLOCKS)
        k = load_rows(K, (b * C + base + key) * SHAPE.KH + h, (j < last) & (base + key < C), SHAPE.D)
        products = tl.dot(q, k.T, input_precision=SHAPE.precision)
        scores += shared * tl.exp2(products * (LOG2E * SHAPE.D**-0.5) - lse[:, None])
        if phase == phase_count(BLOCKS) - 1:
            by_token = tl.sum(tl.reshape(scores, (M // GROUP, GROUP, N)), 1)
            mask = (tokens < end)[:, None] & (j < last)[None, :]
            tl.store(Scores + j[None, :] * T + tokens[:, None], by_token, mask=mask)
            scores = tl.zeros((M, N), tl.float32)


@triton.jit
def no_picks(M: tl.constexpr, COUNT: tl.constexpr, TAKEN: tl.constexpr):
    """A column of ranks for each of M queries. The first TAKEN and the padding hold a filler that nothing beats."""
    slot = tl.arange(0, padded(COUNT, 1))[:, None] + tl.zeros((1, M), tl.int64)
    return tl.where((slot >= TAKEN) & (slot < COUNT), -1 - slot, FILLER)


@triton.jit
def keep_best(best, scores, j, is_candidate):
    """Let a tile of blocks, `[blocks, M]`, displace each query's worst picks.

    A rank is a score's bits above the complement of its block, so ranks are unique and the lower block wins a tie.
    """
    bits = scores.to(tl.int32, bitcast=True)
    rising = (bits ^ ((bits >> 31) & NEVER)).to(tl.int64) + 2**31  # in the order of the scores, and never negative
    ranks = tl.where(is_candidate, (rising << 31) | (j ^ NEVER).to(tl.int64), -FILLER)
    top = tl.max(ranks, 0)
    worst = tl.min(best, 0)
    while tl.max((top > worst).to(tl.int32)) > 0:
        best = tl.where(best == worst[None, :], tl.maximum(top, worst)[None, :], best)
        ranks = tl.where(ranks == top[None, :], -FILLER, ranks)
        top = tl.max(ranks, 0)
        worst = tl.min(best, 0)
    return best


@triton.jit
def picked_blocks(best):
    return tl.where((best == FILLER) | (best < 0), 0, (~best & NEVER).to(tl.int32))


@kernel
def pick_blocks(
    Scores, Positions, Starts, Owners, B, T, S, block_count,
    SHAPE: tl.constexpr, BLOCKS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Each group's far blocks, `[B, T, KH, far_count]`, as *owners*: `(h * B + b) * S + first column`, or NEVER."""
    COUNT: tl.constexpr = BLOCKS.select_count - 2
    tile, b, h = locate(B, SHAPE)
    t = (tl.cdiv(T, M) - 1 - tile) * M + tl.arange(0, M)
    last = candidates_end(tl.load(Positions + b * T + t, mask=t < T, other=0).to(tl.int32), BLOCKS)
    last = tl.minimum(last, block_count)
    Scores += (b * SHAPE.KH + h).to(tl.int64) * block_count * T
    best = no_picks(M, COUNT, TAKEN=1)
    for begin in range(1, tl.max(last), N):
        j = begin + tl.arange(0, N)[:, None]
        is_candidate = j < last[None, :]
        best = keep_best(best, tl.load(Scores + j * T + t[None, :], mask=is_candidate, other=0), j, is_candidate)

    origin = (h * B + b) * S + tl.load(Starts + b * T + t, mask=t < T, other=0).to(tl.int32)
    owners = tl.where(last[None, :] > 0, origin[None, :] + picked_blocks(best) * BLOCKS.select_block, NEVER)
    slot = tl.arange(0, best.shape[0])[:, None]
    tl.store(
        Owners + ((b * T + t[None, :]) * SHAPE.KH + h) * COUNT + slot, owners, mask=(t < T)[None, :] & (slot < COUNT)
    )


@triton.jit
def _maxima(q, K, b, h, base, j, last, S, SHAPE: tl.constexpr, RANKING: tl.constexpr):
    """Each query's highest product in each of the blocks j, `[M, blocks]`."""
    PER_BLOCK: tl.constexpr = RANKING.block_size // RANKING.stride
    scores = tl.full((q.shape[0], j.shape[0]), float("-inf"), tl.float32)
    for inside in range(PER_BLOCK):  # one key of each block at a time, so that no tile needs a shuffle
        key = base + j * PER_BLOCK + inside
        k = load_rows(K, (b * S + key) * SHAPE.KH + h, (j < last) & (key < S), SHAPE.D)
        scores = tl.maximum(scores, tl.dot(q, k.T, input_precision=SHAPE.precision))
    return scores


@triton.jit
def _ranking_tile(
    Positions, Starts, B, T, SHAPE: tl.constexpr, RANKING: tl.constexpr, ROWS: tl.constexpr, M: tl.constexpr
):
    """ROWS is so small that only the first token's document can be long enough to have a choice."""
    tile, b, h = locate(B, SHAPE)
    begin = (tl.cdiv(T * SHAPE.G, ROWS) - 1 - tile) * ROWS
    packed = begin + tl.arange(0, M)
    live = packed < tl.minimum(begin + ROWS, T * SHAPE.G)
    own = tl.load(Positions + b * T + packed // SHAPE.G, mask=live, other=0).to(tl.int32) // RANKING.block_size
    base = tl.load(Starts + b * T + begin // SHAPE.G).to(tl.int32) // RANKING.stride
    return b, h, query_rows(packed, b, h, T, SHAPE), live, own, tl.max(tl.where(own > RANKING.slots, own, 0)), base


@kernel
def block_maxima(
    Q, K, Positions, Starts, Scores, B, T, S, block_count,
    SHAPE: tl.constexpr, RANKING: tl.constexpr, ROWS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A decoding step's scores, `[B, T, H, blocks]`. Its queries are too few to fill the device without its blocks."""
    b, h, rows, live, _, last, base = _ranking_tile(Positions, Starts, B, T, SHAPE, RANKING, ROWS, M)
    q = load_rows(Q, rows, live, SHAPE.D)
    for first in range(tl.program_id(1) * N, last, tl.num_programs(1) * N):
        j = first + tl.arange(0, N)
        scores = _maxima(q, K, b, h, base, j, last, S, SHAPE, RANKING)
        at = rows.to(tl.int64)[:, None] * block_count + j[None, :]
        tl.store(Scores + at, scores, mask=live[:, None] & (j < block_count)[None, :])


@kernel
def best_blocks(
    Q, K, Positions, Starts, Scores, Best, B, T, S, block_count,
    SHAPE: tl.constexpr, RANKING: tl.constexpr, ROWS: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """A program keeps the best blocks of ROWS packed queries. Without `Scores` it makes its own, and stores none."""
    b, h, rows, live, own, last, base = _ranking_tile(Positions, Starts, B, T, SHAPE, RANKING, ROWS, M)
    q = load_rows(Q, rows, live, SHAPE.D)
    best = no_picks(M, RANKING.slots, TAKEN=0)
    for first in range(0, last, N):
        j = first + tl.arange(0, N)
        if Scores is None:
            scores = _maxima(q, K, b, h, base, j, last, S, SHAPE, RANKING)
        else:
            stored = live[:, None] & (j < tl.minimum(last, block_count))[None, :]
            scores = tl.load(Scores + rows.to(tl.int64)[:, None] * block_count + j[None, :], mask=stored, other=0)
        best = keep_best(best, scores.T, j[:, None], j[:, None] < own[None, :])

    slot = tl.arange(0, best.shape[0])[:, None]
    picks = tl.where(own[None, :] > RANKING.slots, picked_blocks(best), tl.where(slot < own[None, :], slot, -1))
    at = rows.to(tl.int64)[None, :] * RANKING.slots + slot
    tl.store(Best + at, picks.to(tl.int64), mask=live[None, :] & (slot < RANKING.slots))
