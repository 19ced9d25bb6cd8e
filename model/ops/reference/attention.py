"""Attention in PyTorch. It works tile by tile, and stores no scores.

Shapes: B rows, T queries, S keys, KH KV heads, G query heads in a group, D and E the key and value sizes.
Scores and log-sum-exps are in base 2, because `exp2` is many times faster than `exp` on masked scores on a CPU.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks
from skimlm.model.ops.reference import decode, selection
from skimlm.model.ops.reference.chunks import (
    LOG2E,
    Tiles,
    band_tiles,
    far_tiles,
    needs_gradient,
    widen,
    without_autocast,
)

SAFE_MASS = 2.0**100  # leaves room in float32 for the values


def band_attention(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    if _is_decoding(q, k, v):
        return decode.attend(q, k, v, band, layout)
    return _Attention.apply(q, k, v, band, layout, None, 0)[0]


def block_attention(q: Tensor, k: Tensor, v: Tensor, far: Tensor, block_size: int, layout: Layout) -> Tensor:
    return _near_and_far(q, k, v, Picks(block_size, far.shape[3], far.shape[2]).near, layout, far, block_size)


def nsa_attention(q: Tensor, kv: NsaKeys, gates: Tensor, blocks: Blocks, window: int, layout: Layout) -> Tensor:
    compressed, far = _compressed(q, kv.k_cmp, kv.v_cmp, blocks, layout)
    columns = far * blocks.select_block
    if not layout.plain_length:
        columns = torch.where(far < 0, -1, layout.starts[..., None, None] + columns)
    selected = _near_and_far(q, kv.k_slc, kv.v_slc, blocks.near, layout, columns, blocks.select_block)
    recent = band_attention(q, kv.k_win, kv.v_win, Band.window(window), layout)
    gate = gates.split(1, 3)
    return (gate[0] * compressed).addcmul_(gate[1], selected).addcmul_(gate[2], recent).to(q.dtype)


@torch.no_grad()
def far_blocks(q: Tensor, k_cmp: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    return _compressed(q, k_cmp, k_cmp, blocks, layout)[1]


def _compressed(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, layout: Layout) -> tuple[Tensor, Tensor]:
    """NSA's compressed branch, and the far blocks that it picks."""
    if _is_decoding(q, k, v):
        return decode.compressed(q, k, v, blocks, layout)
    out, lse = _Attention.apply(q, k, v, blocks.compressed, layout, None, 0)
    return out, selection.far_blocks(q, k, lse, blocks, layout)


def _near_and_far(q: Tensor, k: Tensor, v: Tensor, near: Band, layout: Layout, far: Tensor, block: int) -> Tensor:
    if _is_decoding(q, k, v):
        return decode.attend_far(q, k, v, near, layout, far, block)
    return _Attention.apply(q, k, v, near, layout, far, block)[0]


def _is_decoding(*tensors: Tensor) -> bool:
    return tensors[0].shape[1] == 1 and not needs_gradient(*tensors)


class _Pattern(NamedTuple):
    """Which groups of query heads meet which keys."""

    first: Tensor
    stop: Tensor
    stride: int
    key_shape: torch.Size
    pickers: int
    group_size: int
    far: list[Tiles]

    def tiles(self) -> Iterator[Tiles]:
        yield from band_tiles(*self[:-1])
        yield from self.far

    def by_group(self, x: Tensor) -> Tensor:
        """`[B, T, H, n]` to `[B * T * pickers, G, n]`."""
        return widen(x).contiguous().view(-1, self.group_size, x.shape[3])

    def keys_of(self, tiles: Tiles) -> Tensor:
        return tiles.first_keys + torch.arange(tiles.width, device=self.first.device) * self.key_shape[2]


class _Attention(torch.autograd.Function):
    """One softmax over a band, and over the `block` keys from each of the columns `far`. Also its log-sum-exp.

    A softmax may subtract any number that keeps its sum in range. With the score of a query's last key, the tiles'
    sums simply add up, in any order. Only if that fails is the highest score sought, at the price of two more passes.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout, far: Tensor | None, block: int
    ) -> tuple[Tensor, Tensor]:
        first, stop = band.columns(layout, k.shape[1])
        pickers = k.shape[2] if far is None else far.shape[2]
        group_size = q.shape[2] // pickers
        picked = [] if far is None else list(far_tiles(far, k.shape[:3], block, group_size))
        ctx.pattern = pattern = _Pattern(first, stop, band.stride, k.shape[:3], pickers, group_size, picked)
        with without_autocast(q):
            queries, keys, values = _prepare(q, k, v, pattern)
            last = (stop - 1).clamp_(0, k.shape[1] - 1) + torch.arange(len(k), device=k.device)[:, None] * k.shape[1]
            last_keys = keys.view(-1, k.shape[2], 1, k.shape[3]).index_select(0, last.flatten())
            shift = (queries.view(*last_keys.shape[:2], -1, k.shape[3]) * last_keys).sum(3).view(-1, group_size, 1)
            out, mass = _weighted_sums(pattern, queries, keys, values, shift)
            blind = (stop <= first).view(-1, 1)
            mass.view(len(blind), -1).add_(blind)
            if not (in_range := (mass > 0.5) & (mass < SAFE_MASS)).all():
                shift = torch.where(in_range, shift, _highest_scores(pattern, queries, keys))
                out, mass = _weighted_sums(pattern, queries, keys, values, shift)
                mass.view(len(blind), -1).add_(blind)
            out = out.div_(mass).view(*q.shape[:3], -1)
            lse = mass.log2_().add_(shift).view(*q.shape[:3], 1)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out.to(q.dtype), lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        pattern = ctx.pattern
        with without_autocast(q):
            queries, keys, values = _prepare(q, k, v, pattern)
            dout, out, lse = map(pattern.by_group, (dout, out, lse))
            delta = (dout * out).sum(2, keepdim=True)
            dq, dk, dv = map(torch.zeros_like, (queries, keys, values))
            for tiles in pattern.tiles():
                columns = pattern.keys_of(tiles)
                rows, tile_dout, tile_delta = _gather(tiles.groups, queries, dout, delta)
                tile_keys, tile_values = _gather(columns, keys, values)
                weights = _weights(tiles, rows, tile_keys, lse)
                dscores = torch.bmm(tile_dout, tile_values.mT).sub_(tile_delta).mul_(weights)
                _add(dq, tiles.groups, torch.bmm(dscores, tile_keys))
                _add(dk, columns, torch.bmm(dscores.mT, rows))
                _add(dv, columns, torch.bmm(weights.mT, tile_dout))
        dq.div_(LOG2E)
        dk.mul_(q.shape[3] ** -0.5)
        return *(d.view(x.shape).to(x.dtype) for d, x in ((dq, q), (dk, k), (dv, v))), None, None, None, None


def _prepare(q: Tensor, k: Tensor, v: Tensor, pattern: _Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """The keys take the scale, as they are fewer than the queries."""
    keys = widen(k) * (q.shape[3] ** -0.5 * LOG2E)
    return pattern.by_group(q), keys.contiguous().flatten(0, 2), widen(v).contiguous().flatten(0, 2)


def _gather(index: Tensor, *tensors: Tensor) -> Iterator[Tensor]:
    """Rows of each tensor, as one matrix for each tile."""
    return (x.index_select(0, index.flatten()).view(len(index), -1, x.shape[-1]) for x in tensors)


def _add(total: Tensor, index: Tensor, parts: Tensor) -> None:
    total.index_add_(0, index.flatten(), parts.view(-1, *total.shape[1:]))


def _scores(tiles: Tiles, rows: Tensor, keys: Tensor) -> Tensor:
    scores = torch.bmm(rows, keys.mT)
    if tiles.visible is not None:
        # How far outside its run each key lies. On a CPU this is several times faster than comparing and filling.
        first, stop = tiles.visible.to(scores.dtype)[:, :, None, :, None, None]
        outside = torch.arange(tiles.width, dtype=scores.dtype, device=scores.device) - (first + stop - 1) / 2
        outside = outside.abs_().sub_((stop - first - 1) / 2).clamp_(min=0)
        by_token = scores.view(len(first), -1, first.shape[2], rows.shape[1] // first.shape[2], tiles.width)
        by_token.add_(outside, alpha=torch.finfo(scores.dtype).min)
    return scores


def _weights(tiles: Tiles, rows: Tensor, keys: Tensor, shift: Tensor) -> Tensor:
    (shift,) = _gather(tiles.groups, shift)
    if tiles.padding is not None:
        shift.view(*tiles.padding.shape, -1).masked_fill_(tiles.padding[..., None], math.inf)
    return _scores(tiles, rows, keys).sub_(shift).exp2_()


def _weighted_sums(pattern: _Pattern, q: Tensor, k: Tensor, v: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
    """Of the values, and of the weights alone."""
    out = q.new_zeros(*q.shape[:2], v.shape[1])
    mass = torch.zeros_like(shift)
    for tiles in pattern.tiles():
        keys, values = _gather(pattern.keys_of(tiles), k, v)
        (rows,) = _gather(tiles.groups, q)
        weights = _weights(tiles, rows, keys, shift)
        _add(out, tiles.groups, torch.bmm(weights, values))
        _add(mass, tiles.groups, weights.sum(2))
    return out, mass


def _highest_scores(pattern: _Pattern, q: Tensor, k: Tensor) -> Tensor:
    top = q.new_full(q.shape[:2], -math.inf)
    for tiles in pattern.tiles():
        scores = _scores(tiles, *_gather(tiles.groups, q), *_gather(pattern.keys_of(tiles), k))
        highest = scores.amax(2).view(-1, q.shape[1])
        if tiles.padding is not None:
            highest.masked_fill_(tiles.padding.view(-1, 1), -math.inf)
        top.scatter_reduce_(0, tiles.groups.view(-1, 1).expand_as(highest), highest, "amax")
    return top[..., None]
