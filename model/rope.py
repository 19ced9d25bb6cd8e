"""Rotary position embeddings, with the two halves of a head paired as in transformers' Llama."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from skimlm.model.config import ModelConfig


@dataclass(frozen=True, eq=False)  # torch 2.11 cannot trace the making of one that hashes its fields
class Rotation:
    cos: Tensor
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x, `[..., heads, dim]`, whose leading axes end in those of the positions."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin).to(x.dtype)

    def inverse(self) -> "Rotation":
        return Rotation(self.cos, -self.signed_sin)


class Rope:
    """Made for each pass. As a buffer, its frequencies would be rounded whenever the model is cast."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self.magnitude = config.rope_scaling.magnitude
        frequencies = _frequencies(config, device)
        self._signed = torch.cat([-frequencies, frequencies])  # the cosine ignores the sign

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[..., None, None] * self._signed
        dtype = torch.promote_types(dtype, torch.float32)
        cos, sin = (x if self.magnitude == 1 else x * self.magnitude for x in (angles.cos(), angles.sin()))
        return Rotation(cos.to(dtype), sin.to(dtype))

    def within_block(self, size: int, dtype: torch.dtype) -> Rotation:
        """The first of two rotations, so without YaRN's magnitude.

        Its small angles need no float64, in which a compiled layer would take a cosine for every element.
        """
        signed = self._signed.to(torch.promote_types(dtype, torch.float32))
        angles = torch.arange(size, device=signed.device)[:, None, None] * signed
        return Rotation(angles.cos(), angles.sin())


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """Every scaling divides the slow frequencies by its factor. They differ in which of the fast ones they spare."""
    scaling = config.rope_scaling
    dim = config.head_dim
    pair = torch.arange(dim // 2, dtype=torch.float64, device=device)
    plain = config.rope_theta ** (-2 * pair / dim)
    length = scaling.original_length or 1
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
                dim / 2 * math.log(length / (turns * math.tau)) / math.log(config.rope_theta)
                for turns in (scaling.beta_fast, scaling.beta_slow)
            )
            low = max(math.floor(low), 0)
            high = min(math.ceil(high), dim - 1)
            stretched = (pair - low) / (high - low or 1e-3)
    return plain.lerp(plain / (scaling.factor or 1), stretched.clamp(0, 1))
