"""Rotary position embeddings, with the two halves of a head paired as in transformers' Llama."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    cos: Tensor
    signed_sin: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x, `[..., heads, dim]`, whose leading axes end in those of the positions."""
        return torch.addcmul(x * self.cos, x.roll(x.shape[-1] // 2, -1), self.signed_sin).to(x.dtype)


@dataclass(frozen=True)
class Rope:
    """Holds no tensor, so casting a model cannot round its frequencies, and any length works."""

    dim: int
    theta: float

    def at(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        exponents = torch.arange(0, -self.dim, -2, dtype=torch.float64, device=positions.device) / self.dim
        angles = positions[..., None, None] * self.theta**exponents
        cos, sin = (x.to(torch.promote_types(dtype, torch.float32)) for x in (angles.cos(), angles.sin()))
        return Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))
