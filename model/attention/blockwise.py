"""The base of attentions that read their own block and a few earlier ones. A subclass says which."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field, validate_call
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention, Context, Insight
from skimlm.model.attention.selection import Budget
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, block_attention
from skimlm.settings import Size


class Blockwise(Attention):
    budget: Budget

    @validate_call
    def __init__(self, config: ModelConfig, *, select_block: Size, select_count: Annotated[Size, Field(ge=2)]) -> None:
        super().__init__(config)
        self.budget = Budget(select_block, select_count)

    @abstractmethod
    def pick(self, x: Tensor, q: Tensor, k: Tensor, context: Context, cache: Buffers) -> Tensor:
        """Earlier blocks for `block_attention`, `[B, T, KH or H, select_count - 1]`. q and k are rotated."""

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        q, k, v = self.qkv(x, cache)
        q = context.rotate(q)
        k = context.rotate(k)
        blocks = self.pick(x, q, k, context, cache)
        if blocks.shape[-1] != self.budget.blocks - 1:  # or its work would be miscounted
            raise UserError(
                f"pick must list select_count - 1 = {self.budget.blocks - 1} blocks, not {blocks.shape[-1]}"
            )
        k = cache.all("k", k)
        v = cache.all("v", v)
        if context.picker != "own":
            blocks = self.budget.yardstick(context.picker, q, k, blocks.shape[2], context.layout)
        if context.insights is not None:
            context.insights[self] = Insight({}, self.budget.review(blocks, q, k, context.layout))
        out = block_attention(q, k, v, blocks, self.budget.block_size, layout=context.layout, backend=context.backend)
        return self.out(out.flatten(2))

    def pairs(self, length: int) -> float:
        """A query's own block counts whole. A subclass adds what its picking costs."""
        return Band.window(self.budget.block_size * self.budget.blocks).pairs(length)
