"""Choosing blocks on the PyTorch path, a span of queries at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout, Ranking
from skimlm.model.ops.reference.chunks import TILE_SCORES, hide, scale, widen


class Span(NamedTuple):
    tokens: slice
    positions: Tensor  # [B, T]
    furthest: int
    products: Tensor  # [B, KH, G, T, keys], with the keys counted from the start of the document


@torch.no_grad()
def far_blocks(q: Tensor, k_cmp: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    """NSA's far blocks of each group, `[B, T, KH, far_count]`, or -1 for a query that reads all of its blocks."""
    far = layout.positions.new_full((*q.shape[:2], k_cmp.shape[2], blocks.far_count), -1)
    for tokens, positions, furthest, logits in _spans(q, k_cmp, blocks.compressed, blocks.sparse_from, layout):
        hidden = torch.arange(logits.shape[-1], device=q.device) >= blocks.compressed.visible(positions)[1][..., None]
        attention = logits.add_(hide(hidden, logits.dtype)[:, None, None]).softmax(-1).sum(2)
        candidates = torch.arange(1, furthest // blocks.select_block - 1, device=q.device)
        too_near = candidates > positions[:, None, :, None] // blocks.select_block - 2
        scores = blocks.block_scores(attention, len(candidates)).nan_to_num_(0).masked_fill_(too_near, -1)
        best = torch.nn.functional.pad(_highest(scores, blocks.far_count - 1) + 1, (1, 0)).transpose(1, 2)
        far[:, tokens] = best.masked_fill(positions[..., None, None] < blocks.sparse_from, -1)
    return far


def best_blocks(q: Tensor, k: Tensor, ranking: Ranking, layout: Layout) -> Tensor:
    own = layout.positions[..., None, None] // ranking.block_size
    picks = torch.arange(ranking.slots, device=q.device).repeat(*q.shape[:3], 1)
    per_block = ranking.block_size // ranking.stride
    for span in _spans(q, k, ranking.band, ranking.sparse_from, layout, scaled=False):
        candidates = torch.arange(span.furthest // ranking.block_size, device=q.device)
        scores = span.products[..., : len(candidates) * per_block].unflatten(-1, (-1, per_block)).amax(-1)
        scores = scores.flatten(1, 2).transpose(1, 2).masked_fill(candidates >= own[:, span.tokens], -math.inf)
        picks[:, span.tokens] = _highest(scores, ranking.slots)
    return picks.masked_fill_(picks >= own, -1)


def _spans(q: Tensor, k: Tensor, band: Band, sparse_from: int, layout: Layout, scaled: bool = True) -> Iterator[Span]:
    """Those in which some query has a choice. They are so short that only the first token's document can have one."""
    batch, tokens, heads, dim = q.shape
    highest = layout.positions.amax(0).tolist()
    height = min(max(scale(q) * TILE_SCORES // (batch * heads * k.shape[1]), 64), sparse_from)
    for begin in range(0, tokens, height):
        span = slice(begin, begin + height)
        furthest = max(highest[span])
        if furthest < sparse_from:
            continue
        key_count = band.key_count(furthest + 1)
        if layout.plain_length:
            keys = k[:, :key_count]
        else:
            columns = layout.starts[:, begin, None] // band.stride + torch.arange(key_count, device=q.device)
            keys = k[torch.arange(batch, device=q.device)[:, None], columns.clamp(max=k.shape[1] - 1)]
        rows = (widen(q[:, span]) * (dim**-0.5 if scaled else 1)).unflatten(2, (k.shape[2], -1)).permute(0, 2, 3, 1, 4)
        with torch.autocast(q.device.type, enabled=False):
            products = rows.flatten(2, 3) @ widen(keys).permute(0, 2, 3, 1)
        yield Span(span, layout.positions[:, span], furthest, products.unflatten(2, rows.shape[2:4]))


def _highest(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest among more scores than that. Ties go to the lower index."""
    values, best = scores.topk(count + 1)
    tied = values[..., count] == values[..., count - 1]  # only these need a sort, which is far slower
    best[tied] = scores[tied].sort(descending=True, stable=True).indices[..., : count + 1]
    return best[..., :count]
