"""From settings to a decoder, or to one attention layer."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any, cast, get_args

import torch
from hydra.utils import get_class

from skimlm.conf import attention_settings
from skimlm.errors import UserError
from skimlm.model.attention.base import Attention
from skimlm.model.attention.selection import Picker
from skimlm.model.config import ModelConfig
from skimlm.model.decoder import Decoder, draw_weights
from skimlm.model.layer import AttentionLayer
from skimlm.model.ops import Backend
from skimlm.settings import explaining_settings

OUR_ATTENTIONS = "skimlm.model.attention."


def build_model(
    config: ModelConfig,
    attention: Mapping[str, Any],
    vocab_size: int,
    *,
    backend: Backend = "auto",
    seed: int = 0,
    trust_code: bool = False,
) -> Decoder:
    """`attention` is a `_target_` and its settings. It may come from a stranger's checkpoint, so it is checked.

    Its `pattern`, if it has one, repeats over the layers: another such attention, or None for this one.
    Its `picks` replace the blocks that every layer chooses.
    """
    chosen = {key: value for key, value in attention.items() if key != "pattern"}
    takes_picks = "picks" in signature(_class_of(chosen, trust_code).__init__).parameters  # a user's class may
    picker = "own" if takes_picks else chosen.pop("picks", "own")
    if picker not in get_args(Picker):
        raise UserError(f"attention.picks={picker} is unknown: use {', '.join(get_args(Picker))}")
    pattern = attention.get("pattern") or [None]
    if not isinstance(pattern, list) or not all(isinstance(kind, Mapping | None) for kind in pattern):
        raise UserError("attention.pattern is not a setting: train with pattern=[nsa,dense]")
    kinds = [_factory(config, kind or chosen, trust_code) for kind in pattern]
    if len(kinds) > config.layers:
        raise UserError(f"pattern has {len(kinds)} entries, but model.layers={config.layers}: shorten it")
    if config.vocab_size and config.vocab_size < vocab_size:
        raise UserError(f"model.vocab_size={config.vocab_size} is below the tokenizer's {vocab_size:,}: raise it")
    with explaining_settings("attention"):
        model = Decoder(
            config, config.vocab_size or vocab_size, lambda layer: kinds[layer % len(kinds)](), backend, seed
        )
    model.picker = cast(Picker, picker)
    if model.picker != "own" and not any(attention.budget for attention in model.attentions()):
        raise UserError(f"attention.picks={model.picker} needs an attention that chooses blocks, such as nsa")
    return model


def build_layer(name: str, dim: int, heads: int, backend: Backend, settings: Mapping[str, Any]) -> AttentionLayer:
    """`settings` change the shape, or the attention's paper sizes."""
    shape = dict(kv_heads=heads, head_dim=dim // max(heads, 1), qk_norm=True, rope_theta=1e4, norm_eps=1e-6)
    shape |= {key: value for key, value in settings.items() if key in ModelConfig.model_fields}
    changes = {key: value for key, value in settings.items() if key not in shape}
    with explaining_settings():
        config = ModelConfig.model_validate(
            dict(layers=1, dim=dim, heads=heads, mlp_dim=1, tie_embeddings=True) | shape
        )
        attention = _factory(config, attention_settings(name, "paper", changes), trust_code=True)()
    with torch.no_grad():
        draw_weights(attention, seed=int(torch.randint(1 << 31, (), device="cpu")))
        attention.finish_init(depth_scale=1)
    return AttentionLayer(attention, backend)


def _factory(config: ModelConfig, attention: Mapping[str, Any], trust_code: bool) -> Callable[[], Attention]:
    settings = {key: value for key, value in attention.items() if key != "_target_"}
    return partial(_class_of(attention, trust_code), config, **settings)


def _class_of(attention: Mapping[str, Any], trust_code: bool) -> type[Attention]:
    target = str(attention.get("_target_"))
    if not trust_code and not target.startswith(OUR_ATTENTIONS):
        raise UserError(f"the attention {target} is not part of skimlm: pass trust_code=true to import and run it")
    try:
        kind = get_class(target)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"attention._target_={target} is not a class that can be imported: check its spelling"
        ) from error
    if not issubclass(kind, Attention):
        raise UserError(f"attention._target_={target} must be a subclass of {OUR_ATTENTIONS}base.Attention")
    return kind
