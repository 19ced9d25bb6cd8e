"""Choosing blocks on the PyTorch path, a span of queries at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Band, Blocks, Layout, Ranking
from skimlm.model.ops.reference.chunks import LOG2E, TILE_SCORES, scale, widen, without_autocast


class Span(NamedTuple):
    tokens: slice
    positions: Tensor  # [B, T]
    furthest: int
    products: Tensor  # [B, KH, keys, G, T], with the keys counted from the start of the document


@torch.no_grad()
def far_blocks(q: Tensor, k_cmp: Tensor, lse: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    """NSA's far blocks of each group, `[B, T, KH, far_count]`, or -1 for a query that reads all of its blocks.

    `lse` is the compressed branch's. No key needs a mask, as a query sees all those that overlap its candidates.
    """
    far = layout.positions.new_zeros(*q.shape[:2], k_cmp.shape[2], blocks.far_count)
    lse = lse.view(*far.shape[:3], 1, -1).permute(0, 2, 3, 4, 1).contiguous()
    keys = widen(k_cmp) * (q.shape[3] ** -0.5 * LOG2E)
    for tokens, positions, furthest, logits in _spans(q, keys, blocks.compressed, blocks.sparse_from, layout):
        attention = logits.sub_(lse[..., tokens]).exp2_().sum(3).mT
        scores = blocks.block_scores(attention, furthest // blocks.select_block - 2).nan_to_num_(0).contiguous()
        candidates = torch.arange(1, scores.shape[3] + 1, device=q.device)
        scores.masked_fill_(candidates > positions[:, None, :, None] // blocks.select_block - 2, -1)
        far[:, tokens, :, 1:] = _highest(scores, blocks.far_count - 1).transpose(1, 2) + 1
    return far.masked_fill_(layout.positions[..., None, None] < blocks.sparse_from, -1)


def best_blocks(q: Tensor, k: Tensor, ranking: Ranking, layout: Layout) -> Tensor:
    own = layout.positions[..., None, None] // ranking.block_size
    picks = torch.arange(ranking.slots, device=q.device).repeat(*q.shape[:3], 1)
    per_block = ranking.block_size // ranking.stride
    for span in _spans(q, widen(k), ranking.band, ranking.sparse_from, layout):
        candidates = torch.arange(span.furthest // ranking.block_size, device=q.device)
        scores = span.products[:, :, : len(candidates) * per_block].unflatten(2, (-1, per_block)).amax(3)
        scores = scores.permute(0, 4, 1, 3, 2).flatten(2, 3).masked_fill(candidates >= own[:, span.tokens], -math.inf)
        picks[:, span.tokens] = _highest(scores, ranking.slots)
    return picks.masked_fill_(picks >= own, -1)


def _spans(q: Tensor, k: Tensor, band: Band, sparse_from: int, layout: Layout) -> Iterator[Span]:
    """Those in which some query has a choice. They are so short that only the first token's document can have one."""
    batch, tokens, heads, _ = q.shape
    highest = layout.positions.amax(0).tolist()
    height = min(max(2 * scale(q) * TILE_SCORES // (batch * heads * k.shape[1]), 64), sparse_from)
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
        rows = widen(q[:, span]).unflatten(2, (k.shape[2], -1)).permute(0, 2, 3, 1, 4)
        with without_autocast(q):
            products = keys.transpose(1, 2) @ rows.flatten(2, 3).mT
        yield Span(span, layout.positions[:, span], furthest, products.unflatten(3, rows.shape[2:4]))


def _highest(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest among more scores than that. Ties go to the lower index."""
    values, best = scores.topk(count + 1)
    tied = values[..., count] == values[..., count - 1]  # only these need a sort, which is far slower
    best[tied] = scores[tied].sort(descending=True, stable=True).indices[..., : count + 1]
    return best[..., :count]
