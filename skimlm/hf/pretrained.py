"""Reading a hub model or an export, through transformers."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError, first_line
from skimlm.hf import families
from skimlm.hf.tokenizer import TransformersTokenizer
from skimlm.model.build import build_model
from skimlm.model.config import ModelConfig
from skimlm.model.origin import Origin
from skimlm.settings import explaining_settings


def read_pretrained(
    name: str, trust_code: bool
) -> tuple[ModelConfig, dict[str, Any], dict[str, Tensor], Tokenizer, Origin]:
    """Its shape, attention, weights under our names, tokenizer and the rest."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        raw, _ = transformers.PreTrainedConfig.get_config_dict(name)
    except OSError as error:
        if Path(name).is_dir():
            raise UserError(f"{name}/config.json cannot be read ({first_line(error)}): copy it again") from error
        raise UserError(
            f"{name} does not exist here, and the hub did not give it ({first_line(error)}): check the name"
        ) from error
    family = raw.get("model_type")
    if family not in (*families.FAMILIES, "skimlm"):
        raise UserError(f"{name} is a {family} model: skimlm imports only {', '.join(families.FAMILIES)}")
    read = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with explaining_settings(name):
        if family == "skimlm":
            config = read.decoder_shape()
            attention = read.attention
        else:
            config, attention = families.from_their_config(read.to_diff_dict() | _with_defaults(read), name)
    load: Any = transformers.AutoModelForCausalLM.from_pretrained
    with torch.device("meta"):
        names = build_model(config, attention, read.vocab_size, trust_code=trust_code).state_dict()
    trust = {"trust_code": trust_code} if family == "skimlm" else {}
    try:
        theirs, report = load(name, config=read, dtype="auto", output_loading_info=True, **trust)
    except Exception as error:  # each file format has errors of its own
        raise UserError(f"the weights of {name} cannot be read ({first_line(error)}): download them again") from error
    if odd := sorted(map(str, [*report["missing_keys"], *report["unexpected_keys"]])):
        raise UserError(f"the weights of {name} do not match its config, starting with {odd[0]}")
    tokenizer = TransformersTokenizer(name, trust_code)
    state = theirs.state_dict()
    if len(tokenizer) > read.vocab_size:
        raise UserError(
            f"the tokenizer of {name} has {len(tokenizer):,} tokens, and its model only {read.vocab_size:,}"
        )
    state = {key: state[f"decoder.{key}" if family == "skimlm" else families.their_name(key)] for key in names}
    # transformers leaves the two apart if the file holds different ones, whatever the config says.
    tied = config.tie_embeddings and torch.equal(state["head.weight"], state["embedding.weight"])
    generation = theirs.generation_config.to_diff_dict()
    origin = Origin(
        length=read.max_position_embeddings,
        token_ids={key: getattr(read, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")},
        generation={
            key: x for key, x in generation.items() if key not in ("_from_model_config", "transformers_version")
        },
    )
    if not Path(name).is_dir():
        origin["name"] = name
    return config.model_copy(update={"tie_embeddings": tied}), attention, state, tokenizer, origin


def _with_defaults(config: Any) -> dict[str, Any]:
    return {key: getattr(config, key, None) for key in (*families.FIELDS.values(), *families.READ_ELSEWHERE)}
