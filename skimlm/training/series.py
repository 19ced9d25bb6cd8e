"""Training several runs, one after another."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import skimlm
from skimlm.data.puzzles import FILLER
from skimlm.data.tokenizer import load_tokenizer
from skimlm.evaluation.needle import Search
from skimlm.evaluation.subject import Subject
from skimlm.model.build import build_model
from skimlm.model.decoder import Decoder
from skimlm.model.work import parameters_in_use
from skimlm.training.config import RunConfig
from skimlm.training.estimate import TOTALS_FILE, Totals
from skimlm.training.stopping import stop_signals


def checked_models(configs: dict[str, RunConfig], trust_code: bool) -> dict[str, Decoder]:
    """Models without weights. Refuses now whatever would stop a later run, or the evaluation after them all."""
    models = {}
    for name, config in configs.items():
        with torch.device("meta"):
            models[name] = model = build_model(config.model, config.attention, 1, trust_code=trust_code)
        if not config.init_from:  # which brings its own tokenizer and sizes
            model.check_length(config.data.seq_len)
            tokenizer = load_tokenizer(config.data.tokenizer, trust_code)
            Search(
                Subject(model, tokenizer, config.attention, config.data.seq_len, config.plain()), config.needle, FILLER
            )
    return models


def matching_mlp_dims(models: dict[str, Decoder], length: int) -> dict[str, int]:
    """MLP widths, in steps of 8, that bring each model nearest the smallest."""
    counts, widths = {name: parameters_in_use(model, length) for name, model in models.items()}, {}
    for name, model in models.items():
        surplus = (counts[name] - min(counts.values())) / (3 * model.config.dim * model.config.layers)
        widths[name] = max(model.config.mlp_dim - 8 * round(surplus / 8), 8)
    return widths


def dry_run_apart(overrides: list[str]) -> Totals:
    with tempfile.NamedTemporaryFile() as file:
        train_apart(overrides, {TOTALS_FILE: file.name})
        return Totals(*json.load(file))


def train_apart(overrides: list[str], variables: dict[str, str] | None = None) -> None:
    """In a process of its own, so that its peak memory is its own and it can start more ranks. Exits if it stops."""
    paths = [str(Path(skimlm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "skimlm.scripts.train", *overrides]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | (variables or {})
    # In a session of its own, a Ctrl-C reaches it once, from here. A second would make it stop without saving.
    process = subprocess.Popen(command, env=environment, start_new_session=True)
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in stop_signals()}
    code = process.wait()
    for number, handler in previous.items():
        signal.signal(number, handler)
    if code or received:
        print("The comparison stopped. Run the same command again to go on.", file=sys.stderr)
        raise SystemExit(128 + received[0] if received else code if code > 0 else 128 - code)
