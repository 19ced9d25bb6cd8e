"""Norms and projections, and running several projections of one input as one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops.reference.chunks import without_autocast

ALIGNMENT = 16  # a GPU's fast matrix products need rows that start at a multiple of it


def compute_dtype(x: Tensor) -> torch.dtype:
    """What a matrix product with x would run in."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Under autocast the result has its dtype, or each projection would make and keep a copy of its own."""
        with without_autocast(x):
            normed = torch.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        return normed.to(compute_dtype(x))


class Heads(nn.Module):
    """Projects `[B, T, dim]` to `[B, T, heads, head_dim]`."""

    def __init__(self, config: ModelConfig, heads: int, norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.proj = nn.Linear(config.dim, heads * config.head_dim, bias=config.qkv_bias)
        self.norm = RMSNorm(config.head_dim, config.norm_eps) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.from_projected(self.proj(x))

    def from_projected(self, projected: Tensor) -> Tensor:
        return self.norm(projected.view(*projected.shape[:2], self.heads, -1))


class KeyValue(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.k = Heads(config, config.kv_heads, config.qk_norm)
        self.v = Heads(config, config.kv_heads)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.k(x), self.v(x)


def matrix_of(linear: nn.Linear) -> Tensor:
    """A wrapper, such as LoRA's, adds to what its `weight` does, and so has to be called."""
    if isinstance(linear, nn.Linear):
        return linear.weight
    return linear(torch.eye(linear.in_features, device=linear.weight.device, dtype=linear.weight.dtype)).T


def project(x: Tensor, cache: Buffers, name: str, *modules: Heads | nn.Linear) -> list[Tensor]:
    """Each module's result. Compiled code gets them from one product, which reads x once.

    The parameters stay apart, as checkpoints and Muon know them.
    """
    if not (cache.joins or torch.compiler.is_compiling()):
        return [module(x) for module in modules]
    linears = [module.proj if isinstance(module, Heads) else module for module in modules]
    if any(type(linear) is not nn.Linear for linear in linears):
        return [module(x) for module in modules]
    sizes = [linear.out_features for linear in linears]
    sizes.append(-sum(sizes) % ALIGNMENT)

    def join() -> Tensor:
        weights = [linear.weight.to(compute_dtype(x)) for linear in linears]
        return torch.cat([*weights, weights[0].new_zeros(sizes[-1], x.shape[2])])

    results = []
    for module, linear, part in zip(modules, linears, F.linear(x, cache.constant(name, join)).split(sizes, 2)):  # noqa: B905
        biased = part if linear.bias is None else part + linear.bias.to(part.dtype)
        results.append(module.from_projected(biased) if isinstance(module, Heads) else biased)
    return results
