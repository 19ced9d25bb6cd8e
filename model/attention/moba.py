"""Mixture of Block Attention (Lu et al., arXiv 2502.13189): each head reads the blocks whose mean key suits it best."""

from torch import Tensor

from skimlm.model.attention.base import Context
from skimlm.model.attention.blockwise import Blockwise
from skimlm.model.cache import Buffers
from skimlm.model.ops import Band, best_blocks


class MoBA(Blockwise):
    def pick(self, x: Tensor, q: Tensor, k: Tensor, context: Context, cache: Buffers) -> Tensor:
        size, count, _ = self.budget
        layout = context.layout
        means = cache.pooled("means", k.detach(), layout.positions, Band(size, size), lambda blocks, _: blocks.mean(2))
        return best_blocks(q, means, size, count - 1, pooled=True, layout=layout, backend=context.backend)

    def pairs(self, length: int) -> float:
        size = self.budget.block_size
        return super().pairs(length) + Band(size, size).pairs(length) / 2  # a score with no value is half the work
