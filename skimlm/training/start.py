"""The model that a run starts from: fresh, from its own checkpoint, or from another model's weights."""

import re
from collections.abc import Mapping
from typing import Any

from skimlm.data.config import Source
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.model.build import build_model
from skimlm.model.decoder import Decoder
from skimlm.model.origin import Origin
from skimlm.runs.saved_model import SavedModel
from skimlm.runs.tokenizers import load_tokenizer
from skimlm.settings import assign, flatten
from skimlm.training.plan import Plan

# A rate that suits fresh weights would wreck trained ones.
FINE_TUNING_LR = 1e-4
NEW_PARAMETERS_LR = 1e-3


def inherit(settings: dict[str, Any], typed: Mapping[str, Any], source: SavedModel) -> dict[str, Any]:
    """Fill in what `init_from` decides. `typed` are the settings that the user chose."""
    settings = settings | {"model": source.config.model_dump()}
    known = flatten(settings)
    for key, value in typed.items():
        if key.startswith("model.rope_"):
            assign(settings, key, value)
        elif key.startswith("model.") and known.get(key) != value:
            raise UserError(f"{key}={value} cannot apply, because init_from brings its own {known.get(key)}: drop it")
    if "model.rope_scaling.kind" in typed and (scaling := settings["model"]["rope_scaling"])["kind"] != "none":
        length = scaling["original_length"] = scaling["original_length"] or source.length
        scaling["factor"] = typed.get("model.rope_scaling.factor") or settings["data"]["seq_len"] / length
        if "model.rope_scaling.factor" not in typed and scaling["factor"] <= 1:
            raise UserError(f"there is nothing to extend: set data.seq_len above the model's own {length:,}")

    if "attention._target_" not in typed:
        changes = {key.partition(".")[2]: x for key, x in typed.items() if key.startswith("attention.")}
        settings["attention"] = source.attention | changes
    tokenizer = source.run_config["data"]["tokenizer"] if source.run_config else str(settings["init_from"])
    if typed.get("data.tokenizer", tokenizer) != tokenizer:
        raise UserError(f"data.tokenizer cannot apply, because init_from brings its own, {tokenizer}: drop it")
    data = {"tokenizer": tokenizer}
    if source.run_config and not typed.keys() & {"data.source", "data.path", "data.mix"}:
        data |= {
            key: source.run_config["data"][key] for key in (*Source.model_fields, "mix") if f"data.{key}" not in typed
        }
    lr = typed.get("optimizer.lr", NEW_PARAMETERS_LR if settings["optimizer"]["only_new"] else FINE_TUNING_LR)
    return settings | {"data": settings["data"] | data, "optimizer": settings["optimizer"] | {"lr": lr}}


def inherited_origin(plan: Plan) -> Origin:
    if plan.checkpoint:
        return plan.checkpoint.origin
    return {**plan.source.origin, "length": plan.source.length} if plan.source else {}


def initial_model(plan: Plan, trust_code: bool) -> tuple[Decoder, Tokenizer, list[str]]:
    """Also returns lines for the run's summary."""
    config = plan.config
    lines = []
    frozen = []
    if plan.checkpoint:
        if plan.checkpoint.optimizer_state == {}:
            raise UserError("this checkpoint has no optimizer state, so its run cannot go on: use init_from= instead")
        saved = SavedModel.of(plan.checkpoint, trust_code)
        model = saved.build(config.backend)
        tokenizer = saved.tokenizer
        frozen = plan.checkpoint.frozen
    elif plan.source:
        tokenizer = plan.source.tokenizer
        model, new = plan.source.converted(config.model, config.attention, config.backend, config.seed)
        copied = [name for name, _ in model.named_parameters() if name not in new]
        plan.source = None
        if config.optimizer.only_new and not new:
            raise UserError("optimizer.only_new=true leaves nothing to train: choose an attention with new parameters")
        frozen = copied if config.optimizer.only_new else []
        lines = [
            f"copied     {_listed(model, copied)}{', all frozen' if frozen else ''}",
            f"new        {_listed(model, new)}",
        ]
    else:
        tokenizer = load_tokenizer(config.data.tokenizer, trust_code)
        model = build_model(
            config.model,
            config.attention,
            len(tokenizer),
            backend=config.backend,
            seed=config.seed,
            trust_code=trust_code,
        )
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    return model, tokenizer, lines


def _listed(model: Decoder, names: list[str]) -> str:
    parts = dict.fromkeys(re.sub(r"^layers\.\d+\.(attention\.)?", "", name).partition(".")[0] for name in names)
    return f"{sum(model.get_parameter(name).numel() for name in names):,} parameters: {', '.join(parts) or 'none'}"
