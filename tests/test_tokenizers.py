"""Text keeps its meaning under each family of tokenizer."""

import csv
import json
import random
from contextlib import redirect_stdout
from io import StringIO

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import skimlm
from skimlm.data.puzzles import Writer, draw_puzzle
from skimlm.runs.tokenizers import load_tokenizer
from skimlm.system.terminal import RowPrinter
from tests.families import FAMILIES, Fed, each_family, write_family, write_model
from tests.helpers import QUICK, metrics, prose, refusal, succeeds, train, write_corpus
from tests.test_files import source
from tests.test_pretrained import FINE_TUNE, write_harness_task
from tests.test_store import stored


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    return {family: load_tokenizer(write_family(tmp_path_factory.mktemp("t"), family)) for family in FAMILIES}


def own_start(tokenizer, text):
    """The ids that the tokenizer gives, without an end that it appends."""
    ids = tokenizer(text).input_ids
    return ids[:-1] if ids[-1] == tokenizer.eos_token_id else ids


@pytest.mark.slow
@each_family
def test_generation_training_and_needles_start_a_text_as_the_tokenizer_does(tmp_path, family):
    _, theirs = write_model(tmp_path / "in", family)
    start, texts = own_start(theirs, "a")[: int(family != "unigram")], [prose(20, i) for i in range(200)]
    with Fed() as fed:
        succeeds("generate", "checkpoint=in", "prompt=the rain", "max_new_tokens=1")
    assert fed[0] == [own_start(theirs, "the rain")]

    data = "data=files", f"data.path={write_corpus(tmp_path / 'a.jsonl', texts)}"
    with Fed() as fed:
        succeeds("train", *FINE_TUNE, "init_from=in", *data, "trainer.max_steps=1", "run_dir=run")
    row = np.array(fed[0][0] + fed[0][1])
    whole = [x[1:].tolist() for x in np.split(row, np.flatnonzero(row == theirs.eos_token_id))]
    assert any(own_start(theirs, text) in whole for text in texts)

    for wording in ("compact", "natural"):
        with Fed() as fed:
            succeeds("needle", "checkpoint=run", f"wording={wording}", "lengths=[300]", "samples=1", "depths=[0]")
        assert fed[0][0][: len(start)] == start and fed[0][0].count(theirs.bos_token_id) == len(start)


@pytest.mark.slow
@each_family
def test_the_harness_scores_the_answer_after_the_tokenizers_own_start(tmp_path, family):
    pytest.importorskip("lm_eval")
    model, theirs = write_model(tmp_path / "in", family)
    write_harness_task(tmp_path)
    succeeds("harness", "checkpoint=in", "tasks=[local]", "include_path=.", "device=cpu", "limit=2", "out=out.json")
    for sample in json.loads((tmp_path / "out.json").read_text())["samples"]["local"]:
        for (context, choice), (score, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids, known = torch.tensor(own_start(theirs, context + choice)), len(own_start(theirs, context))
            want = model(ids[None, :-1]).logits[0].log_softmax(-1).gather(1, ids[1:, None])[known - 1 :].sum()
            assert score == pytest.approx(want.item(), abs=1e-3)


@each_family
def test_text_never_becomes_a_special_token(tokenizers, family):
    tokenizer, text = tokenizers[family], "a </s> b</s><s> <pad> <unk> <|endoftext|>"
    ids = tokenizer.encode(text)
    assert not set(ids) & set(tokenizer.inner.all_special_ids) and tokenizer.decode(ids) == text
    assert tokenizer.encode(prose(50)) == tokenizer.inner.encode(prose(50), add_special_tokens=False)


@each_family
@given(st.lists(st.sampled_from(["the", "n", "[k", "28", "]", " t", " x y"]), min_size=1, max_size=8))
def test_pieces_that_are_encoded_apart_gain_no_spaces(tokenizers, family, pieces):
    tokenizer = tokenizers[family]
    ids = tokenizer.encode("a") + [token for piece in pieces for token in tokenizer.encode(piece, continuing=True)]
    assert tokenizer.decode(ids) == "a" + "".join(pieces)


@each_family
def test_a_needle_and_a_long_document_gain_no_spaces(tokenizers, family, tmp_path):
    tokenizer, puzzle = tokenizers[family], draw_puzzle("single", "compact", random.Random(0), True)
    episode = Writer(tokenizer, "compact").write(puzzle, np.array(tokenizer.encode("x" * 99)), [0.5], 64, True)
    (key, value), text = puzzle.facts[0], tokenizer.decode(episode.ids)
    assert f" [{key}{value}]" in text and text.endswith(f" {{{key}{value}")
    (tmp_path / "a.txt").write_text(book := prose(30_000).replace(" ", "-"))
    (tmp_path / "b.txt").write_text("other")
    assert tokenizer.decode(stored(source("a.txt", validation="b.txt"), tokenizer, None).train) == book


@pytest.mark.parametrize("family", FAMILIES[:2])
@given(st.text("龘靐🙂é the\n", min_size=1, max_size=30), st.integers(0, 5))
def test_streaming_prints_the_text(tokenizers, family, text, prompt_tokens):
    tokenizer = tokenizers[family]
    ids = tokenizer.prompt("a" + text)
    with redirect_stdout(StringIO()) as out:
        printer = RowPrinter([ids[:prompt_tokens]], tokenizer.decode)
        for token in ids[prompt_tokens:]:
            printer.add([token])
        printer.finish()
    assert out.getvalue() == f"a{text}\n"


@pytest.mark.slow
def test_text_that_a_tokenizer_loses_gets_no_bits_per_byte(tmp_path):
    tokenizer = f"data.tokenizer={write_family(tmp_path / 't', 'unigram')}"
    write_corpus(tmp_path / "kept.jsonl", [prose(60, i) for i in range(100)])
    write_corpus(tmp_path / "lost.jsonl", [f"{prose(60, i)} 漢字" for i in range(100, 200)])
    grid = "needle.samples=1", "needle.depths=[0]", "needle.lengths=[400]"
    output = train(
        "run", "attention=dense", tokenizer, "data=files", "data.mix=[{path:kept.jsonl},{path:lost.jsonl}]", *grid
    )
    whole, kept, lost = metrics("run", *(f"val/{x}bits_per_byte" for x in ("", "source_0/", "source_1/")))[-1]
    assert "LOSES TEXT" in output and whole is lost is None and kept > 1
    succeeds("compare", "runs=run", "out=report")
    assert next(csv.DictReader((tmp_path / "report/summary.csv").open()))["bits per byte"] == ""


@pytest.mark.parametrize("family", ["bytes", *FAMILIES])
def test_a_spare_id_of_a_padded_vocabulary_is_no_text(tokenizers, family):
    tokenizer = tokenizers.get(family) or load_tokenizer("bytes")
    assert tokenizer.decode([*tokenizer.encode("a"), len(tokenizer), 9999]) == "a"


@pytest.mark.slow
def test_a_padded_vocabulary_trains_and_a_short_one_is_refused():
    assert "A sample" in train("run", "attention=dense", "+model.vocab_size=1024")
    assert skimlm.load("run")[0].head.out_features == 1024
    assert "below the tokenizer's 257" in refusal("train", *QUICK, "+model.vocab_size=200")
