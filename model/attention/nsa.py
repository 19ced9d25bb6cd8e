"""Native Sparse Attention (Yuan et al., arXiv 2502.11089), with a loss of our own that teaches its selection."""

from typing import Annotated, Any, Literal, get_args

import torch
import torch.nn.functional as F
from pydantic import Field, validate_call
from torch import Tensor, nn

from skimlm.model.attention.base import Attention, Context, Insight
from skimlm.model.attention.queries import Queries
from skimlm.model.attention.selection import Budget
from skimlm.model.cache import Buffers
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Band, Blocks, band_attention, block_attention, nsa_attention, select_blocks
from skimlm.model.projections import KeyValue, matrix_of
from skimlm.model.rope import Rotation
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

    def folded(self, rotate: Rotation | None = None) -> tuple[Tensor, Tensor]:
        """All before the SiLU is affine: rotating a block's rows, adding `position`, pooling and `up`.

        As one weight and bias, it passes over the blocks once.
        """
        block, dim = self.position.shape
        weight = torch.eye(dim, device=self.pool.device, dtype=self.pool.dtype)[:, None] * self.pool[:, None]
        if self.up is not None:
            weight = torch.cat([weight, matrix_of(self.up).view(dim, block, dim)])
        bias = (weight * self.position).sum((1, 2))
        return (rotate.inverse()(weight[:, :, None]) if rotate else weight).flatten(1), bias

    def forward(self, blocks: Tensor, folded: tuple[Tensor, Tensor]) -> Tensor:
        out = F.linear(blocks.transpose(2, 3).flatten(3), *folded)
        if self.down is None:
            return out
        pooled, up = out.chunk(2, 3)
        return pooled + self.down(F.silu(up))


class NSA(Attention):
    budget: Budget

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
        selector_loss: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0,  # a run that names none has none
        selector_queries: Size = 128,
    ) -> None:
        super().__init__(config)  # its `kv` serves the selected branch
        self.blocks = Blocks(compress_block, compress_stride, select_block, select_count)
        self.blocks.check()
        self.budget = Budget(select_block, select_count, keeps_ends=True)
        self.selector_loss = selector_loss
        self.selector_queries = selector_queries
        if selector_loss:
            self.note = "the selector loss is skimlm's addition; attention.selector_loss=0 trains NSA as the paper does"
        self.window = window
        self.local_reach = window - 1
        self.branches = branches
        self.kv_cmp = None if shared_kv else KeyValue(config)
        self.kv_win = None if shared_kv else KeyValue(config)
        self.compress_k = Compressor(compress_block, config.head_dim, compressor == "mlp")
        self.compress_v = Compressor(compress_block, config.head_dim, compressor == "mlp")
        self.gates = nn.Linear(config.dim, config.heads * 3)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        own = [heads for kv in filter(None, (self.kv_cmp, self.kv_win)) for heads in (kv.k, kv.v)]
        q, k, v, gates, *others = self.qkv(x, cache, self.gates, *own)
        k_cmp, v_cmp, k_win, v_win = others or (k, v, k, v)
        layout = context.layout
        q = context.rotate(q)
        k_cmp, v_cmp = self._compress(k_cmp, v_cmp, context, cache)
        gates = gates.view(*q.shape[:3], 3).sigmoid()
        if len(self.branches) < 3:
            gates = torch.stack([gates[..., i] * (name in self.branches) for i, name in enumerate(BRANCHES)], -1)
        k = context.rotate(k)
        k_win = cache.recent("k_win", context.rotate(k_win) if others else k, self.local_reach)
        v_win = cache.recent("v_win", v_win, self.local_reach)
        k = cache.all("k_slc", k)
        v = cache.all("v_slc", v)
        if self.selector_loss and context.lottery is not None:
            queries, shares = context.lottery.draw(self.selector_queries, layout)
            context.losses.append(self.selector_loss * (shares * self._missed(q.detach(), k, k_cmp, queries)).sum())

        where: dict[str, Any] = dict(layout=layout, backend=context.backend)
        if context.picker == "own":
            sizes = self.blocks._asdict()
            out = nsa_attention(q, k_cmp, v_cmp, k, v, k_win, v_win, gates, **sizes, window=self.window, **where)
        else:
            picks = self.budget.yardstick(context.picker, q, k, k.shape[2], layout)
            out = gates[..., 0:1] * band_attention(q, k_cmp, v_cmp, self.blocks.compressed, **where)
            out += gates[..., 1:2] * block_attention(q, k, v, picks, self.budget.block_size, **where)
            out += gates[..., 2:3] * band_attention(q, k_win, v_win, Band.window(self.window), **where)
        if context.insights is not None:
            picks = select_blocks(q, k_cmp, self.blocks, **where) if context.picker == "own" else picks
            by_branch = dict(zip(BRANCHES, gates.unbind(-1), strict=True))
            context.insights[self] = Insight(by_branch, self.budget.review(picks, q, k, layout))
        return self.out(out.flatten(2))

    def _compress(self, k: Tensor, v: Tensor, context: Context, cache: Buffers) -> tuple[Tensor, Tensor]:
        def keys(blocks: Tensor, begins: Tensor) -> Tensor:
            # Rotating inside the block first makes a summary independent of where its block lies.
            folded = cache.constant("k", lambda: self.compress_k.folded(context.rope.within_block(band.block, k.dtype)))
            return context.rope.at(begins, k.dtype)(self.compress_k(blocks, folded))

        def values(blocks: Tensor, _: Tensor) -> Tensor:
            return self.compress_v(blocks, cache.constant("v", self.compress_v.folded))

        band = self.blocks.compressed
        positions = context.layout.positions
        return cache.pooled("k_cmp", k, positions, band, keys), cache.pooled("v_cmp", v, positions, band, values)

    def _missed(self, q: Tensor, k: Tensor, k_cmp: Tensor, queries: Queries) -> Tensor:
        """The cross-entropy, `[B, m]`, from dense attention's mass on the free blocks to their scores."""
        _, stride, size, _ = self.blocks
        teacher = queries.block_mass(q, k, k.shape[2], size)
        count = teacher.shape[3]
        free = self.budget.kinds(queries, count)[1][..., 1:]  # block 0 has no score
        attention = queries.attention(q, k_cmp, k.shape[2], self.blocks.compressed)
        scores = self.blocks.block_scores(queries.from_start(attention, count * size // stride, stride), count - 1)
        scores = scores * free + torch.finfo(scores.dtype).tiny ** 0.5  # its log and that log's gradient stay finite
        return -(teacher[..., 1:] * free * (scores.log() - scores.sum(3, keepdim=True).log())).sum(3).mean(1)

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
