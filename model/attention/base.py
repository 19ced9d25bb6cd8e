"""What the decoder asks of an attention, and the parts that they all share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from skimlm.errors import UserError
from skimlm.model.attention.queries import Lottery
from skimlm.model.attention.selection import Budget, Picker, Selection
from skimlm.model.cache import Buffers, Cache
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Backend, Layout
from skimlm.model.rope import Rope, Rotation


@dataclass(frozen=True)
class Insight:
    """What an attention that gates branches, or selects blocks, did in one layer."""

    gates: dict[str, Tensor]  # by branch, [B, T, H]
    selection: Selection | None = None


@dataclass(frozen=True, eq=False)  # torch 2.11 cannot trace the making of one that hashes its fields
class Context:
    """What every layer of one pass needs to know about the tokens."""

    layout: Layout
    rope: Rope
    rotate: Rotation  # by the tokens' own positions
    backend: Backend
    picker: Picker
    insights: dict["Attention", Insight] | None  # if given, attentions that have something to show add to it
    lottery: Lottery | None  # given in training, when an attention may add to `losses`
    losses: list[Tensor]

    @classmethod
    def of(
        cls,
        config: ModelConfig,
        tokens: Tensor,  # anything whose shape starts [B, T]
        dtype: torch.dtype,
        boundaries: Tensor | None,
        cache: Cache | None,
        backend: Backend,
        picker: Picker = "own",
        insights: dict["Attention", Insight] | None = None,
        lottery: Lottery | None = None,
    ) -> Self:
        batch, length = tokens.shape[:2]
        if boundaries is not None and (boundaries.shape != (batch, length) or boundaries.dtype != torch.bool):
            raise UserError(f"boundaries must be a bool tensor with one value for each token, {(batch, length)}")
        if cache:
            layout = cache.layout(tokens, boundaries)
        elif boundaries is None:
            layout = Layout.plain(batch, length, length, tokens.device)
        else:
            layout = Layout.packed(boundaries)
        rope = Rope(config, tokens.device)
        return cls(layout, rope, rope.at(layout.positions, dtype), backend, picker, insights, lottery, [])


def compute_dtype(x: Tensor) -> torch.dtype:
    """What a matrix product with x would run in."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """Under autocast the result has its dtype, or each projection would make and keep a copy of its own."""
        with torch.autocast(x.device.type, enabled=False):
            normed = F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)
        return normed.to(compute_dtype(x))


class Heads(nn.Module):
    """Projects `[B, T, dim]` to `[B, T, heads, head_dim]`."""

    def __init__(self, config: ModelConfig, heads: int, norm: bool = False) -> None:
        super().__init__()
        self.heads = heads
        self.proj = nn.Linear(config.dim, heads * config.head_dim, bias=config.qkv_bias)
        self.norm = RMSNorm(config.head_dim, config.norm_eps) if norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.proj(x).unflatten(2, (self.heads, -1)))


class KeyValue(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.k = Heads(config, config.kv_heads, config.qk_norm)
        self.v = Heads(config, config.kv_heads)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.k(x), self.v(x)


class Attention(nn.Module, ABC):
    """Subclasses take a `ModelConfig`, then the settings of their YAML as keywords."""

    local_reach = 0  # how far back one layer's sliding window sees, if it has one
    note = ""  # for the summary of a run
    budget: Budget | None = None  # if it chooses blocks, and obeys `context.picker`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.q = Heads(config, config.heads, config.qk_norm)
        self.kv = KeyValue(config)
        self.out = nn.Linear(config.heads * config.head_dim, config.dim, bias=config.out_bias)

    @abstractmethod
    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        """`[B, T, dim]` to the same. Training, prefill and decoding all come here."""

    @abstractmethod
    def pairs(self, length: int) -> float:
        """Query-key pairs that one head scores over a document of this length."""

    def flops(self, length: int) -> float:
        """Of one forward pass over a document."""
        projections = sum(self.uses_per_token(m) * m.weight.numel() for m in self.modules() if isinstance(m, nn.Linear))
        return 2 * length * projections + 4 * self.out.in_features * self.pairs(length)

    def uses_per_token(self, projection: nn.Linear) -> float:
        return 1

    def idle_parameters(self, length: int) -> int:
        """Those that no input of this length reads. A fair comparison leaves them out."""
        return 0

    def check_length(self, length: int) -> None:
        """Raise `UserError` if an input cannot be this long."""

    def finish_init(self, depth_scale: float) -> None:
        """Adjust the freshly drawn weights. The output should shrink by `depth_scale`."""
        self.out.weight.mul_(depth_scale)

    def adopt(self, source: "Attention") -> None:
        """Take over the weights of another kind of attention, so as to start near its output."""
        for name in ("q", "kv", "out"):
            self.get_submodule(name).load_state_dict(source.get_submodule(name).state_dict())

    def imitate(self, x: Tensor, context: Context, target: Tensor) -> None:
        """After `adopt`, fit whatever cannot be copied to the source's output on some text."""
