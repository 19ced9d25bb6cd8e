"""A decoding step on the PyTorch path. With one query in a row there is nothing to tile, and few ops are fastest."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout
from skimlm.model.ops.reference.chunks import widen, without_autocast

LONG_RUN = 2048  # keys, from which reading them in order pays
FEW_HEADS = 32


class _Reach(NamedTuple):
    """The columns that any row sees."""

    low: int
    high: int
    visible: Tensor | None  # [B, 1, 1, high - low], unless every row sees them all


def _reach(band: Band, layout: Layout, key_count: int) -> _Reach:
    if layout.plain_length:
        return _plain_reach(band, layout.plain_length, key_count)
    first, stop = band.columns(layout, key_count)
    low = max(min(int(first.min()), key_count - 1), 0)
    high = min(max(int(stop.max()), low + 1), key_count)
    columns = torch.arange(low, high, device=first.device)
    return _Reach(low, high, ((columns >= first) & (columns < stop))[:, None, None])


@lru_cache(16)  # every layer of a step asks the same
def _plain_reach(band: Band, length: int, key_count: int) -> _Reach:
    first, stop = band.columns(Layout.plain(1, 1, length, torch.device("cpu")), key_count)
    return _Reach(int(first), int(stop), None)


def attend(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    low, high, visible = _reach(band, layout, k.shape[1])
    if high - low >= LONG_RUN and q.shape[2] <= FEW_HEADS:
        return _attend_in_order(q, k[:, low:high], v[:, low:high], visible)[0]
    return _attend(q, k[:, low:high].transpose(1, 2), v[:, low:high].transpose(1, 2), visible)


def attend_far(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout, far: Tensor, block: int) -> Tensor:
    lowest, highest = far.aminmax()
    if int(highest) < 0:
        return attend(q, k, v, band, layout)
    batch, key_count, kv_heads, _ = k.shape
    pickers = far.shape[2]
    picked = (far.reshape(batch, pickers, -1, 1) + torch.arange(block, device=q.device)).flatten(2)
    if layout.plain_length and int(lowest) >= 0:
        near = torch.arange(*_reach(band, layout, key_count)[:2], device=q.device)
        columns = torch.cat([near.expand(batch, pickers, -1), picked], 2)
        visible = None
    else:
        first, stop = (x[:, None] for x in band.columns(layout, key_count))
        near = (first + torch.arange(int((stop - first).max()), device=q.device)).expand(-1, pickers, -1)
        columns = torch.cat([near, picked], 2).clamp_(0, key_count - 1)
        visible = torch.cat([near < stop, (far[:, 0] >= 0).repeat_interleave(block, 2)], 2)[:, :, None]
    rows = _first_rows(batch, key_count, kv_heads, pickers, q.device).add(columns, alpha=kv_heads).flatten()
    k, v = (x.flatten(0, 2).index_select(0, rows).view(*columns.shape, -1) for x in (k, v))
    return _attend(q, k, v, visible)


def compressed(q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, layout: Layout) -> tuple[Tensor, Tensor]:
    """NSA's compressed branch, and the far blocks that it picks."""
    furthest = (layout.plain_length or int(layout.positions.max()) + 1) - 1
    band = blocks.compressed
    if furthest < blocks.sparse_from:
        return attend(q, k, v, band, layout), layout.positions.new_full((len(q), 1, k.shape[2], blocks.far_count), -1)
    low, high, visible = _reach(band, layout, k.shape[1])
    out, weights = _attend_in_order(q, k[:, low:high], v[:, low:high], visible)
    attention = weights.sum(2)
    count = furthest // blocks.select_block - 2
    if visible is None:
        ranked = blocks.block_scores(attention, count)
    else:
        keys = (
            layout.starts[..., None] // band.stride - low + torch.arange(band.key_count(furthest + 1), device=q.device)
        )
        ranked = blocks.block_scores(attention.take_along_dim(keys.clamp_(0, high - low - 1), 2), count)
        candidates = torch.arange(1, count + 1, device=q.device)
        ranked.masked_fill_(candidates > layout.positions[..., None] // blocks.select_block - 2, -1)
    best = ranked.argsort(dim=2, descending=True, stable=True)[..., : blocks.far_count - 1]
    far = F.pad(best + 1, (1, 0))[:, None]
    return out, far if visible is None else far.masked_fill_(layout.positions[..., None, None] < blocks.sparse_from, -1)


@lru_cache(16)
def _first_rows(batch: int, key_count: int, kv_heads: int, pickers: int, device: torch.device) -> Tensor:
    """Where each picker's keys begin in the flattened `[B, S, KH]`."""
    heads = torch.arange(pickers, device=device)[:, None] // (pickers // kv_heads)
    return torch.arange(batch, device=device)[:, None, None] * (key_count * kv_heads) + heads


def _groups(q: Tensor, count: int) -> Tensor:
    """A group's heads stand in for queries, so that its keys are read once."""
    return widen(q).reshape(len(q), count, -1, q.shape[3])


def _attend_in_order(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> tuple[Tensor, Tensor]:
    """Also the weights, `[B, KH, G, S]`. Every head meets every KV head, and most of the products are dropped.

    That is faster than skipping through memory for one KV head after another, as SDPA does.
    """
    batch, keys, kv_heads, dim = k.shape
    with without_autocast(q):
        own = _groups(q, kv_heads).permute(0, 2, 3, 1) * dim**-0.5
        padded = own.diag_embed(dim1=1, dim2=3).reshape(batch, -1, kv_heads * dim)
        scores = (widen(k).flatten(2) @ padded.mT).mT.reshape(batch, kv_heads, -1, keys)
        if visible is None:
            weights = scores.softmax(3)
        else:
            weights = scores.masked_fill(~visible, -math.inf).softmax(3).masked_fill_(~visible, 0)
        out = (weights.flatten(1, 2) @ widen(v).flatten(2)).view(batch, kv_heads, -1, kv_heads, v.shape[3])
    return out.diagonal(0, 1, 3).permute(0, 3, 1, 2).reshape(*q.shape[:3], -1).to(q.dtype), weights


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None) -> Tensor:
    with without_autocast(q):
        out = F.scaled_dot_product_attention(_groups(q, k.shape[1]), widen(k), widen(v), visible)
    return out.reshape(*q.shape[:3], -1).to(q.dtype)
