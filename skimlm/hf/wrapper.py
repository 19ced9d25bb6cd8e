"""A decoder as a transformers model. It only translates arguments."""

from importlib.util import find_spec
from typing import Any, cast

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from skimlm.errors import UserError
from skimlm.model.build import build_model
from skimlm.model.cache import Cache
from skimlm.model.config import ModelConfig

IGNORED = -100  # as a label
# What a collator may pass beside `position_ids`, to say the same.
SAID_BY_POSITIONS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


class SkimlmConfig(transformers.PreTrainedConfig):
    model_type = "skimlm"

    shape: dict[str, Any] | None = None
    attention: dict[str, Any] | None = None
    vocab_size: int = 0
    max_position_embeddings: int = 0
    tie_word_embeddings: bool = False
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    use_cache: bool = True

    def decoder_shape(self) -> ModelConfig:
        """`resize_token_embeddings` changes only the outer `vocab_size`."""
        return ModelConfig.model_validate((self.shape or {}) | {"vocab_size": self.vocab_size})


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
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = True  # Trainer then counts the tokens of all the batches that it accumulates
    _is_stateful = True  # windows and tails cannot be rolled back, as assisted generation would
    _tied_weights_keys = {"decoder.head.weight": "decoder.embedding.weight"}  # noqa: RUF012

    def __init__(self, config: SkimlmConfig, trust_code: bool = False) -> None:
        """`trust_code` is the caller's to give, and never the config's, which may be a stranger's."""
        if tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 26):
            raise UserError("sparse exports need transformers 5.26 or later, which renamed the cache: upgrade it")
        if find_spec("peft"):
            from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

            TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING["skimlm"] = ["q.proj", "v.proj"]  # as for Llama
        super().__init__(config)
        self.decoder = build_model(
            config.decoder_shape(), config.attention or {}, config.vocab_size, trust_code=trust_code
        )
        self.post_init()

    def _init_weights(self, module: torch.nn.Module) -> None:
        """The decoder has drawn its own. Only a resized table, which is not yet part of it, needs any."""
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding) and module not in self.modules():
            torch.nn.init.normal_(module.weight, std=0.02)

    @property
    def gradient_checkpointing(self) -> bool:
        return self.decoder.recompute

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enabled: bool) -> None:
        self.decoder.recompute = enabled

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def get_input_embeddings(self) -> torch.nn.Module:
        return self.decoder.embedding

    def get_output_embeddings(self) -> torch.nn.Module:
        return self.decoder.head

    def set_input_embeddings(self, embedding: Any) -> None:
        self.decoder.embedding = embedding

    def set_output_embeddings(self, head: Any) -> None:
        self.decoder.head = head

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: GenerationCache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        shift_labels: Tensor | None = None,
        **others: Any,
    ) -> MoeCausalLMOutputWithPast:  # the one with an `aux_loss`
        # transformers has renamed arguments before, so one that we would ignore is an error.
        ignored = [name for name, value in others.items() if value is not None and value is not False]
        if ignored := [name for name in ignored if position_ids is None or name not in SAID_BY_POSITIONS]:
            raise UserError(f"a skimlm model does not take {ignored[0]}")
        if inputs_embeds is not None:
            input_ids = inputs_embeds.new_zeros(inputs_embeds.shape[:2], dtype=torch.long)
        if input_ids is None:
            raise UserError("pass input_ids or inputs_embeds")
        boundaries = _boundaries(input_ids, attention_mask, position_ids)
        inputs: dict[str, Any] = dict(boundaries=boundaries, embeddings=inputs_embeds)
        added: Any = None
        if self.training and labels is not None and cache is None:
            targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED) if shift_labels is None else shift_labels
            counts = (targets != IGNORED).float()
            weights = counts / (counts.sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch)
            hidden, added = self.decoder.training_pass(input_ids, weights, **inputs)
        else:
            if cache is None and use_cache and not (self.training and self.decoder.recompute):
                cache = GenerationCache(self.decoder.new_cache())
            hidden = self.decoder.hidden_states(input_ids, cache=cache.inner if cache else None, **inputs)
        logits: Any = self.decoder.head(hidden[:, -logits_to_keep:])
        counted = dict(num_items_in_batch=num_items_in_batch, shift_labels=shift_labels)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **counted)
        loss = loss if added is None else loss + added
        return MoeCausalLMOutputWithPast(loss=loss, aux_loss=added, logits=logits, cache=cast(Any, cache))


def _boundaries(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor | None:
    """A document starts where a row's left padding ends, and where its positions do not go on by one."""
    starts = torch.zeros_like(ids, dtype=torch.bool)
    padded = False
    if mask is not None:
        rises = mask.long().diff(prepend=mask.new_zeros(len(mask), 1)) > 0
        if (rises.sum(1) > 1).any():
            raise UserError("the attention mask has a gap: pad each row on one side only")
        rises[:, 0] = False
        starts = starts | rises[:, -ids.shape[1] :]
        padded = bool(rises.any())
    if positions is not None:
        starts[:, 1:] |= positions.diff() != 1
    return starts if padded or starts.any() else None


transformers.AutoConfig.register("skimlm", SkimlmConfig)
transformers.AutoModelForCausalLM.register(SkimlmConfig, SkimlmForCausalLM)
