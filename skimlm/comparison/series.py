"""Training several runs, one after another."""

import json
import sys
import tempfile

import torch

from skimlm.data.puzzles import FILLER
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.model.build import build_model
from skimlm.model.decoder import Decoder
from skimlm.model.flops import parameters_in_use
from skimlm.runs.loaded_model import LoadedModel
from skimlm.runs.tokenizers import load_tokenizer
from skimlm.training.api import train_apart
from skimlm.training.config import RunConfig
from skimlm.training.dry_run import TOTALS_FILE, Totals


def checked_models(configs: dict[str, RunConfig], trust_code: bool) -> dict[str, Decoder]:
    """Models without weights. Refuses now whatever would stop a later run, or the evaluation after them all."""
    models = {}
    for name, config in configs.items():
        with torch.device("meta"):
            models[name] = model = build_model(config.model, config.attention, 1, trust_code=trust_code)
        if not config.init_from:  # which brings its own tokenizer and sizes
            model.check_length(config.data.seq_len)
            tokenizer = load_tokenizer(config.data.tokenizer, trust_code)
            NeedleTest(
                LoadedModel(model, tokenizer, config.attention, config.data.seq_len, config.plain()),
                config.needle,
                FILLER,
            )
    return models


def matching_mlp_dims(models: dict[str, Decoder], length: int) -> dict[str, int]:
    """MLP widths, in steps of 8, that bring each model nearest the smallest."""
    counts = {name: parameters_in_use(model, length) for name, model in models.items()}
    widths = {}
    for name, model in models.items():
        surplus = (counts[name] - min(counts.values())) / (3 * model.config.dim * model.config.layers)
        widths[name] = max(model.config.mlp_dim - 8 * round(surplus / 8), 8)
    return widths


def dry_run_apart(overrides: list[str]) -> Totals:
    with tempfile.NamedTemporaryFile() as file:
        train_or_stop(overrides, {TOTALS_FILE: file.name})
        return Totals(*json.load(file))


def train_or_stop(overrides: list[str], variables: dict[str, str] | None = None) -> None:
    if code := train_apart(overrides, variables):
        print("The comparison stopped. Run the same command again to go on.", file=sys.stderr)
        raise SystemExit(code)
