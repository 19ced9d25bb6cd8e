"""Sliding-window attention: the control that shows what the far branches of NSA and SBLA add."""

from pydantic import validate_call
from torch import Tensor

from skimlm.model.attention.base import Attention, Context
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, band_attention
from skimlm.settings import Size


class Window(Attention):
    @validate_call
    def __init__(self, config: ModelConfig, *, window: Size) -> None:
        super().__init__(config)
        self.band = Band.window(window)
        self.local_reach = window - 1

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        q, k, v = self.qkv(x, cache)
        q = context.rotate(q)
        k = cache.recent("k", context.rotate(k), self.local_reach)
        v = cache.recent("v", v, self.local_reach)
        return self.out(band_attention(q, k, v, self.band, layout=context.layout, backend=context.backend).flatten(2))

    def pairs(self, length: int) -> float:
        return self.band.pairs(length)
