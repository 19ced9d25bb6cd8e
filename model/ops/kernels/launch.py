"""Buffers and grids for the kernels. Nothing here waits for the device, and no shape depends on a tensor's values."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks, Ranking
from skimlm.model.ops.kernels import band as band_kernels
from skimlm.model.ops.kernels import decode, far, selection
from skimlm.model.ops.kernels.rows import NEVER, Shape, padded
from skimlm.model.ops.kernels.tiles import LAUNCH_OPTIONS, tile_for

CHUNK_BYTES = 512 << 20  # bounds the block scores and partial results that exist at once
DECODE_TOKENS = 4  # up to this many queries in a row, sharing out the keys beats tiling the queries
DECODE_PROGRAMS = 512  # enough to keep every multiprocessor loading
SEGMENT_ROWS = 1024  # query rows for each program of the far kernels


class Branch(NamedTuple):
    """One band of attention, with its results."""

    k: Tensor
    v: Tensor
    band: Band
    out: Tensor
    lse: Tensor


class NsaSaved(NamedTuple):
    """What NSA's backward pass needs from its forward pass."""

    compressed_out: Tensor
    compressed_lse: Tensor
    selected_out: Tensor
    selected_lse: Tensor
    window_out: Tensor
    window_lse: Tensor
    owners: Tensor
    order: Tensor


class SortedPicks(NamedTuple):
    """Far picks, `[B, T, pickers, slots]`, sorted by block within each chunk. `far.py` explains them."""

    owners: Tensor
    order: Tensor

    @classmethod
    def empty(cls, q: Tensor, picks: Picks) -> "SortedPicks":
        owners = q.new_empty(*q.shape[:2], picks.pickers, picks.slots, dtype=torch.int32)
        return cls(owners, torch.empty_like(owners, dtype=torch.int64))


class Chunk(NamedTuple):
    """Contiguous tokens of `[B, T]`: whole rows, or a span of one row."""

    rows: slice
    tokens: slice


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def precision_of(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def shape_of(q: Tensor, v: Tensor) -> Shape:
    return Shape(v.shape[2], q.shape[2] // v.shape[2], q.shape[3], v.shape[3], precision_of(q.dtype))


def _floats(like: Tensor, *size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.float32)


def band_forward(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Branch:
    B, T, H, _ = q.shape
    shape = shape_of(q, v)
    tile = tile_for("band_forward", shape, q)
    out = q.new_empty(B, T, H, shape.E)
    lse = _floats(q, B, T, H)
    band_kernels.band_forward[(cdiv(T * shape.G, tile.M) * B * shape.KH,)](
        Q=q, K=k, V=v, Positions=layout.positions, Starts=layout.starts, Out=out, Lse=lse, Products=None,
        B=B, T=T, S=k.shape[1], SHAPE=shape, BAND=band, SPLITS=1, **tile.options(),
    )  # fmt: skip
    return Branch(k, v, band, out, lse)


def band_query_gradient(
    q: Tensor,
    branch: Branch,
    layout: Layout,
    dout: Tensor,
    dq: Tensor,
    earlier_dq: Tensor | None = None,
    gates: Tensor | None = None,
    dgates: Tensor | None = None,
    gated_dout: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fills dq, and with a branch's `gates` also `dgates` and `gated_dout`. Returns the packed statistics and delta."""
    B, T, _, _ = q.shape
    shape = shape_of(q, branch.v)
    tile = tile_for("band_query_gradient", shape, q)
    delta = torch.empty_like(branch.lse)
    statistics = _floats(q, B, shape.KH, 2, cdiv(T * shape.G, 16) * 16)
    band_kernels.band_query_gradient[(cdiv(T * shape.G, tile.M) * B * shape.KH,)](
        Q=q, K=branch.k, V=branch.v, Positions=layout.positions, Starts=layout.starts,
        Out=branch.out, Lse=branch.lse, DOut=dout, Statistics=statistics, Delta=delta,
        DQ=dq, EarlierDQ=earlier_dq, Gates=gates, DGates=dgates, GatedDOut=gated_dout,
        B=B, T=T, S=branch.k.shape[1], SHAPE=shape, BAND=branch.band, **tile.options(),
    )  # fmt: skip
    return statistics, delta


def band_key_gradients(
    q: Tensor, branch: Branch, layout: Layout, dout: Tensor, statistics: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    B, T, _, _ = q.shape
    S = branch.k.shape[1]
    shape = shape_of(q, branch.v)
    tile = tile_for("band_key_gradients", shape, q)
    rows = T * shape.G
    # Pooled keys are too few to fill the device, so runs of their queries go to different programs.
    shared = branch.band.stride > 1
    run_length = max(cdiv(rows, 32 * tile.M) * tile.M, SEGMENT_ROWS) if shared else rows
    dk = torch.zeros_like(branch.k, dtype=torch.float32) if shared else torch.empty_like(branch.k, dtype=dtype)
    dv = torch.zeros_like(branch.v, dtype=torch.float32) if shared else torch.empty_like(branch.v, dtype=dtype)
    band_kernels.band_key_gradients[cdiv(S, tile.N) * B * shape.KH, cdiv(rows, run_length)](
        Q=q, K=branch.k, V=branch.v, Positions=layout.positions, Starts=layout.starts,
        DOut=dout, Statistics=statistics, DK=dk, DV=dv,
        B=B, T=T, S=S, run_length=run_length, SHAPE=shape, BAND=branch.band, ADD=shared, **tile.options(),
    )  # fmt: skip
    return dk.to(dtype), dv.to(dtype)


def chunks(q: Tensor, v: Tensor, picks: Picks) -> Iterator[Chunk]:
    """Of about equal size."""
    B, T, H, _ = q.shape
    _, S, KH, E = v.shape
    parts = picks.slots * cdiv(picks.block_size, 64) * H * (E * q.element_size() + 4)
    tokens = max(CHUNK_BYTES // (parts + KH * cdiv(S, picks.block_size) * 4), 1)
    rows = cdiv(B, cdiv(B, max(tokens // T, 1)))
    span = cdiv(T, cdiv(T, tokens))
    return (Chunk(slice(b, b + rows), slice(t, t + span)) for b in range(0, B, rows) for t in range(0, T, span))


def pick_owners(q: Tensor, k_cmp: Tensor, lse: Tensor, blocks: Blocks, layout: Layout, key_count: int) -> Tensor:
    """The far blocks of one chunk, as `selection.pick_blocks` numbers them."""
    B, T, _, _ = q.shape
    shape = shape_of(q, k_cmp)
    block_count = cdiv(key_count, blocks.select_block)
    group = padded(shape.G, 1)
    tile = tile_for("block_scores", shape, q)
    tile = tile._replace(M=max(tile.M, group))
    scores = _floats(q, B, shape.KH, block_count, T)
    tokens = min(tile.M // group, blocks.sparse_from)
    selection.block_scores[(cdiv(T, tokens) * B * shape.KH,)](
        Q=q, K=k_cmp, Lse=lse, Positions=layout.positions, Starts=layout.starts, Scores=scores,
        B=B, T=T, C=k_cmp.shape[1], block_count=block_count, SHAPE=shape, BLOCKS=blocks, TOKENS=tokens,
        **tile.options(),
    )  # fmt: skip
    tile = tile_for("pick_blocks", shape, q)
    owners = q.new_empty(B, T, shape.KH, blocks.far_count, dtype=torch.int32)
    selection.pick_blocks[(cdiv(T, tile.M) * B * shape.KH,)](
        Scores=scores, Positions=layout.positions, Starts=layout.starts, Owners=owners,
        B=B, T=T, S=key_count, block_count=block_count, SHAPE=shape, BLOCKS=blocks, **tile.options(),
    )  # fmt: skip
    return owners


def best_blocks(q: Tensor, k: Tensor, ranking: Ranking, layout: Layout) -> Tensor:
    B, T, H, _ = q.shape
    shape = shape_of(q, k)
    tile = tile_for("best_blocks", shape, q)
    if decoding := T <= DECODE_TOKENS:
        tile = tile._replace(M=16)
    rows = min(tile.M, ranking.sparse_from * shape.G)
    programs = cdiv(T * shape.G, rows) * B * shape.KH
    block_count = cdiv(k.shape[1] * ranking.stride, ranking.block_size)
    best = q.new_empty(B, T, H, ranking.slots, dtype=torch.int64)
    arguments = dict(
        Q=q, K=k, Positions=layout.positions, Starts=layout.starts,
        Scores=_floats(q, B, T, H, block_count) if decoding else None,
        B=B, T=T, S=k.shape[1], block_count=block_count, SHAPE=shape, RANKING=ranking, ROWS=rows,
    )  # fmt: skip
    if decoding:
        splits = min(cdiv(block_count, 16), DECODE_PROGRAMS)
        selection.block_maxima[programs, splits](**arguments, **tile._replace(N=16).options())
    selection.best_blocks[(programs,)](Best=best, **arguments, **tile.options())
    return best


def _picking_shape(q: Tensor, v: Tensor, picks: Picks) -> Shape:
    return shape_of(q, v)._replace(G=q.shape[2] // picks.pickers)


def _far_launch(
    kernel: str, q: Tensor, v: Tensor, owners: Tensor, picks: Picks
) -> tuple[tuple[int, int], dict[str, Any]]:
    """The grid, and the sizes and constants, which the two far kernels share."""
    shape = _picking_shape(q, v, picks)
    pairs = padded(cdiv(SEGMENT_ROWS, shape.G))
    tile = tile_for(kernel, shape, q)
    tile = tile._replace(N=min(tile.N, padded(picks.block_size)))
    sizes = dict(B=len(v), S=v.shape[1], pair_count=owners.numel(), SHAPE=shape, PICKS=picks, PAIRS=pairs)
    return (cdiv(owners.numel(), pairs), cdiv(picks.block_size, tile.N)), sizes | tile.options()


def _far_parts(
    q: Tensor, near: Branch, owners: Tensor, picks: Picks, chunk: Chunk, into: SortedPicks, gaps: bool
) -> tuple[tuple[int], dict[str, Any]]:
    """Sorts one chunk's picks and attends to them. Returns the grid and arguments of a kernel that combines the parts.

    With `gaps`, any slot may be unused.
    """
    torch.sort(owners.view(-1), stable=True, out=(into.owners[chunk].view(-1), into.order[chunk].view(-1)))
    grid, sizes = _far_launch("far_forward", q, near.v[chunk.rows], owners, picks)
    shape = sizes["SHAPE"]
    pieces = grid[1]  # of each block
    parts = q.new_empty(owners.numel() * pieces * shape.G, shape.E)
    part_lse = _floats(q, len(parts))
    if gaps:
        part_lse.fill_(-math.inf)
    far.far_forward[grid](
        Q=q[chunk], K=near.k[chunk.rows], V=near.v[chunk.rows], Owners=into.owners[chunk], Order=into.order[chunk],
        Parts=parts, PartLse=part_lse, **sizes,
    )  # fmt: skip
    height = max(1024 // padded(shape.E), 1)
    lse = near.lse[chunk]
    arguments = dict(Lse=lse, Parts=parts, PartLse=part_lse, SHAPE=shape, PARTS=picks.slots * pieces, M=height)
    return (cdiv(lse.numel(), height),), arguments | LAUNCH_OPTIONS


def _add_far_gradients(
    q: Tensor, branch: Branch, picks: Picks, picked: SortedPicks, dout: Tensor, delta: Tensor,
    dq: Tensor, dk: Tensor, dv: Tensor,
) -> None:  # fmt: skip
    for chunk in chunks(q, branch.v, picks):
        grid, sizes = _far_launch("far_backward", q, branch.v[chunk.rows], picked.owners[chunk], picks)
        far.far_backward[grid](
            Q=q[chunk], K=branch.k[chunk.rows], V=branch.v[chunk.rows],
            Owners=picked.owners[chunk], Order=picked.order[chunk], Lse=branch.lse[chunk], DOut=dout[chunk],
            Delta=delta[chunk], DQ=dq[chunk], DK=dk[chunk.rows], DV=dv[chunk.rows], **sizes,
        )  # fmt: skip


def block_forward(
    q: Tensor, k: Tensor, v: Tensor, columns: Tensor, picks: Picks, layout: Layout
) -> tuple[Branch, SortedPicks]:
    branch = band_forward(q, k, v, picks.near, layout)
    picked = SortedPicks.empty(q, picks)
    heads = torch.arange(picks.pickers, device=q.device)[:, None] // (picks.pickers // k.shape[2])
    for chunk in chunks(q, v, picks):
        here = columns[chunk]
        rows = heads * len(here) + torch.arange(len(here), device=q.device)[:, None, None, None]
        owners = torch.where(here < 0, NEVER.value, rows * k.shape[1] + here).int()
        grid, parts = _far_parts(q, branch, owners, picks, chunk, picked, gaps=True)
        far.combine_blocks[grid](Near=branch.out[chunk], row_count=branch.lse[chunk].numel(), **parts)
        del parts  # or two chunks' worth would exist at once
    return branch, picked


def block_backward(
    q: Tensor, branch: Branch, picks: Picks, picked: SortedPicks, layout: Layout, dout: Tensor
) -> list[Tensor]:
    dq = torch.empty_like(q, dtype=torch.float32)
    statistics, delta = band_query_gradient(q, branch, layout, dout, dq)
    dk, dv = band_key_gradients(q, branch, layout, dout, statistics, torch.float32)
    _add_far_gradients(q, branch, picks, picked, dout, delta, dq, dk, dv)
    return [x.to(q.dtype) for x in (dq, dk, dv)]


def nsa_forward(
    q: Tensor, kv: NsaKeys, gates: Tensor, blocks: Blocks, window: int, layout: Layout
) -> tuple[Tensor, NsaSaved]:
    compressed = band_forward(q, kv.k_cmp, kv.v_cmp, blocks.compressed, layout)
    selected = band_forward(q, kv.k_slc, kv.v_slc, blocks.near, layout)
    recent = band_forward(q, kv.k_win, kv.v_win, Band.window(window), layout)
    out = torch.empty_like(selected.out)
    picks = blocks.far_picks(kv.v_slc.shape[2])
    picked = SortedPicks.empty(q, picks)
    for chunk in chunks(q, kv.v_slc, picks):
        here = Layout(layout.positions[chunk], layout.starts[chunk])
        owners = pick_owners(q[chunk], kv.k_cmp[chunk.rows], compressed.lse[chunk], blocks, here, kv.k_slc.shape[1])
        grid, parts = _far_parts(q, selected, owners, picks, chunk, picked, gaps=False)
        far.combine_branches[grid](
            Compressed=compressed.out[chunk], Selected=selected.out[chunk], Window=recent.out[chunk],
            Gates=gates[chunk], Positions=here.positions, Out=out[chunk], T=here.positions.numel(), BLOCKS=blocks,
            **parts,
        )  # fmt: skip
        del parts  # or two chunks' worth would exist at once
    return out, NsaSaved(compressed.out, compressed.lse, selected.out, selected.lse, recent.out, recent.lse, *picked)


def nsa_backward(
    q: Tensor, kv: NsaKeys, gates: Tensor, saved: NsaSaved, blocks: Blocks, window: int, layout: Layout, dout: Tensor
) -> list[Tensor]:
    """Gradients of q, of each branch's keys and values, and of the gates."""
    compressed = Branch(kv.k_cmp, kv.v_cmp, blocks.compressed, saved.compressed_out, saved.compressed_lse)
    selected = Branch(kv.k_slc, kv.v_slc, blocks.near, saved.selected_out, saved.selected_lse)
    recent = Branch(kv.k_win, kv.v_win, Band.window(window), saved.window_out, saved.window_lse)
    dq_sum = torch.empty_like(q, dtype=torch.float32)
    dq = torch.empty_like(q)
    dgates = torch.empty_like(gates)
    gated = torch.empty_like(dout)  # the dout of the branch in hand

    def band_gradients(
        branch: Branch, gate: int, earlier_dq: Tensor | None, into: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        statistics, delta = band_query_gradient(
            q, branch, layout, dout, into, earlier_dq, gates[..., gate], dgates[..., gate], gated
        )
        dk, dv = band_key_gradients(q, branch, layout, gated, statistics, dtype)
        return dk, dv, delta

    dk_cmp, dv_cmp, _ = band_gradients(compressed, gate=0, earlier_dq=None, into=dq_sum, dtype=q.dtype)
    dk_slc, dv_slc, delta = band_gradients(selected, gate=1, earlier_dq=dq_sum, into=dq_sum, dtype=torch.float32)
    picked = SortedPicks(saved.owners, saved.order)
    _add_far_gradients(q, selected, blocks.far_picks(kv.v_slc.shape[2]), picked, gated, delta, dq_sum, dk_slc, dv_slc)
    dk_slc = dk_slc.to(q.dtype)
    dv_slc = dv_slc.to(q.dtype)
    dk_win, dv_win, _ = band_gradients(recent, gate=2, earlier_dq=dq_sum, into=dq, dtype=q.dtype)
    return [dq, dk_cmp, dv_cmp, dk_slc, dv_slc, dk_win, dv_win, dgates]


def _band_splits(
    q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout, products: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    B, T, H, _ = q.shape
    shape = shape_of(q, v)
    tile = tile_for("band_splits", shape, q)
    tile = tile._replace(M=max(tile.M, min(padded(shape.G), 64)))
    reach = band.units * band.unit // tile.N if band.units else 32
    splits = max(min(padded(cdiv(DECODE_PROGRAMS, B * shape.KH), 1), reach, 32), 2)
    parts = _floats(q, B * T * H * splits, shape.E)
    part_lse = _floats(q, len(parts))
    band_kernels.band_forward[cdiv(T * shape.G, tile.M) * B * shape.KH, splits](
        Q=q, K=k, V=v, Positions=layout.positions, Starts=layout.starts, Out=parts, Lse=part_lse, Products=products,
        B=B, T=T, S=k.shape[1], SHAPE=shape, BAND=band, SPLITS=splits, **tile.options(),
    )  # fmt: skip
    return parts, part_lse, splits


def band_decode(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    B, T, H, _ = q.shape
    shape = shape_of(q, v)
    parts, part_lse, splits = _band_splits(q, k, v, band, layout, None)
    out = q.new_empty(B, T, H, shape.E)
    decode.band_decode[(B * T * shape.KH,)](
        Parts=parts, PartLse=part_lse, Out=out, SHAPE=shape, SPLITS=splits, **LAUNCH_OPTIONS
    )
    return out


def block_decode(q: Tensor, k: Tensor, v: Tensor, columns: Tensor, picks: Picks, layout: Layout) -> Tensor:
    B, T, H, _ = q.shape
    shape = _picking_shape(q, v, picks)
    tile = tile_for("nsa_decode", shape, q)._replace(M=padded(shape.G))
    out = q.new_empty(B, T, H, shape.E)
    decode.block_decode[(B * T * picks.pickers,)](
        Q=q, K=k, V=v, Far=columns, Positions=layout.positions, Starts=layout.starts, Out=out,
        T=T, S=k.shape[1], SHAPE=shape, PICKS=picks, NEAR=picks.near, **tile.options(),
    )  # fmt: skip
    return out


def nsa_decode(q: Tensor, kv: NsaKeys, gates: Tensor, blocks: Blocks, window: int, layout: Layout) -> Tensor:
    B, T, H, _ = q.shape
    shape = shape_of(q, kv.v_slc)
    products = _floats(q, B, T, H, kv.k_cmp.shape[1])
    parts, part_lse, splits = _band_splits(q, kv.k_cmp, kv.v_cmp, blocks.compressed, layout, products)
    picks = q.new_empty(B, T, shape.KH, blocks.far_count, dtype=torch.int32)
    out = q.new_empty(B, T, H, shape.E)
    decode.nsa_decode[(B * T * shape.KH,)](
        Q=q, KSelected=kv.k_slc, VSelected=kv.v_slc, KWindow=kv.k_win, VWindow=kv.v_win, Gates=gates,
        Positions=layout.positions, Starts=layout.starts,
        Parts=parts, PartLse=part_lse, Products=products, Picks=picks, Out=out,
        T=T, S=kv.k_slc.shape[1], C=kv.k_cmp.shape[1], window_keys=kv.k_win.shape[1],
        SHAPE=shape, BLOCKS=blocks, NEAR=blocks.near, WINDOW=Band.window(window), SPLITS=splits,
        **tile_for("nsa_decode", shape, q).options(),
    )  # fmt: skip
    return out
