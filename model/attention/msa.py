"""MiniMax Sparse Attention (arXiv 2606.13392): a small indexer picks each group's blocks."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat, validate_call
from torch import Tensor

from skimlm.model.attention.base import Context
from skimlm.model.attention.blockwise import Blockwise
from skimlm.model.attention.queries import Lottery, Queries
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, best_blocks
from skimlm.model.projections import Heads, project
from skimlm.model.rope import Rope
from skimlm.settings import Size

FITTING_STEPS = 60  # of the indexer, when a model is converted
FITTING_RATE = 3e-3


class MSA(Blockwise):
    @validate_call
    def __init__(
        self,
        config: ModelConfig,
        *,
        select_block: int,
        select_count: int,
        index_dim: Annotated[Size, Field(multiple_of=2)],
        index_loss: Annotated[PositiveFloat, Field(allow_inf_nan=False)],
        index_queries: Size,
    ) -> None:
        super().__init__(config, select_block=select_block, select_count=select_count)
        self.index_loss = index_loss
        self.index_queries = index_queries
        self.index_config = config.model_copy(update={"head_dim": index_dim, "qkv_bias": False})
        self.index_q = Heads(self.index_config, config.kv_heads, norm=True)
        self.index_k = Heads(self.index_config, 1, norm=True)

    def pick(self, x: Tensor, q: Tensor, k: Tensor, context: Context, cache: Buffers) -> Tensor:
        index_q, index_k = self._index(x, context, cache)
        if context.lottery is not None:
            queries, shares = context.lottery.draw(self.index_queries, context.layout)
            teacher = queries.attention(q.detach(), k.detach(), self.config.kv_heads)
            context.losses.append(self.index_loss * (shares * _divergence(teacher, index_q, index_k, queries)).sum())
        size, count, _ = self.budget
        index_k = cache.all("index_k", index_k)
        return best_blocks(index_q, index_k, size, count - 1, layout=context.layout, backend=context.backend)

    def _index(self, x: Tensor, context: Context, cache: Buffers) -> tuple[Tensor, Tensor]:
        rope = cache.constant("index_rope", lambda: Rope(self.index_config, x.device))
        rotate = rope.at(context.layout.positions, x.dtype)
        q, k = project(x.detach(), cache, "index", self.index_q, self.index_k)
        return rotate(q), rotate(k)

    def pairs(self, length: int) -> float:
        share = self.index_q.proj.out_features / (2 * self.out.in_features)  # one head for a group, and no values
        return super().pairs(length) + share * Band().pairs(length)

    def imitate(self, x: Tensor, context: Context, target: Tensor) -> None:
        """A fresh indexer picks at random. This is the paper's dense warm-up in miniature."""
        q = context.rotate(self.q(x))
        k = context.rotate(self.kv.k(x))
        optimizer = torch.optim.Adam([*self.index_q.parameters(), *self.index_k.parameters()], FITTING_RATE)
        everywhere = torch.ones(x.shape[:2], device=x.device)
        for step in range(FITTING_STEPS):
            queries, _ = Lottery.of(everywhere, context.layout.positions + step).draw(32, context.layout)
            teacher = queries.attention(q, k, self.config.kv_heads)
            with torch.enable_grad():
                _divergence(teacher, *self._index(x, context, Buffers()), queries).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def _divergence(teacher: Tensor, index_q: Tensor, index_k: Tensor, queries: Queries) -> Tensor:
    """KL from the group's mean attention to the indexer's softmax over all keys, `[B, m]`."""
    student = queries.logits(index_q, index_k).log_softmax(-1)
    return (teacher.xlogy(teacher) - teacher * student).sum(3).mean(1)
