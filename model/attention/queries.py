"""A few queries of each row. Their dense attention is cheap, and can teach a selector or judge one."""

import math
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.model.ops import Band, Layout
from skimlm.model.ops.reference.chunks import widen


class Queries(NamedTuple):
    tokens: Tensor  # [B, m]: where they lie among the pass's tokens
    layout: Layout

    @classmethod
    def at(cls, tokens: Tensor, layout: Layout) -> Self:
        return cls(tokens, Layout(_take(layout.positions, tokens), _take(layout.starts, tokens), layout.plain_length))

    def take(self, x: Tensor) -> Tensor:
        """`[B, T, ...]` to `[B, m, ...]`."""
        return _take(x, self.tokens)

    def logits(self, q: Tensor, k: Tensor, band: Band = Band()) -> Tensor:  # noqa: B008
        """`[B, H, m, S]`, in float32 or better. A key that `band` hides gets the lowest finite number."""
        rows = widen(self.take(q)).transpose(1, 2) * q.shape[3] ** -0.5
        with torch.autocast(q.device.type, enabled=False):
            logits = rows.reshape(len(q), k.shape[2], -1, q.shape[3]) @ widen(k).permute(0, 2, 3, 1)
        first, stop = (x[:, None, :, None] for x in band.columns(self.layout, k.shape[1]))
        columns = torch.arange(k.shape[1], device=q.device)
        hidden = (columns < first) | (columns >= stop)
        return logits.view(*rows.shape[:3], k.shape[1]).masked_fill(hidden, torch.finfo(logits.dtype).min)

    def attention(self, q: Tensor, k: Tensor, groups: int, band: Band = Band()) -> Tensor:  # noqa: B008
        """Dense attention's weights, `[B, groups, m, S]`, as the mean over each group of heads."""
        return self.logits(q, k, band).softmax(-1).unflatten(1, (groups, -1)).mean(2)

    def from_start(self, weights: Tensor, count: int, stride: int = 1) -> Tensor:
        """The weights of the first `count` keys of each query's document, and zeros past the last column."""
        if self.layout.plain_length:
            return F.pad(weights, (0, max(count - weights.shape[3], 0)))[..., :count]
        columns = self.layout.starts[:, None, :, None] // stride + torch.arange(count, device=weights.device)
        return F.pad(weights, (0, 1)).gather(3, columns.clamp(max=weights.shape[3]).expand(*weights.shape[:3], -1))

    def block_mass(self, q: Tensor, k: Tensor, groups: int, block_size: int) -> Tensor:
        """Dense attention's weights, summed by block: `[B, groups, m, blocks]`, with no gradient."""
        blocks = math.ceil(k.shape[1] / block_size)
        weights = self.attention(q.detach(), k.detach(), groups)
        return self.from_start(weights, blocks * block_size).unflatten(3, (blocks, -1)).sum(4)


def _take(x: Tensor, tokens: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], tokens]


class Lottery(NamedTuple):
    """Draws the queries that a pass's extra losses are taken on, in proportion to their weights in the main loss."""

    weights: Tensor  # [B, T]
    priorities: Tensor

    @classmethod
    def of(cls, weights: Tensor, ids: Tensor | None) -> Self:
        """A row's luck follows from its own tokens, so neither its batch, its rank nor a resume can change it."""
        uniform = torch.rand_like(weights) if ids is None else _hashed(((ids + 1) * (weights > 0)).cumsum(1))
        return cls(weights, weights.log() - (-uniform.log()).log())  # Gumbel's trick draws without replacement

    def draw(self, count: int, layout: Layout) -> tuple[Queries, Tensor]:
        """Up to `count` queries of each row, and their shares, `[B, m]`: a row's weight, split evenly among them."""
        queries = Queries.at(self.priorities.topk(min(count, self.weights.shape[1])).indices, layout)
        drawn = queries.take(self.weights) > 0
        return queries, drawn * self.weights.sum(1, keepdim=True) / drawn.sum(1, keepdim=True).clamp(min=1)


def _hashed(numbers: Tensor) -> Tensor:
    """Integers to numbers that are spread evenly between 0 and 1."""
    for multiplier in (0x2C1B3C6D, 0x297A2D39, 0x5851F42D):
        numbers = ((numbers ^ (numbers >> 15)) & 0xFFFFFFFF) * multiplier & 0xFFFFFFFF
    return ((numbers >> 9) + 0.5) / (1 << 23)
