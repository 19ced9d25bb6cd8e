"""A Llama-shaped decoder that takes its attention as an argument."""

import copy
import zlib
from collections.abc import Callable, Iterator
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention, Context, Insight, RMSNorm
from skimlm.model.cache import Buffers, Cache
from skimlm.model.config import ModelConfig
from skimlm.model.ops import Backend, Layout
from skimlm.model.ops.backend import resolve_backend
from skimlm.model.rope import Rope


class SwiGLU(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Linear(config.dim, config.mlp_dim, bias=config.mlp_bias)
        self.up = nn.Linear(config.dim, config.mlp_dim, bias=config.mlp_bias)
        self.down = nn.Linear(config.mlp_dim, config.dim, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Layer(nn.Module):
    def __init__(self, config: ModelConfig, attention: Attention) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(config.dim, config.norm_eps)
        self.attention = attention
        self.mlp_norm = RMSNorm(config.dim, config.norm_eps)
        self.mlp = SwiGLU(config)

    def forward(self, x: Tensor, context: Context, cache: Buffers) -> Tensor:
        x = x + self.attention(self.attention_norm(x), context, cache)
        return x + self.mlp(self.mlp_norm(x))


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
        x = self.embedding(ids) if embeddings is None else embeddings
        for index, layer in enumerate(self.layers):
            if self.recompute and self.training and not cache:
                x = checkpoint(layer, x, context, Buffers(), use_reentrant=False)
            else:
                x = layer(x, context, cache.layers[index] if cache else Buffers())
        if cache:
            cache.advance(context.layout)
        return self.norm(x)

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
    ) -> Context:
        if ids.ndim != 2 or not ids.numel():
            raise UserError(f"ids must have the shape [batch, time] and at least one token, not {tuple(ids.shape)}")
        if boundaries is not None and (boundaries.shape != ids.shape or boundaries.dtype != torch.bool):
            raise UserError(f"boundaries must be a bool tensor with the shape of the ids, {tuple(ids.shape)}")
        batch, tokens = ids.shape
        self.check_length(tokens + (cache.length if cache else 0))
        if cache:
            layout = cache.layout(ids, boundaries)
        else:
            layout = (
                Layout.plain(batch, tokens, tokens, ids.device) if boundaries is None else Layout.packed(boundaries)
            )
        rope = Rope(self.config, ids.device)
        return Context(layout, rope, rope.at(layout.positions, self.head.weight.dtype), self.backend, insights)

    @torch.no_grad()
    def _init_weights(self, seed: int) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding) and not module.weight.is_meta:
                # Seeding by name gives all attentions the same start in the weights that they share.
                generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                std = 0.02 if name in ("embedding", "head") else (3 * module.weight.shape[1]) ** -0.5
                module.weight.normal_(std=std, generator=generator)
                if (bias := getattr(module, "bias", None)) is not None:
                    bias.zero_()
        depth_scale = (2 * len(self.layers)) ** -0.5
        for layer in cast(Iterator[Layer], self.layers):
            layer.attention.finish_init(depth_scale)
            layer.mlp.down.weight.mul_(depth_scale)
