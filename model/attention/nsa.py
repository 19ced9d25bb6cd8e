"""Native Sparse Attention (Yuan et al., arXiv 2502.11089)."""

from typing import Literal, get_args

import torch
from pydantic import validate_call
from torch import Tensor, nn

from skimlm.model.attention.base import Attention, Context, Insight, KeyValue, Selection
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, Blocks, nsa_attention, select_blocks
from skimlm.settings import Size

Branch = Literal["compressed", "selected", "window"]
BRANCHES = get_args(Branch)
ADOPTED_GATE_LOGIT = 4.0  # nearly shut or open, but still with a gradient


class Compressor(nn.Module):
    """Turns blocks, `[B, blocks, block, KH, D]`, into one token each. It starts out as their mean."""

    def __init__(self, block: int, dim: int, with_mlp: bool) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(block, dim))
        self.pool = nn.Parameter(torch.full((block,), 1 / block))
        self.up = nn.Linear(block * dim, dim, bias=False) if with_mlp else None
        self.down = nn.Linear(dim, dim, bias=False) if with_mlp else None

    def forward(self, blocks: Tensor) -> Tensor:
        x = blocks.transpose(2, 3).contiguous() + self.position
        out = (x * self.pool[:, None]).sum(3)
        if self.up is not None and self.down is not None:
            out = out + self.down(nn.functional.silu(self.up(x.flatten(3))))
        return out.to(blocks.dtype)


class NSA(Attention):
    @validate_call
    def __init__(
        self,
        config: ModelConfig,
        *,
        compress_block: Size,
        compress_stride: Size,
        select_block: Size,
        select_count: int,
        window: Size,
        compressor: Literal["mlp", "pool"],
        shared_kv: bool,
        branches: set[Branch],
    ) -> None:
        super().__init__(config)  # its `kv` serves the selected branch
        self.blocks = Blocks(compress_block, compress_stride, select_block, select_count)
        self.blocks.check()
        self.window = window
        self.local_reach = window - 1
        self.branches = branches
        self.kv_cmp = None if shared_kv else KeyValue(config)
        self.kv_win = None if shared_kv else KeyValue(config)
        self.compress_k = Compressor(compress_block, config.head_dim, compressor == "mlp")
        self.compress_v = Compressor(compress_block, config.head_dim, compressor == "mlp")
        self.gates = nn.Linear(config.dim, config.heads * 3)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        k, v = self.kv(x)
        k_cmp, v_cmp = (k, v) if self.kv_cmp is None else self.kv_cmp(x)
        k_win, v_win = (k, v) if self.kv_win is None else self.kv_win(x)

        def compress_keys(blocks: Tensor, begins: Tensor) -> Tensor:
            # Rotating inside the block first makes a summary independent of where its block lies.
            inside = context.rope.within_block(blocks.shape[2], x.dtype)
            return context.rope.at(begins, x.dtype)(self.compress_k(inside(blocks)))

        layout = context.layout
        band = self.blocks.compressed
        q = context.rotate(self.q(x))
        k_cmp = cache.pooled("k_cmp", k_cmp, layout.positions, band, compress_keys)
        gates = self.gates(x).unflatten(2, (-1, 3)).sigmoid()
        if len(self.branches) < 3:
            gates = torch.stack([gates[..., i] * (name in self.branches) for i, name in enumerate(BRANCHES)], -1)
        if context.insights is not None:
            picks = select_blocks(q, k_cmp, self.blocks, layout=layout, backend=context.backend)
            by_branch = dict(zip(BRANCHES, gates.unbind(-1), strict=True))
            context.insights[self] = Insight(by_branch, Selection(picks, self.blocks.select_block))
        out = nsa_attention(
            q,
            k_cmp,
            cache.pooled("v_cmp", v_cmp, layout.positions, band, lambda blocks, _: self.compress_v(blocks)),
            cache.all("k_slc", context.rotate(k)),
            cache.all("v_slc", v),
            cache.recent("k_win", context.rotate(k_win), self.local_reach),
            cache.recent("v_win", v_win, self.local_reach),
            gates,
            compress_block=self.blocks.compress_block,
            compress_stride=self.blocks.compress_stride,
            select_block=self.blocks.select_block,
            select_count=self.blocks.select_count,
            window=self.window,
            layout=layout,
            backend=context.backend,
        )
        return self.out(out.flatten(2))

    def pairs(self, length: int) -> float:
        return self.blocks.pairs(length) + Band.window(self.window).pairs(length)

    def uses_per_token(self, projection: nn.Linear) -> float:
        compresses = projection in [*self.compress_k.children(), *self.compress_v.children()]
        return self.config.kv_heads / self.blocks.compress_stride if compresses else 1

    def finish_init(self, depth_scale: float) -> None:
        super().finish_init(depth_scale)
        for compressor in (self.compress_k, self.compress_v):
            if compressor.down is not None:
                nn.init.zeros_(compressor.down.weight)

    def adopt(self, source: Attention) -> None:
        """The selected branch alone is nearly dense attention. Equal gates would wreck the model."""
        super().adopt(source)
        for kv in filter(None, (self.kv_cmp, self.kv_win)):
            kv.load_state_dict(source.kv.state_dict())
        nn.init.zeros_(self.gates.weight)
        self.gates.bias.view(-1, 3).copy_(torch.tensor([-1, 1, -1]) * ADOPTED_GATE_LOGIT)
