"""The shape of a decoder."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from skimlm.errors import UserError
from skimlm.settings import Settings


class RopeScaling(Settings):
    """The names and defaults are those of transformers."""

    kind: Literal["none", "linear", "yarn", "llama3"] = "none"
    factor: Annotated[float, Field(ge=1)] | None = None
    original_length: PositiveInt | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if self.kind == "none" and self.factor is not None:
            raise UserError("model.rope_scaling.factor needs a model.rope_scaling.kind: linear, yarn or llama3")
        for name in {"none": [], "linear": ["factor"]}.get(self.kind, ["factor", "original_length"]):
            if getattr(self, name) is None:
                raise UserError(f"{self.kind} scaling needs model.rope_scaling.{name}: set it, or add init_from=")
        if self.high_freq_factor <= self.low_freq_factor:
            raise UserError("model.rope_scaling.high_freq_factor must exceed low_freq_factor")
        return self

    @property
    def magnitude(self) -> float:
        return (self.attention_factor or 0.1 * math.log(self.factor or 1) + 1) if self.kind == "yarn" else 1.0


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
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    vocab_size: PositiveInt | None = None  # if it is more than the tokenizer's
    rope_scaling: RopeScaling = RopeScaling()

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.heads % self.kv_heads:
            raise UserError(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}")
        if self.head_dim % 2:
            raise UserError(f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs")
        if self.rope_scaling.kind == "yarn" and self.rope_theta == 1:
            raise UserError("model.rope_theta=1 gives YaRN no frequencies to tell apart: raise it")
        return self
