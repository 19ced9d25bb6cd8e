"""NSA's choice of blocks, on the PyTorch path."""

import torch
from torch import Tensor

from skimlm.model.ops.geometry import Blocks, Layout
from skimlm.model.ops.reference.chunks import TILE_SCORES, hide, scale, widen


@torch.no_grad()
def far_blocks(q: Tensor, k_cmp: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    """The far blocks of each group, `[B, T, KH, far_count]`, or -1 for a query that reads all of its blocks."""
    batch, tokens, heads, _ = q.shape
    far = layout.positions.new_full((batch, tokens, k_cmp.shape[2], blocks.far_count), -1)
    furthest = layout.positions.amax(0).tolist()
    # In a span this short only the first token's document can be long enough to have a choice.
    height = min(max(scale(q) * TILE_SCORES // (batch * heads * k_cmp.shape[1]), 64), blocks.sparse_from)
    for begin in range(0, tokens, height):
        span = slice(begin, begin + height)
        if max(furthest[span]) >= blocks.sparse_from:
            positions = layout.positions[:, span]
            with torch.autocast(q.device.type, enabled=False):
                scores = _block_scores(
                    q[:, span], k_cmp, blocks, positions, layout.starts[:, begin], max(furthest[span])
                )
            best = scores.sort(descending=True, stable=True).indices[..., : blocks.far_count - 1] + 1
            best = torch.nn.functional.pad(best, (1, 0)).transpose(1, 2)
            far[:, span] = best.masked_fill(positions[..., None, None] < blocks.sparse_from, -1)
    return far


def _block_scores(q: Tensor, k_cmp: Tensor, blocks: Blocks, positions: Tensor, start: Tensor, furthest: int) -> Tensor:
    """Scores of blocks 1 and up, `[B, KH, T, blocks]`. A block that is forced or in the future scores -1."""
    block, stride, select_block, _ = blocks
    index = torch.arange(blocks.compressed.key_count(furthest + 1), device=q.device)
    columns = (start[:, None] // stride + index).clamp(max=k_cmp.shape[1] - 1)
    columns += torch.arange(len(q), device=q.device)[:, None] * k_cmp.shape[1]
    keys = widen(k_cmp.flatten(0, 1).index_select(0, columns.flatten())).unflatten(0, columns.shape)
    rows = (widen(q) * q.shape[3] ** -0.5).unflatten(2, (keys.shape[2], -1)).permute(0, 2, 3, 1, 4)
    logits = (rows.flatten(2, 3) @ keys.permute(0, 2, 3, 1)).unflatten(2, rows.shape[2:4])
    hidden = index >= blocks.compressed.visible(positions)[1][..., None]
    attention = logits.add_(hide(hidden, logits.dtype)[:, None, None]).softmax(-1).sum(2)

    candidates = furthest // select_block - 2
    per_block = select_block // stride
    scores = attention.new_zeros(*attention.shape[:3], candidates)
    for begin in range(stride - block, select_block, stride):
        shared_tokens = min(begin + block, select_block) - max(begin, 0)
        scores.add_(attention[..., per_block + begin // stride :: per_block][..., :candidates], alpha=shared_tokens)
    too_near = torch.arange(1, candidates + 1, device=q.device) > positions[:, None, :, None] // select_block - 2
    return scores.nan_to_num_(0).masked_fill_(too_near, -1)
