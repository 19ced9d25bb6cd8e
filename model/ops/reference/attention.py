"""Attention in PyTorch. It works tile by tile, and stores no scores.

Shapes: B rows, T queries, S keys, KH KV heads, G query heads in a group, D and E the key and value sizes.
Scores and log-sum-exps are in base 2, because `exp2` is many times faster than `exp` on masked scores on a CPU.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks
from skimlm.model.ops.reference import decode
from skimlm.model.ops.reference.chunks import LOG2E, Runs, band_tiles, far_chunks, needs_gradient, widen
from skimlm.model.ops.reference.selection import far_blocks


def band_attention(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    return _attention(q, k, v, *band.columns(layout, k.shape[1]), None, 0)


def block_attention(q: Tensor, k: Tensor, v: Tensor, far: Tensor, block_size: int, layout: Layout) -> Tensor:
    near = Picks(block_size, far.shape[3], far.shape[2]).near
    return _attention(q, k, v, *near.columns(layout, k.shape[1]), far, block_size)


def nsa_attention(q: Tensor, kv: NsaKeys, gates: Tensor, blocks: Blocks, window: int, layout: Layout) -> Tensor:
    k_cmp, v_cmp, k_slc, v_slc, k_win, v_win = kv
    far = far_blocks(q, k_cmp, blocks, layout)
    far_columns = torch.where(far < 0, -1, layout.starts[..., None, None] + far * blocks.select_block)
    near = blocks.near.columns(layout, k_slc.shape[1])
    out = gates[..., 0:1] * band_attention(q, k_cmp, v_cmp, blocks.compressed, layout)
    out = out.addcmul(gates[..., 1:2], _attention(q, k_slc, v_slc, *near, far_columns, blocks.select_block))
    return out.addcmul(gates[..., 2:3], band_attention(q, k_win, v_win, Band.window(window), layout)).to(q.dtype)


def _attention(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, far: Tensor | None, block: int) -> Tensor:
    decoding = q.shape[1] == 1 and not needs_gradient(q, k, v)
    return (decode.attend if decoding else _Attention.apply)(q, k, v, first, stop, far, block)


class _Attention(torch.autograd.Function):
    """One softmax over the columns `first` to `stop`, and over the `block` keys from each of the columns `far`."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor, far: Tensor | None, block: int
    ) -> Tensor:
        with torch.autocast(q.device.type, enabled=False):
            queries, keys, values = _prepare(q, k, v)
            out, lse = _band_forward(queries, keys, values, first, stop)
            ctx.pickers = 0 if far is None else far.shape[2]
            ctx.chunks = [] if far is None else list(far_chunks(far, k.shape[1:3], block, q.shape[2] // ctx.pickers))
            for groups, steps in ctx.chunks:
                _far_forward([_by_picker(x, ctx.pickers)[groups] for x in (queries, out, lse)], keys, values, steps)
        ctx.save_for_backward(q, k, v, first, stop, out, lse)
        return out.flatten(2, 3).to(q.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, first, stop, out, lse = ctx.saved_tensors
        with torch.autocast(q.device.type, enabled=False):
            queries, keys, values = _prepare(q, k, v)
            dout = widen(dout).contiguous().view_as(out)
            by_query = queries, dout, lse, (dout * out).sum(-1, keepdim=True)
            dq, dk, dv = _band_backward(by_query, keys, values, first, stop)
            for groups, steps in ctx.chunks:
                chunk = [_by_picker(x, ctx.pickers)[groups] for x in by_query]
                _far_backward(chunk, keys, values, _by_picker(dq, ctx.pickers)[groups], dk, dv, steps)
        dq = dq.flatten(2, 3).mul_(q.shape[3] ** -0.5)
        dk = dk.div_(LOG2E)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None, None, None


def _prepare(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Scaled queries as `[B, T, KH, G, D]`, keys and values."""
    queries = widen(q).contiguous().unflatten(2, (k.shape[2], -1)) * (q.shape[3] ** -0.5 * LOG2E)
    return queries, widen(k).contiguous(), widen(v).contiguous()


def _by_picker(x: Tensor, pickers: int) -> Tensor:
    """A view with one matrix for each group of heads that picks together."""
    return x.view(x.shape[:2].numel() * pickers, -1, x.shape[-1])


def _scores(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    scores = q @ k.mT
    if bias is not None:
        scores.unflatten(2, (bias.shape[2], -1)).add_(bias)
    return scores


def _attend(scores: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of a tile. A row with no visible key gets 0 and the lowest finite number."""
    top = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)
    weights = scores.sub_(top).exp2_()
    mass = weights.sum(-1, keepdim=True).clamp_(min=1)
    return (weights @ v).div_(mass), mass.log2_().add_(top)


def _gradients(by_query: list[Tensor], k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    q, dout, lse, delta = by_query
    weights = _scores(q, k, bias).sub_(lse).exp2_()
    dscores = (dout @ v.mT).sub_(delta).mul_(weights)
    return dscores @ k, dscores.mT @ q, weights.mT @ dout


def _by_head(x: Tensor, span: slice) -> Tensor:
    """A view of a span of the time axis, with the KV heads first."""
    return x[:, span].transpose(1, 2)


def _band_forward(q: Tensor, k: Tensor, v: Tensor, first: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
    out = q.new_zeros(*q.shape[:4], v.shape[3])
    lse = q.new_full((*q.shape[:4], 1), torch.finfo(q.dtype).min)
    for tokens, tiles in band_tiles(first, stop, q):
        rows = _by_head(q, tokens).flatten(2, 3)
        total = None
        for keys, bias in tiles:
            part = _attend(_scores(rows, _by_head(k, keys), bias), _by_head(v, keys))
            total = part if total is None else _merge(*total, *part)
        for whole, result in zip((out, lse), total or (), strict=False):
            _by_head(whole, tokens).copy_(result.unflatten(2, (-1, q.shape[3])))
    return out, lse


def _merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    merged = torch.logaddexp2(lse, part_lse)
    return out.lerp_(part, (part_lse - merged).exp2_()), merged


def _band_backward(
    by_query: tuple[Tensor, ...], k: Tensor, v: Tensor, first: Tensor, stop: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    q = by_query[0]
    dq, dk, dv = (torch.zeros_like(x) for x in (q, k, v))
    for tokens, tiles in band_tiles(first, stop, q):
        rows = [_by_head(x, tokens).flatten(2, 3) for x in by_query]
        for keys, bias in tiles:
            tile_dq, tile_dk, tile_dv = _gradients(rows, _by_head(k, keys), _by_head(v, keys), bias)
            _by_head(dq, tokens).add_(tile_dq.unflatten(2, (-1, q.shape[3])))
            _by_head(dk, keys).add_(tile_dk)
            _by_head(dv, keys).add_(tile_dv)
    return dq, dk, dv


def _gather(index: Tensor, *tensors: Tensor) -> Iterator[Tensor]:
    """Rows of each tensor, as one matrix for each run."""
    return (x.index_select(0, index.flatten()).view(len(index), -1, x.shape[-1]) for x in tensors)


def _far_forward(by_query: list[Tensor], k: Tensor, v: Tensor, steps: list[Runs]) -> None:
    """Fold the far blocks into a chunk's `out` and `lse`, in place."""
    q, out, lse = by_query
    parts = []
    top = lse.clone()
    for runs in steps:
        (rows,) = _gather(runs.groups, q)
        keys, values = _gather(runs.keys, k.flatten(0, 2), v.flatten(0, 2))
        groups = runs.groups.flatten()
        part, part_lse = _attend(rows @ keys.mT, values)
        part_lse = part_lse.view(-1, *lse.shape[1:]).masked_fill_(runs.padding.view(-1, 1, 1), -math.inf)
        top.scatter_reduce_(0, groups[:, None, None].expand_as(part_lse), part_lse, "amax")
        parts.append((groups, part.view(-1, *out.shape[1:]), part_lse))
    mass = lse.sub_(top).exp2_()
    out.mul_(mass)
    for groups, part, part_lse in parts:
        weight = part_lse.sub_(top.index_select(0, groups)).exp2_()
        mass.index_add_(0, groups, weight)
        out.index_add_(0, groups, part.mul_(weight))
    out.div_(mass)
    mass.log2_().add_(top)


def _far_backward(
    by_query: list[Tensor], k: Tensor, v: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, steps: list[Runs]
) -> None:
    for runs in steps:
        rows = list(_gather(runs.groups, *by_query))
        keys, values = _gather(runs.keys, k.flatten(0, 2), v.flatten(0, 2))
        # An infinite log-sum-exp gives the padding no weight.
        rows[2].view(*runs.padding.shape, -1).masked_fill_(runs.padding[..., None], math.inf)
        run_dq, run_dk, run_dv = _gradients(rows, keys, values, None)
        dq.index_add_(0, runs.groups.flatten(), run_dq.view(-1, *dq.shape[1:]))
        dk.flatten(0, 2).index_add_(0, runs.keys.flatten(), run_dk.flatten(0, 1))
        dv.flatten(0, 2).index_add_(0, runs.keys.flatten(), run_dv.flatten(0, 1))
