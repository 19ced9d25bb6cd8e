"""The shape of a decoder."""

from typing import Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from skimlm.errors import UserError
from skimlm.settings import Settings


class ModelConfig(Settings):
    layers: PositiveInt
    dim: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_dim: PositiveInt
    mlp_dim: PositiveInt
    qk_norm: bool
    tie_embeddings: bool
    rope_theta: PositiveFloat
    norm_eps: PositiveFloat

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise UserError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}")
        if self.head_dim % 2:
            raise UserError(f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs")
        return self
