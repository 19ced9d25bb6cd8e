"""What the decoder asks of an attention, and the parts that they all share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from skimlm.errors import UserError
from skimlm.model.attention.queries import Lottery
from skimlm.model.attention.selection import Budget, Picker, Selection
from skimlm.model.cache import Buffers, Cache
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Backend, Layout
from skimlm.model.projections import Heads, KeyValue, project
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
        rope = (cache.layers[0] if cache else Buffers()).constant("rope", lambda: Rope(config, tokens.device))
        return cls(layout, rope, rope.at(layout.positions, dtype), backend, picker, insights, lottery, [])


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

    def qkv(self, x: Tensor, cache: Buffers, *more: Heads | nn.Linear) -> list[Tensor]:
        """`q(x)`, `kv(x)` and the results of `more`, from one matrix product wherever that is faster."""
        return project(x, cache, "qkv", self.q, self.kv.k, self.kv.v, *more)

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
