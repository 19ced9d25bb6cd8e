"""From settings to a decoder."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from hydra.utils import get_class

from skimlm.errors import UserError
from skimlm.model.attention.base import Attention
from skimlm.model.config import ModelConfig
from skimlm.model.decoder import Decoder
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
    """
    chosen = {key: value for key, value in attention.items() if key != "pattern"}
    pattern = attention.get("pattern") or [None]
    if not isinstance(pattern, list) or not all(isinstance(kind, Mapping | None) for kind in pattern):
        raise UserError("attention.pattern is not a setting: train with pattern=[nsa,dense]")
    kinds = [_factory(config, kind or chosen, trust_code) for kind in pattern]
    if len(kinds) > config.layers:
        raise UserError(f"pattern has {len(kinds)} entries, but model.layers={config.layers}: shorten it")
    if config.vocab_size and config.vocab_size < vocab_size:
        raise UserError(f"model.vocab_size={config.vocab_size} is below the tokenizer's {vocab_size:,}: raise it")
    with explaining_settings("attention"):
        return Decoder(
            config, config.vocab_size or vocab_size, lambda layer: kinds[layer % len(kinds)](), backend, seed
        )


def _factory(config: ModelConfig, attention: Mapping[str, Any], trust_code: bool) -> Callable[[], Attention]:
    settings = dict(attention)
    target = str(settings.pop("_target_", None))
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
    return partial(kind, config, **settings)
