"""Which keys each query sees. Both back ends and the cache agree on these descriptions.

A *column* is an index along the time axis of a row of keys. A *position* counts from the start of a document.
Left padding is a document of its own, so padded prompts and packed documents are the same case.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from skimlm.errors import UserError


@dataclass(frozen=True)
class Layout:
    """Where each query lies. Its shapes never depend on the documents, so they cost no sync and no recompile."""

    positions: Tensor  # [B, T]: the query's position in its document
    starts: Tensor  # [B, T]: the column at which that document starts
    plain_length: int | None = None  # set if every row is one document of this many tokens, the queries last

    @classmethod
    def plain(cls, batch: int, queries: int, length: int, device: torch.device) -> Self:
        positions = torch.arange(length - queries, length, device=device).repeat(batch, 1)
        return cls(positions, torch.zeros_like(positions), length)

    @classmethod
    def packed(cls, boundaries: Tensor, column: Tensor | int = 0, lengths: Tensor | int = 0) -> Self:
        """`boundaries`, `[B, T]`, is true where a document starts.

        The queries begin at `column`, and continue documents that already have `lengths` tokens, `[B, 1]`.
        """
        columns = column + torch.arange(boundaries.shape[1], device=boundaries.device)
        starts = torch.where(boundaries, columns, column - lengths).cummax(1).values
        return cls(columns - starts, starts)


class NsaKeys(NamedTuple):
    """The keys and values of NSA's compressed, selected and window branches."""

    k_cmp: Tensor
    v_cmp: Tensor
    k_slc: Tensor
    v_slc: Tensor
    k_win: Tensor
    v_win: Tensor


class Band(NamedTuple):
    """A rule that gives each query one run of keys. The default is causal attention.

    Key i of a document stands for its tokens `[i * stride, i * stride + block)` and is visible once they all are.
    It lies in column `start // stride + i`, where no other document's key can lie.
    """

    block: int = 1
    stride: int = 1
    units: int = 0  # if set, only this many units are visible, the query's own included
    unit: int = 1  # tokens in a unit
    whole: int = 0  # positions below this see their whole document, whatever `units` says
    trailing: int = 0  # if set, the keys end at the last query, and those out of reach may have been dropped

    @classmethod
    def window(cls, size: int) -> Self:
        return cls(units=size, trailing=1)

    def key_count(self, length: int) -> int:
        """How many keys a row of `length` tokens has."""
        return max((length - self.block) // self.stride + 1, 0)

    def visible(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The half-open range of its document's keys that each position sees."""
        stop = ((positions + (1 + self.stride - self.block)) // self.stride).clamp(min=0)
        if not self.units:
            return torch.zeros_like(stop), stop
        first = (positions // self.unit - (self.units - 1)).clamp(min=0) * self.unit
        return first * (positions >= self.whole), stop

    def columns(self, layout: Layout, key_count: int) -> tuple[Tensor, Tensor]:
        """The half-open range of columns that each query sees. Neither end ever falls along a row."""
        first, stop = self.visible(layout.positions)
        if self.trailing:
            base = torch.arange(key_count - first.shape[1], key_count, device=first.device) - layout.positions
        else:
            base = layout.starts // self.stride
        return base + first, base + stop

    def pairs(self, length: int) -> int:
        """Query-key pairs of one head over one document."""
        first, stop = self.visible(torch.arange(length, device="cpu"))
        return int((stop - first).sum())


class Picks(NamedTuple):
    """The shape of a choice of *far* blocks. They are complete and wholly in the query's past, so they need no mask."""

    block_size: int
    slots: int
    pickers: int  # the KV heads, or the query heads if each picks for itself

    @property
    def near(self) -> Band:
        """The query's own block."""
        return Band(units=1, unit=self.block_size)

    def columns(self, blocks: Tensor, layout: Layout) -> Tensor:
        """The first column of each far block among `blocks`, or -1. A block that is listed twice counts once."""
        blocks = blocks.long().sort().values
        before = torch.nn.functional.pad(blocks[..., :-1], (1, 0), value=-1)
        is_far = (blocks >= 0) & (blocks != before) & (blocks < layout.positions[..., None, None] // self.block_size)
        return torch.where(is_far, layout.starts[..., None, None] + blocks * self.block_size, -1)


class Ranking(NamedTuple):
    """A search for each head's best earlier blocks, by its highest product with any of a block's keys."""

    block_size: int
    slots: int
    stride: int  # tokens for each key: 1, or `block_size` if the keys are pooled

    @property
    def band(self) -> Band:
        return Band(self.stride, self.stride)

    @property
    def sparse_from(self) -> int:
        """The first position that has more earlier blocks than slots."""
        return self.block_size * (self.slots + 1)


class Blocks(NamedTuple):
    """NSA's block sizes, and how they split its selected branch in two.

    The query's block and the one before it are a band, `near`. So is everything for a query that has no more than
    `select_count` blocks to choose from. Any later query has exactly `far_count` far blocks: block 0 and the
    best of the rest.
    """

    compress_block: int
    compress_stride: int
    select_block: int
    select_count: int

    def check(self) -> None:
        block, stride, select_block, count = self
        if count < 3:
            raise UserError(f"select_count={count} must be at least 3, because three blocks are always read")
        if min(self) < 1 or block % stride or select_block % stride:
            raise UserError(
                f"compress_stride={stride} must divide both compress_block={block} and select_block={select_block}"
            )
        if block > select_block:
            raise UserError(f"compress_block={block} must not exceed select_block={select_block}")

    @property
    def compressed(self) -> Band:
        return Band(self.compress_block, self.compress_stride)

    @property
    def near(self) -> Band:
        return Band(units=2, unit=self.select_block, whole=self.sparse_from)

    def bands(self, window: int) -> tuple[Band, Band, Band]:
        """The band of each branch, in the order of the gates."""
        return self.compressed, self.near, Band.window(window)

    @property
    def sparse_from(self) -> int:
        """The first position that has more blocks than it may read."""
        return self.select_block * self.select_count

    @property
    def far_count(self) -> int:
        return self.select_count - 2

    def far_picks(self, kv_heads: int) -> Picks:
        return Picks(self.select_block, self.far_count, kv_heads)

    def block_scores(self, attention: Tensor, count: int) -> Tensor:
        """Of `count` blocks from block 1 on, given the attention on a document's compressed keys, `[..., keys]`."""
        block, stride, select_block, _ = self
        per_block = select_block // stride
        scores = torch.zeros_like(attention[..., :count])  # in the same order in memory
        for begin in range(stride - block, select_block, stride):
            shared_tokens = min(begin + block, select_block) - max(begin, 0)
            scores.add_(attention[..., per_block + begin // stride :: per_block][..., :count], alpha=shared_tokens)
        return scores

    def pairs(self, length: int) -> int:
        """Query-key pairs of one head over one document, in two branches. A query's own block counts whole."""
        return self.compressed.pairs(length) + Band.window(self.sparse_from).pairs(length)


Rule = Blocks | Picks | Ranking  # what an op does besides a band
