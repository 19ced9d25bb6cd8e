"""One of our attentions as a layer of someone else's model."""

import torch
from torch import Tensor, nn

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention, Context
from skimlm.model.attention.queries import Lottery
from skimlm.model.cache import Buffers, Cache
from skimlm.model.ops import Backend


class AttentionLayer(nn.Module):
    """Causal self-attention with its projections and RoPE. `skimlm.attention_layer` builds one."""

    def __init__(self, attention: Attention, backend: Backend) -> None:
        super().__init__()
        self.attention = attention
        self.backend = backend

    def forward(
        self, x: Tensor, *, boundaries: Tensor | None = None, cache: Cache | None = None, return_loss: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`[B, T, dim]` to the same. With `return_loss`, also the attention's own loss, which you add to yours."""
        config = self.attention.config
        if x.ndim != 3 or x.shape[2] != config.dim or not x.numel():
            raise UserError(f"x must have the shape [batch, time, {config.dim}], not {tuple(x.shape)}")
        if cache and return_loss:
            raise UserError("an attention's loss is taken in a pass with no cache")
        self.attention.check_length(x.shape[1] + (cache.length if cache else 0))
        lottery = None
        if return_loss:
            lottery = Lottery.of(torch.full(x.shape[:2], 1 / x.shape[:2].numel(), device=x.device), None)
        context = Context.of(config, x, x.dtype, boundaries, cache, self.backend, lottery=lottery)
        out = self.attention(x, context, cache.layers[0] if cache else Buffers())
        if cache:
            cache.advance(context.layout)
        return (out, sum(context.losses, out.new_zeros(()))) if return_loss else out

    def new_cache(self, capacity: int | None = None) -> Cache:
        return Cache(1, capacity)
