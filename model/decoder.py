"""A Llama-shaped decoder that takes its attention as an argument."""

import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention, Context, Insight
from skimlm.model.attention.queries import Lottery
from skimlm.model.attention.selection import Picker
from skimlm.model.cache import Buffers, Cache
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Backend
from skimlm.model.ops.backend import resolve_backend
from skimlm.model.projections import RMSNorm, project


@torch.no_grad()
def draw_weights(model: nn.Module, seed: int) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) and not module.weight.is_meta:
            # Seeding by name gives all attentions the same start in the weights that they share.
            generator = torch.Generator(module.weight.device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            std = 0.02 if name in ("embedding", "head") else (3 * module.weight.shape[1]) ** -0.5
            module.weight.normal_(std=std, generator=generator)
            if (bias := getattr(module, "bias", None)) is not None:
                bias.zero_()


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.dim, config.mlp_dim, bias=config.mlp_bias)
        self.up = nn.Linear(config.dim, config.mlp_dim, bias=config.mlp_bias)
        self.down = nn.Linear(config.mlp_dim, config.dim, bias=config.mlp_bias)

    def forward(self, x: Tensor, cache: Buffers) -> Tensor:
        gate, up = project(x, cache, "mlp", self.gate, self.up)
        return self.down(F.silu(gate) * up)


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, attention: Attention) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.dim, config.norm_eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> tuple[Tensor, list[Tensor]]:
        """The attention's losses leave as outputs, where recomputation, sharding and the compiler can see them."""
        if context.lottery is not None:
            context = replace(context, losses=[])
        x = x + self.attention(self.attention_norm(x), context, cache)
        return x + self.mlp(self.mlp_norm(x), cache), context.losses


class Decoder(nn.Module):
    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        attention: Callable[[int], Attention],  # builds the attention of a layer
        backend: Backend = "auto",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.config = config
        self.backend = backend
        self.picker: Picker = "own"
        self.recompute = False  # keep only each layer's input for the backward pass
        with torch.random.fork_rng(devices=[]):
            self.embedding = nn.Embedding(vocab_size, config.dim)
            self.layers = nn.ModuleList(Layer(config, attention(index)) for index in range(config.layers))
            self.norm = RMSNorm(config.dim, config.norm_eps)
            self.head = nn.Linear(config.dim, vocab_size, bias=False)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight
        self._init_weights(seed)

    def forward(self, ids: Tensor, *, boundaries: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Logits, `[B, T, vocabulary]`. Attention does not reach back past a token where `boundaries` is true."""
        return self.head(self.hidden_states(ids, boundaries=boundaries, cache=cache))

    def hidden_states(
        self,
        ids: Tensor,
        *,
        boundaries: Tensor | None = None,
        cache: Cache | None = None,
        insights: dict[Attention, Insight] | None = None,
        embeddings: Tensor | None = None,  # in place of those of the ids
    ) -> Tensor:
        context = self.context(ids, boundaries, cache, insights)
        return self._through_layers(self.embedding(ids) if embeddings is None else embeddings, context, cache)[0]

    def training_pass(
        self, ids: Tensor, weights: Tensor, *, boundaries: Tensor | None = None, embeddings: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The hidden states, and the sum of the attentions' own losses if they have any.

        `weights` are the tokens' in the main loss. A row's attention loss is scaled by their sum, so passes add up.
        """
        context = self.context(ids, boundaries, None, lottery=Lottery.of(weights, ids))
        hidden, losses = self._through_layers(self.embedding(ids) if embeddings is None else embeddings, context, None)
        return hidden, torch.stack(losses).sum() if losses else None

    def _through_layers(self, x: Tensor, context: Context, cache: Cache | None) -> tuple[Tensor, list[Tensor]]:
        losses = []
        for index, layer in enumerate(self.layers):
            if self.recompute and self.training and not cache:
                x, added = checkpoint(layer, x, context, Buffers(), use_reentrant=False)
            else:
                x, added = cache.run(layer, x, context, cache.layers[index]) if cache else layer(x, context, Buffers())
            losses += added
        if cache:
            cache.advance(context.layout)
        return self.norm(x), losses

    def inspect(
        self, ids: Tensor, *, boundaries: Tensor | None = None, cache: Cache | None = None
    ) -> tuple[Tensor, dict[int, Insight]]:
        """The hidden states, and the gates and selections of each layer that has any."""
        found: dict[Attention, Insight] = {}
        hidden = self.hidden_states(ids, boundaries=boundaries, cache=cache, insights=found)
        return hidden, {index: found[layer] for index, layer in enumerate(self.attentions()) if layer in found}

    def compile_layers(self) -> None:
        """Layers that are alike share one graph, so this takes far less time than compiling the whole."""
        for layer in self.layers:
            layer.compile(dynamic=False)

    @torch.no_grad()
    def check_kernels(self, device: torch.device, dtype: torch.dtype) -> None:
        """Have the ops run their self-check now, and not in the first pass. The model may still be elsewhere."""
        if resolve_backend(self.backend, device) == "fused":
            ids = torch.zeros(1, 1, dtype=torch.long, device=device)
            context = self.context(ids, ids == 0, None)  # packed, or dense attention would run no kernel of ours
            x = torch.zeros(1, 1, self.config.dim, device=device, dtype=dtype)
            for attention in {type(attention): attention for attention in self.attentions()}.values():
                copy.deepcopy(attention).to(device, dtype).eval()(x, context, Buffers())

    def new_cache(self, capacity: int | None = None) -> Cache:
        return Cache(len(self.layers), capacity)

    def attentions(self) -> Iterator[Attention]:
        return (cast(Layer, layer).attention for layer in self.layers)

    def check_length(self, length: int) -> None:
        for attention in self.attentions():
            attention.check_length(length)

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def context(
        self,
        ids: Tensor,
        boundaries: Tensor | None,
        cache: Cache | None,
        insights: dict[Attention, Insight] | None = None,
        lottery: Lottery | None = None,
    ) -> Context:
        if ids.ndim != 2 or not ids.numel():
            raise UserError(f"ids must have the shape [batch, time] and at least one token, not {tuple(ids.shape)}")
        self.check_length(ids.shape[1] + (cache.length if cache else 0))
        dtype = self.head.weight.dtype
        return Context.of(self.config, ids, dtype, boundaries, cache, self.backend, self.picker, insights, lottery)

    @torch.no_grad()
    def _init_weights(self, seed: int) -> None:
        draw_weights(self, seed)
        depth_scale = (2 * len(self.layers)) ** -0.5
        for layer in cast(Iterator[Layer], self.layers):
            layer.attention.finish_init(depth_scale)
            layer.mlp.down.weight.mul_(depth_scale)
