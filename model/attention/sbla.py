"""Sparse Block Latent Attention, after zhan1206's Fusion project.

Unlike the original, a token reads only the latents of complete blocks, so that it never sees its own future.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, validate_call
from torch import Tensor, nn

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention, Context
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, band_attention, dense_attention
from skimlm.model.projections import matrix_of
from skimlm.settings import Size

# The norm's output has unit size, far above that of the embeddings and of the other attentions' fresh outputs.
INITIAL_GAIN = 0.1


class SBLA(Attention):
    @validate_call
    def __init__(
        self,
        config: ModelConfig,
        *,
        block_size: Size,
        latent_dim: Size,
        window: Annotated[int, Field(ge=0, lt=2**30)],
        mode: Literal["pure_sbla", "hybrid"],
        dropout: Annotated[float, Field(ge=0, lt=1)],
        max_blocks: Size,
    ) -> None:
        super().__init__(config)
        self.hybrid = mode == "hybrid"
        if window < block_size - 1 and not self.hybrid:
            raise UserError(
                f"attention.window={window} would hide part of the past: "
                f"with attention.block_size={block_size} it must be at least {block_size - 1}"
            )
        self.local_reach = 0 if self.hybrid else window
        self.near = Band() if self.hybrid else Band.window(window + 1)
        self.far = Band(block_size, block_size)
        self.v_to_hidden = nn.Linear(config.heads * config.head_dim, config.dim, bias=False)
        self.latent_q = nn.Linear(config.dim, latent_dim, bias=False)
        self.latent_k = nn.Linear(config.dim, latent_dim, bias=False)
        self.latent_v = nn.Linear(config.dim, latent_dim, bias=False)
        self.latent_out = nn.Linear(latent_dim, config.dim, bias=False)
        self.block_position = nn.Parameter(torch.zeros(max_blocks, latent_dim))
        self.gate = nn.Parameter(torch.full((1,), 0.1))
        self.norm = nn.LayerNorm(config.dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        q, k, v = self.qkv(x, cache)
        near = self._near(context.rotate(q), context.rotate(k), v, context, cache)
        far = self._far(v.flatten(2), context, cache)
        return self.dropout(self.norm(self.out(near.flatten(2)) + self.gate.sigmoid() * self.latent_out(far)))

    def _near(self, q: Tensor, k: Tensor, v: Tensor, context: Context, cache: Buffers) -> Tensor:
        if self.hybrid:
            k = cache.all("k", k)
            v = cache.all("v", v)
            return dense_attention(q, k, v, layout=context.layout, backend=context.backend)
        k = cache.recent("k", k, self.local_reach)
        v = cache.recent("v", v, self.local_reach)
        return band_attention(q, k, v, self.near, layout=context.layout, backend=context.backend)

    def _folded(self) -> list[Tensor]:
        """From v to the latent query, key and value. Repeating the heads, `v_to_hidden` and a mean are all linear."""
        to_hidden = matrix_of(self.v_to_hidden).unflatten(1, (self.config.kv_heads, -1, self.config.head_dim)).sum(2)
        return [matrix_of(m) @ to_hidden.flatten(1) for m in (self.latent_q, self.latent_k, self.latent_v)]

    def _far(self, v: Tensor, context: Context, cache: Buffers) -> Tensor:
        to_q, to_k, to_v = cache.constant("folded", self._folded)

        def summarise(blocks: Tensor, begins: Tensor) -> Tensor:
            means = blocks.mean(2)
            index = (begins // self.far.block).clamp(max=len(self.block_position) - 1)
            keys = (means @ to_k.T + nn.functional.embedding(index, self.block_position)).to(v.dtype)
            return torch.stack([keys, means @ to_v.T], 2)

        latent_k, latent_v = cache.pooled("latents", v, context.layout.positions, self.far, summarise).chunk(2, 2)
        q = (v @ to_q.T)[:, :, None]
        return band_attention(q, latent_k, latent_v, self.far, layout=context.layout, backend=context.backend)[:, :, 0]

    def pairs(self, length: int) -> float:
        share = self.latent_q.out_features / self.out.in_features  # one latent head serves all the heads
        return self.near.pairs(length) + share * self.far.pairs(length)

    def uses_per_token(self, projection: nn.Linear) -> float:
        folded = self.config.kv_heads * self.config.head_dim / self.config.dim
        pooled = folded / self.far.block
        return {self.v_to_hidden: 0, self.latent_q: folded, self.latent_k: pooled, self.latent_v: pooled}.get(
            projection, 1
        )

    def idle_parameters(self, length: int) -> int:
        rows, width = self.block_position.shape
        return max(rows - length // self.far.block, 0) * width

    def check_length(self, length: int) -> None:
        if length > len(self.block_position) * self.far.block:
            raise UserError(
                f"{length} tokens exceed SBLA's {len(self.block_position)} blocks of {self.far.block}: "
                "shorten the input, or train with a larger attention.max_blocks"
            )

    def finish_init(self, depth_scale: float) -> None:
        # The norm would undo a smaller output projection, and blow up its gradient.
        nn.init.constant_(self.norm.weight, INITIAL_GAIN * depth_scale)

    def adopt(self, source: Attention) -> None:
        super().adopt(source)
        nn.init.zeros_(self.latent_out.weight)

    def imitate(self, x: Tensor, context: Context, target: Tensor) -> None:
        """The norm discards each token's scale, so the best start is a line through each channel, by least squares."""
        self.norm.reset_parameters()
        normed = self(x, context, Buffers())[0, 1:]
        target = target[0, 1:]  # a first token's output is unlike any other
        centred = normed - normed.mean(0)
        self.norm.weight.copy_((centred * target).sum(0) / centred.square().sum(0).clamp(min=1e-6))
        self.norm.bias.copy_((target - self.norm.weight * normed).mean(0))
