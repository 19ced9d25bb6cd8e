"""Causal grouped-query attention."""

from pydantic import validate_call
from torch import Tensor

from skimlm.model.attention.base import Attention, Context
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, dense_attention


class Dense(Attention):
    @validate_call
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        q, k, v = self.qkv(x, cache)
        q = context.rotate(q)
        k = cache.all("k", context.rotate(k))
        v = cache.all("v", v)
        return self.out(dense_attention(q, k, v, layout=context.layout, backend=context.backend).flatten(2))

    def pairs(self, length: int) -> float:
        return Band().pairs(length)
