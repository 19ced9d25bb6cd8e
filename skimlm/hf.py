"""Importing this lets transformers load a sparse export with `AutoModelForCausalLM`. It only translates arguments."""

from typing import Any, cast

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from skimlm.errors import UserError
from skimlm.model.build import build_model
from skimlm.model.cache import Cache
from skimlm.model.config import ModelConfig

if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 26):
    raise UserError("sparse exports need transformers 5.26 or later, which renamed the cache: upgrade it")


class SkimlmConfig(transformers.PreTrainedConfig):
    model_type = "skimlm"

    shape: dict[str, Any] | None = None
    attention: dict[str, Any] | None = None
    vocab_size: int = 0
    max_position_embeddings: int = 0
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    pad_token_id: int | None = None
    use_cache: bool = True


class GenerationCache:
    is_compileable = False

    def __init__(self, inner: Cache) -> None:
        self.inner = inner

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.inner.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.inner.reorder(rows)


class SkimlmForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config: SkimlmConfig
    base_model_prefix = "decoder"
    _is_stateful = True  # windows and tails cannot be rolled back, as assisted generation would
    _tied_weights_keys = {"decoder.head.weight": "decoder.embedding.weight"}  # noqa: RUF012

    def __init__(self, config: SkimlmConfig) -> None:
        super().__init__(config)
        self.decoder = build_model(ModelConfig(**config.shape or {}), config.attention or {}, config.vocab_size)
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The decoder has drawn its own."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.decoder.embedding

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.decoder.head

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: GenerationCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
    ) -> CausalLMOutputWithPast:
        """There is no `**kwargs`, so an argument that we would ignore is an error."""
        if cache is None and use_cache:
            cache = GenerationCache(self.decoder.new_cache())
        boundaries = None if attention_mask is None else _boundaries(attention_mask, input_ids.shape[1])
        hidden = self.decoder.hidden_states(input_ids, boundaries=boundaries, cache=cache.inner if cache else None)
        logits: Any = self.decoder.head(hidden[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss=loss, logits=logits, cache=cast(Any, cache))


def _boundaries(mask: Tensor, tokens: int) -> Tensor | None:
    """A row's text starts where its left padding ends."""
    starts = mask.long().diff(prepend=mask.new_zeros(len(mask), 1)) > 0
    if (starts.sum(1) > 1).any():
        raise UserError("the attention mask has a gap: pad each row on one side only")
    starts[:, 0] = False
    return starts[:, -tokens:] if starts.any() else None


transformers.AutoConfig.register("skimlm", SkimlmConfig)
transformers.AutoModelForCausalLM.register(SkimlmConfig, SkimlmForCausalLM)
