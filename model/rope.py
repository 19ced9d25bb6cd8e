"""Rotary position embeddings, with the two halves of a head paired as in transformers' Llama."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skimlm.model.config import ModelConfig


@dataclass(frozen=True)
class Rotation:
    cos: Tensor
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x, `[..., heads, dim]`, whose leading axes end in those of the positions."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin).to(x.dtype)


class Rope:
    """No module and no buffer, so casting a model cannot round its frequencies, and any length works."""

    def __init__(self, config: ModelConfig) -> None:
        self.magnitude, frequencies = config.rope_scaling.magnitude, _frequencies(config)
        self._signed = torch.cat([-frequencies, frequencies])  # the cosine ignores the sign

    def at(self, positions: Tensor, dtype: torch.dtype, scaled: bool = True) -> Rotation:
        """A vector that is rotated twice takes YaRN's magnitude only once."""
        if self._signed.device != positions.device:
            with torch.inference_mode(False):
                self._signed = self._signed.to(positions.device)
        angles, magnitude = positions[..., None, None] * self._signed, self.magnitude if scaled else 1.0
        dtype = torch.promote_types(dtype, torch.float32)
        return Rotation((angles.cos() * magnitude).to(dtype), (angles.sin() * magnitude).to(dtype))


def _frequencies(config: ModelConfig) -> Tensor:
    """Every scaling divides the slow frequencies by its factor. They differ in which of the fast ones they spare."""
    scaling, dim, pair = config.rope_scaling, config.head_dim, torch.arange(config.head_dim // 2, device="cpu").double()
    plain, length = config.rope_theta ** (-2 * pair / dim), scaling.original_length or 1
    match scaling.kind:
        case "none":
            return plain
        case "linear":
            stretched = torch.ones_like(plain)
        case "llama3":
            turns = length * plain / math.tau
            stretched = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
        case "yarn":
            low, high = (
                dim / 2 * math.log(length / (turns * math.tau), config.rope_theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            low, high = max(math.floor(low), 0), min(math.ceil(high), dim - 1)
            stretched = (pair - low) / (high - low or 1e-3)
    return plain.lerp(plain / (scaling.factor or 1), stretched.clamp(0, 1))
