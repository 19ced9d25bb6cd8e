"""What the attentions that choose blocks share: their budget, and two yardsticks for their picks."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.model.attention.queries import Queries
from skimlm.model.ops import Layout

Picker = Literal["own", "best", "random"]  # the attention's own picks, or a yardstick in their place
MEASURED_QUERIES = 64  # of each row
SCORES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class Selection:
    blocks: Tensor  # [B, T, KH or H, n]: the blocks read, in rising order, then -1
    block_size: int
    # The share of dense attention's mass in the `picked`, the `best` and `random` blocks: [B, T], or NaN if unmeasured.
    mass: dict[str, Tensor] = field(default_factory=dict)


class Budget(NamedTuple):
    """A query reads `blocks` blocks. Its own is *forced*, and with `keeps_ends` so are the first and the one before."""

    block_size: int
    blocks: int
    keeps_ends: bool = False

    def kinds(self, queries: Queries, count: int) -> tuple[Tensor, Tensor]:
        """Which of the first `count` blocks are forced, and which are free to be picked: both `[B, 1, m, count]`."""
        own = queries.layout.positions[:, None, :, None] // self.block_size
        index = torch.arange(count, device=own.device)
        forced = (index == own) | (self.keeps_ends & ((index == 0) | (index == own - 1)))
        return forced, (index < own) & ~forced

    def yardstick(self, picker: Picker, q: Tensor, k: Tensor, groups: int, layout: Layout) -> Tensor:
        """Blocks, `[B, T, groups, n]`: the forced ones, and those that hold the most of dense attention or any."""
        batch, tokens, heads, _ = q.shape
        count = math.ceil(k.shape[1] / self.block_size)
        height = max(SCORES_AT_ONCE // (batch * heads * k.shape[1]), 1)
        picks = []
        for span in torch.arange(tokens, device=q.device).expand(batch, -1).split(height, 1):
            queries = Queries.at(span, layout)
            if picker == "best":
                scores = queries.block_mass(q, k, groups, self.block_size)
            else:
                scores = torch.rand(batch, groups, span.shape[1], count, device=q.device)
            picks.append(self._highest(scores, queries).transpose(1, 2))
        return torch.cat(picks, 1)

    def review(self, blocks: Tensor, q: Tensor, k: Tensor, layout: Layout) -> Selection:
        """`blocks` are as `block_attention` takes them. Their mass is measured on a few queries that had a choice."""
        blocks = self._listed(blocks, layout)
        batch, tokens = blocks.shape[:2]
        spread = torch.linspace(0, tokens - 1, min(tokens, MEASURED_QUERIES), device=q.device).round().long()
        queries = Queries.at(spread.expand(batch, -1), layout)
        mass = queries.block_mass(q, k, blocks.shape[2], self.block_size)
        forced, free = self.kinds(queries, mass.shape[3])
        chance = (self.blocks - forced.sum(3, keepdim=True)) / free.sum(3, keepdim=True)

        def held(picks: Tensor) -> Tensor:
            return mass.gather(3, picks.clamp(min=0)) * (picks >= 0)

        parts = {
            "picked": held(queries.take(blocks).transpose(1, 2)),
            "best": held(self._highest(mass, queries)),
            "random": mass * (forced + free * chance),  # as expected over all draws
        }
        had_choice = queries.layout.positions >= self.block_size * self.blocks
        unmeasured = mass.new_full((batch, tokens), math.nan)
        shares = {
            name: unmeasured.index_copy(1, spread, part.sum(3).mean(1).masked_fill(~had_choice, math.nan))
            for name, part in parts.items()
        }
        return Selection(blocks, self.block_size, shares)

    def _highest(self, scores: Tensor, queries: Queries) -> Tensor:
        """The blocks to read, by scores from 0 to 1."""
        forced, free = self.kinds(queries, scores.shape[3])
        top = torch.where(forced, 2, torch.where(free, scores, -1)).topk(min(self.blocks, scores.shape[3]))
        return F.pad(top.indices.masked_fill(top.values < 0, -1), (0, self.blocks - top.indices.shape[3]), value=-1)

    def _listed(self, blocks: Tensor, layout: Layout) -> Tensor:
        own = (layout.positions // self.block_size)[..., None, None].expand(*blocks.shape[:3], 1)
        earlier = torch.where((blocks >= 0) & (blocks < own), blocks, own)
        listed = torch.cat([earlier, own], 3).sort().values
        repeated = listed == F.pad(listed[..., :-1], (1, 0), value=-1)
        listed = torch.where(repeated, own + 1, listed).sort().values[..., : self.blocks]
        return listed.masked_fill(listed > own, -1)
