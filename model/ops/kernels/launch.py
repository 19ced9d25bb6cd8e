"""Buffers and grids for the kernels. Nothing here waits for the device, and no shape depends on a tensor's values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout
from skimlm.model.ops.kernels import band as band_kernels
from skimlm.model.ops.kernels import decode, far, selection
from skimlm.model.ops.kernels.rows import Shape, padded
from skimlm.model.ops.kernels.tiles import LAUNCH_OPTIONS, tile_for

CHUNK_BYTES = 512 << 20  # bounds the block scores and partial results that exist at once
DECODE_PROGRAMS = 512  # enough to keep every multiprocessor loading
SEGMENT_ROWS = 1024  # query rows for each program of the far kernels


class Branch(NamedTuple):
    """One band of attention, with its results."""

    k: Tensor
    v: Tensor
    band: Band
    out: Tensor
    lse: Tensor


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def precision_of(dtype: torch.dtype) -> str:
    return "tf32" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def shape_of(q: Tensor, v: Tensor) -> Shape:
    return Shape(v.shape[2], q.shape[2] // v.shape[2], q.shape[3], v.shape[3], precision_of(q.dtype))


def _floats(like: Tensor, *size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.float32)


def band_forward(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Branch:
    (B, T, H, _), shape = q.shape, shape_of(q, v)
    tile = tile_for("band_forward", shape, q)
    out = q.new_empty(B, T, H, shape.E)
    lse = _floats(q, B, T, H)
    band_kernels.band_forward[(cdiv(T * shape.G, tile.M) * B * shape.KH,)](
        q, k, v, layout.positions, layout.starts, out, lse, None, B, T, k.shape[1], shape, band, 1, **tile.options()
    )
    return Branch(k, v, band, out, lse)


def band_query_gradient(
    q: Tensor,
    branch: Branch,
    layout: Layout,
    dout: Tensor,
    dq: Tensor,
    earlier_dq: Tensor | None = None,
    gating: tuple[Tensor, Tensor, Tensor] | tuple[None, None, None] = (None, None, None),
) -> tuple[Tensor, Tensor]:
    """Fills dq, and returns the packed statistics and delta.

    `gating` is the branch's gates, and buffers for their gradient and its dout."""
    (B, T, _, _), (k, v, band, out, lse), shape = q.shape, branch, shape_of(q, branch.v)
    tile, delta = tile_for("band_query_gradient", shape, q), torch.empty_like(lse)
    statistics = _floats(q, B, shape.KH, 2, cdiv(T * shape.G, 16) * 16)
    band_kernels.band_query_gradient[(cdiv(T * shape.G, tile.M) * B * shape.KH,)](
        *(q, k, v, layout.positions, layout.starts, out, lse, dout, statistics, delta, dq, earlier_dq, *gating),
        *(B, T, k.shape[1], shape, band),
        **tile.options(),
    )
    return statistics, delta


def band_key_gradients(
    q: Tensor, branch: Branch, layout: Layout, dout: Tensor, statistics: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    (B, T, _, _), (k, v, band, _, _), shape = q.shape, branch, shape_of(q, branch.v)
    tile, rows = tile_for("band_key_gradients", shape, q), T * shape.G
    # Pooled keys are too few to fill the device, so runs of their queries go to different programs.
    shared = band.stride > 1
    run_length = max(cdiv(rows, 32 * tile.M) * tile.M, SEGMENT_ROWS) if shared else rows
    dk, dv = (torch.zeros_like(x, dtype=torch.float32) if shared else torch.empty_like(x, dtype=dtype) for x in (k, v))
    band_kernels.band_key_gradients[cdiv(k.shape[1], tile.N) * B * shape.KH, cdiv(rows, run_length)](
        *(q, k, v, layout.positions, layout.starts, dout, statistics, dk, dv),
        *(B, T, k.shape[1], run_length, shape, band, shared),
        **tile.options(),
    )
    return dk.to(dtype), dv.to(dtype)


def chunks(q: Tensor, v: Tensor, blocks: Blocks) -> Iterator[tuple[slice, slice]]:
    """Contiguous pieces of the `[B, T]` tokens, of about equal size: whole rows, or spans of one row."""
    (B, T, H, _), (_, S, KH, E) = q.shape, v.shape
    parts = blocks.far_count * cdiv(blocks.select_block, 64) * H * (E * q.element_size() + 4)
    tokens = max(CHUNK_BYTES // (parts + KH * cdiv(S, blocks.select_block) * 4), 1)
    rows, span = cdiv(B, cdiv(B, max(tokens // T, 1))), cdiv(T, cdiv(T, tokens))
    return ((slice(b, b + rows), slice(t, t + span)) for b in range(0, B, rows) for t in range(0, T, span))


def pick_owners(q: Tensor, k_cmp: Tensor, lse: Tensor, blocks: Blocks, layout: Layout, key_count: int) -> Tensor:
    """The far blocks of one chunk, as `selection.pick_blocks` numbers them."""
    B, T, _, _ = q.shape
    shape = shape_of(q, k_cmp)
    block_count = cdiv(key_count, blocks.select_block)
    tile, group = tile_for("block_scores", shape, q), padded(shape.G, 1)
    tile = tile._replace(M=max(tile.M, group))
    scores = _floats(q, B, shape.KH, block_count, T)
    tokens = min(tile.M // group, blocks.sparse_from)
    selection.block_scores[(cdiv(T, tokens) * B * shape.KH,)](
        *(q, k_cmp, lse, layout.positions, layout.starts, scores, B, T, k_cmp.shape[1], block_count, shape, blocks),
        TOKENS=tokens,
        **tile.options(),
    )
    tile = tile_for("pick_blocks", shape, q)
    owners = q.new_empty(B, T, shape.KH, blocks.far_count, dtype=torch.int32)
    selection.pick_blocks[(cdiv(T, tile.M) * B * shape.KH,)](
        scores, layout.positions, layout.starts, owners, B, T, key_count, block_count, shape, blocks, **tile.options()
    )
    return owners


def _far_launch(
    kernel: str, q: Tensor, v: Tensor, owners: Tensor, blocks: Blocks
) -> tuple[tuple[int, int], dict[str, Any]]:
    shape = shape_of(q, v)
    tile, pairs = tile_for(kernel, shape, q), padded(cdiv(SEGMENT_ROWS, shape.G))
    tile = tile._replace(N=min(tile.N, padded(blocks.select_block)))
    sizes = dict(B=len(v), S=v.shape[1], pair_count=owners.numel(), SHAPE=shape, BLOCKS=blocks, PAIRS=pairs)
    return (cdiv(owners.numel(), pairs), cdiv(blocks.select_block, tile.N)), sizes | tile.options()


def nsa_forward(
    q: Tensor, kv: list[Tensor], gates: Tensor, blocks: Blocks, window: int, layout: Layout
) -> tuple[Tensor, list[Branch], Tensor, Tensor]:
    """The output, then what the backward pass needs: the branches, and each chunk's sorted owners and pairs."""
    branches = [band_forward(q, kv[2 * i], kv[2 * i + 1], band, layout) for i, band in enumerate(blocks.bands(window))]
    (compressed, selected, recent), shape = branches, shape_of(q, kv[3])
    out = torch.empty_like(selected.out)
    owners = q.new_empty(*q.shape[:2], shape.KH, blocks.far_count, dtype=torch.int32)
    order = torch.empty_like(owners, dtype=torch.int64)
    for chunk in chunks(q, selected.v, blocks):
        rows, here = chunk[0], Layout(layout.positions[chunk], layout.starts[chunk])
        queries = q[chunk]
        k = selected.k[rows]
        v = selected.v[rows]
        plan = owners[chunk].view(-1), order[chunk].view(-1)
        picked = pick_owners(queries, compressed.k[rows], compressed.lse[chunk], blocks, here, k.shape[1])
        torch.sort(picked.view(-1), stable=True, out=plan)
        grid, sizes = _far_launch("far_forward", queries, v, picked, blocks)
        part_rows = picked.numel() * grid[1] * shape.G
        parts = q.new_empty(part_rows, shape.E), _floats(q, part_rows)
        far.far_forward[grid](queries, k, v, *plan, *parts, **sizes)
        tokens, height = here.positions.numel(), max(1024 // padded(shape.E), 1)
        far.combine_branches[(cdiv(tokens * q.shape[2], height),)](
            *(compressed.out[chunk], selected.out[chunk], selected.lse[chunk], recent.out[chunk], *parts),
            *(gates[chunk], here.positions, out[chunk], tokens, shape, blocks, blocks.far_count * grid[1], height),
            **LAUNCH_OPTIONS,
        )
        del parts  # or two chunks' worth would exist at once
    return out, branches, owners, order


def nsa_backward(
    q: Tensor,
    branches: list[Branch],
    gates: Tensor,
    owners: Tensor,
    order: Tensor,
    blocks: Blocks,
    layout: Layout,
    dout: Tensor,
) -> list[Tensor]:
    """Gradients of q, of each branch's keys and values, and of the gates."""
    dq_sum, dq = torch.empty_like(q, dtype=torch.float32), torch.empty_like(q)
    dgates, gated, dkv = torch.empty_like(gates), torch.empty_like(dout), []
    for i, (branch, earlier, total) in enumerate(
        zip(branches, (None, dq_sum, dq_sum), (dq_sum, dq_sum, dq), strict=True)
    ):
        statistics, delta = band_query_gradient(
            q, branch, layout, dout, total, earlier, (gates[..., i], dgates[..., i], gated)
        )
        dk, dv = band_key_gradients(q, branch, layout, gated, statistics, torch.float32 if i == 1 else q.dtype)
        for chunk in chunks(q, branch.v, blocks) if i == 1 else ():
            rows = chunk[0]
            grid, sizes = _far_launch("far_backward", q, branch.v[rows], owners[chunk], blocks)
            far.far_backward[grid](
                *(q[chunk], branch.k[rows], branch.v[rows], owners[chunk], order[chunk], branch.lse[chunk]),
                *(gated[chunk], delta[chunk], dq_sum[chunk], dk[rows], dv[rows]),
                **sizes,
            )
        dkv += [dk.to(q.dtype), dv.to(q.dtype)]
    return [dq, *dkv, dgates]


def _band_splits(
    q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout, products: Tensor | None
) -> tuple[Tensor, Tensor, int]:
    (B, T, H, _), shape = q.shape, shape_of(q, v)
    tile = tile_for("band_splits", shape, q)
    tile = tile._replace(M=max(tile.M, min(padded(shape.G), 64)))
    reach = band.units * band.unit // tile.N if band.units else 32
    splits = max(min(padded(cdiv(DECODE_PROGRAMS, B * shape.KH), 1), reach, 32), 2)
    parts = _floats(q, B * T * H * splits, shape.E), _floats(q, B * T * H * splits)
    band_kernels.band_forward[cdiv(T * shape.G, tile.M) * B * shape.KH, splits](
        q,
        k,
        v,
        layout.positions,
        layout.starts,
        *parts,
        products,
        B,
        T,
        k.shape[1],
        shape,
        band,
        splits,
        **tile.options(),
    )
    return *parts, splits


def band_decode(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    (B, T, H, _), shape = q.shape, shape_of(q, v)
    *parts, splits = _band_splits(q, k, v, band, layout, None)
    out = q.new_empty(B, T, H, shape.E)
    decode.band_decode[(B * T * shape.KH,)](*parts, out, shape, splits, **LAUNCH_OPTIONS)
    return out


def nsa_decode(q: Tensor, kv: list[Tensor], gates: Tensor, blocks: Blocks, window: int, layout: Layout) -> Tensor:
    (B, T, H, _), (k_cmp, v_cmp, k_slc, _, k_win, _), shape = q.shape, kv, shape_of(q, kv[3])
    products, out = _floats(q, B, T, H, k_cmp.shape[1]), q.new_empty(B, T, H, shape.E)
    *parts, splits = _band_splits(q, k_cmp, v_cmp, blocks.compressed, layout, products)
    tile = tile_for("nsa_decode", shape, q)
    picks = q.new_empty(B, T, shape.KH, blocks.far_count, dtype=torch.int32)
    decode.nsa_decode[(B * T * shape.KH,)](
        *(q, *kv[2:], gates, layout.positions, layout.starts, *parts, products, picks, out),
        *(T, k_slc.shape[1], k_cmp.shape[1], k_win.shape[1], shape, blocks, *blocks.bands(window)[1:], splits),
        **tile.options(),
    )
    return out
