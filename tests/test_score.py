"""The loss by position and on far repeats."""

import csv
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skimlm
from skimlm.evaluation.context import far_repeats, score_text
from skimlm.evaluation.loss import token_losses
from skimlm.model.build import build_model
from skimlm.runs.tokenizers import load_tokenizer
from tests.helpers import SMALL_SHAPE, compose, prose, refusal, succeeds, train, write_tokenizer


def far_by_definition(tokens, run, distance):
    def seen(end):
        return [x for x in range(run - 1, end) if tokens[x - run + 1 : x + 1] == tokens[end - run + 1 : end + 1]]

    return [bool(seen(end)) and end - max(seen(end)) >= distance for end in range(len(tokens))]


@given(st.integers(0, 999), st.integers(0, 80), st.integers(2, 4), st.integers(1, 20))
def test_a_far_repeat_was_seen_before_but_not_lately(seed, length, run, distance):
    tokens = np.random.default_rng(seed).integers(0, 3, length)
    assert far_repeats(tokens, run, distance).tolist() == far_by_definition(tokens.tolist(), run, distance)


@pytest.mark.parametrize("kind", ["bytes", pytest.param("with a BOS", marks=pytest.mark.slow)])
def test_every_token_but_the_first_is_scored_once(kind, tmp_path):
    tokenizer = load_tokenizer(kind if kind == "bytes" else write_tokenizer(tmp_path))
    config = compose("attention=dense", *SMALL_SHAPE)
    model = build_model(config.model, config.attention, len(tokenizer)).eval()
    text = "é" + (prose(7) + " ") * 9
    score = score_text(model, tokenizer, text, 100, 10, batch_tokens=200)
    tokens, start = tokenizer.encode(text), list(tokenizer.start_ids)
    step = 100 - len(start)
    rows = [start + tokens[begin : begin + step + 1] for begin in range(0, len(tokens) - 1, step)]
    losses = torch.cat([token_losses(model, row)[len(start) :] for row in rows]).double()
    far = torch.tensor([x for row in rows for x in far_by_definition(row, score.run, 10)[len(start) + 1 :]])
    assert sum(score.targets) == len(tokens) - 1 and far.any() and (score.run == 8) == (kind == "bytes")
    assert score.figures() == pytest.approx({
        "loss": losses.mean().item(),
        "bits per byte": losses.sum().item() / math.log(2) / (len(text.encode()) - 1),
        "share of far repeats": far.double().mean().item(),
        "loss on far repeats": losses[far].mean().item(),
        "loss on the rest": losses[~far].mean().item(),
    })  # fmt: skip


@pytest.mark.slow
def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("run", "attention=sbla", "attention.max_blocks=20", "trainer.max_steps=1")
    (tmp_path / "mine.txt").write_text(text := prose(40) * 2)
    output = succeeds("score", "checkpoint=run", "text=mine.txt", f"lengths=[64,{len(text) - 1}]")
    short, whole = csv.DictReader((tmp_path / "run/score/mine.txt/score.csv").read_text().splitlines())
    model, tokenizer = skimlm.load("run", device="cpu")
    assert float(whole["loss"]) == pytest.approx(token_losses(model, tokenizer.encode(text)).mean().item(), abs=2e-2)
    assert short["loss on far repeats"] == "" and float(whole["share of far repeats"]) > 0.45 and "eighth" in output
    assert "held-out text, its first max_chars=400" in succeeds("score", "checkpoint=run", "max_chars=400")
    assert "too few for a length of 600" in refusal("score", "checkpoint=run", "text=mine.txt", "lengths=[600]")
    assert "max_blocks" in refusal("score", "checkpoint=run", "lengths=[700]")
    (tmp_path / "score.csv").write_text("my own")
    assert "would be overwritten" in refusal("score", "checkpoint=run", "out=.")
