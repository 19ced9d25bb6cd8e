"""The token store, the held-out text and the batches."""

import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skimlm.data import documents
from skimlm.data.batches import TrainingBatches, validation_batches
from skimlm.data.mixture import Mixture
from skimlm.data.rows import TextRows
from skimlm.data.store import open_store, plan_stores
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.errors import UserError
from skimlm.evaluation.loss import validation_metrics, validation_sums
from skimlm.runs.tokenizers import from_files, load_tokenizer
from skimlm.system.paths import cache_folder
from tests.helpers import ROOT, compose, prose, refusal, succeeds, write_corpus, write_tokenizer
from tests.test_files import source

BYTES = ByteTokenizer()
TEXTS = [prose(40, seed) for seed in range(200)]


def split_documents(tokens, tokenizer=BYTES):
    return [tokenizer.decode(x) for x in np.split(tokens, np.flatnonzero(tokens == tokenizer.separator_id))[1:]]


def stored(source, tokenizer, max_tokens):
    (plan,) = plan_stores(compose().data.model_copy(update=dict(source)), tokenizer)
    return open_store(plan, max_tokens)


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus.jsonl", TEXTS)


def test_documents_are_held_out_whole_with_their_copies(tmp_path):
    found = stored(source(write_corpus(tmp_path / "a.jsonl", TEXTS + TEXTS)), BYTES, None)
    held_out = split_documents(found.validation)
    assert held_out == found.validation_texts and 500 <= sum(map(len, held_out)) <= 1000
    assert split_documents(found.train) == [text for text in TEXTS + TEXTS if text not in held_out]


def test_validation_is_the_same_for_any_budget_batch_or_tokenizer(corpus, tmp_path, monkeypatch):
    found = []
    for i, setting in enumerate(
        [
            "seed=0",
            "seed=1",
            "data.max_tokens=9000",
            "data.batch_tokens=512",
            f"data.tokenizer={write_tokenizer(tmp_path / 't')}",
        ]
    ):
        monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path / str(i)))
        data = compose("data=files", f"data.path={corpus}", setting).data
        found.append(Mixture(data, load_tokenizer(data.tokenizer)).validation_texts)
    assert found[0] and found == [found[0]] * 5


def test_a_separate_validation_file_is_never_trained_on(corpus, tmp_path):
    held_out = write_corpus(tmp_path / "held out.jsonl", ["something new", TEXTS[3]])
    found = stored(source(tmp_path, validation=str(held_out)), BYTES, None)
    assert found.validation_texts == ["something new", TEXTS[3]]
    assert split_documents(found.train) == TEXTS[:3] + TEXTS[4:]


def test_short_documents_are_dropped_and_counted(corpus):
    found = stored(source(corpus, min_document_chars=220), BYTES, None)
    assert found.counts.short == sum(len(text) < 220 for text in TEXTS) > 0
    assert min(map(len, split_documents(found.train))) >= 220
    assert f"{found.counts.short} too short" in found.describe()


def test_a_changed_file_is_never_served_from_the_old_store(corpus):
    before, stat = stored(source(corpus), BYTES, None), corpus.stat()
    assert stored(source(corpus), BYTES, None).folder == before.folder
    corpus.write_text(corpus.read_text().replace("o", "u"))
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert ord("o") not in stored(source(corpus), BYTES, None).train


def test_an_interrupted_build_continues(corpus, monkeypatch, tmp_path):
    want = stored(source(corpus), BYTES, None)
    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path / "fresh"))
    monkeypatch.setattr(documents, "BATCH_CHARS", 2000)
    encoded = []

    class Counting(ByteTokenizer):
        limit = 50

        def encode_batch(self, texts, continuing=()):
            if len(encoded) > self.limit:
                raise KeyboardInterrupt
            encoded.extend(texts)
            return super().encode_batch(texts)

    with pytest.raises(KeyboardInterrupt):
        stored(source(corpus), Counting(), None)
    with next(cache_folder().glob("stores/*/train.bin")).open("ab") as file:
        file.write(b"half a batch, as a kill leaves")
    Counting.limit = math.inf
    got = stored(source(corpus), Counting(), None)
    assert np.array_equal(got.train, want.train) and got.counts == want.counts
    assert len(encoded) == len(TEXTS)


def test_a_store_that_lost_its_end_is_rebuilt(corpus):
    found = stored(source(corpus), BYTES, None)
    want = np.array(found.train)
    os.truncate(found.folder / "train.bin", 100)
    assert np.array_equal(stored(source(corpus), BYTES, None).train, want)


@pytest.mark.slow
def test_two_processes_build_one_store(tmp_path):
    path = write_corpus(tmp_path / "a.jsonl", [random.Random(i).randbytes(110).hex() for i in range(60_000)])
    command = [
        sys.executable,
        ROOT / "scripts/prepare.py",
        "data=files",
        f"data.path={path}",
        "data.validation_chars=1000",
    ]
    builders = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) for _ in range(2)
    ]
    outputs = [builder.communicate()[0].splitlines()[-2:] for builder in builders]
    assert [builder.returncode for builder in builders] == [0, 0] and outputs[0] == outputs[1]
    found = stored(source(path), BYTES, None)
    assert (found.train == 256).sum() + len(found.validation_texts) == 60_000
    assert (found.folder / "train.bin").stat().st_size == found.train.nbytes


@pytest.mark.slow
def test_a_large_vocabulary_does_not_wrap(corpus, tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "t", extra_tokens=66_000))
    found = stored(source(corpus), tokenizer, None)
    assert found.train.max() > 65_535
    assert sorted(split_documents(found.train, tokenizer) + found.validation_texts) == sorted(TEXTS)


def test_special_tokens_in_text_stay_text_and_a_tokenizer_survives_a_checkpoint(tmp_path):
    original, text = load_tokenizer(write_tokenizer(tmp_path / "t", model_max_length=4)), "a <|endoftext|> b <s> 漢🙂"
    for tokenizer in (original, from_files(original.files)):
        tokenizer.chat_frame()
        ids = tokenizer.encode(text)
        assert not {0, 1} & set(ids) and tokenizer.decode(ids) == text
        assert tokenizer.fingerprint == original.fingerprint


def test_a_long_document_has_the_tokens_that_it_has_whole(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "t"))
    (path := tmp_path / "book.txt").write_text(text := prose(60_000))
    (other := tmp_path / "other.txt").write_text("Something else")
    assert stored(source(path, validation=str(other)), tokenizer, None).train[2:].tolist() == tokenizer.encode(text)


def test_bits_per_byte_counts_the_texts_own_bytes(tmp_path):
    """A model that is uniform over V tokens spends log2(V) bits on each token of the text."""
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "t"))
    corpus = write_corpus(tmp_path / "a.jsonl", [f"漢字🙂 {x}" for x in TEXTS])
    found = Mixture(compose("data=files", f"data.path={corpus}", "data.seq_len=37").data, tokenizer)
    (part,) = found.validation_parts

    class Uniform(torch.nn.Module):
        device = "cpu"

        head = torch.nn.Linear(1, len(tokenizer), bias=False)

        def hidden_states(self, ids, boundaries):
            return torch.zeros(*ids.shape, 1)

    sums = validation_sums(Uniform(), validation_batches(part.rows, 3, False), 37, tokenizer.framing_ids)
    tokens = sum(len(tokenizer.encode(text)) for text in found.validation_texts)
    bits = tokens * math.log2(len(tokenizer)) / len("".join(found.validation_texts).encode())
    want = {"val/loss": math.log(len(tokenizer)), "val/bits_per_byte": bits}
    assert validation_metrics(sums, part.text_bytes) == pytest.approx(want)


@given(st.integers(2, 300), st.integers(1, 40), st.integers(1, 5))
def test_validation_counts_each_token_once(count, seq_len, size):
    batches = list(validation_batches(list(TextRows(np.arange(count), seq_len, BYTES, False).every_row()), size, False))
    assert len({batch.ids.shape for batch in batches}) == 1
    assert torch.cat([batch.targets[batch.weights > 0] for batch in batches]).tolist() == list(range(1, count))


def test_each_pass_visits_every_stretch_once_in_a_new_order(corpus):
    mixture = Mixture(compose("data=files", f"data.path={corpus}", "data.seq_len=100").data, BYTES)
    tokens, count = mixture.stores[0].train, (len(mixture.stores[0].train) - 1) // 100
    passes = [[mixture.sample(0, start + i).tokens.tobytes() for i in range(count)] for start in (0, count)]
    assert (
        sorted(passes[0])
        == sorted(passes[1])
        == sorted(tokens[i * 100 :][:101].astype(int).tobytes() for i in range(count))
    )
    assert passes[0] != passes[1] and passes[0][0] != mixture.sample(1, 0).tokens.tobytes()
    assert "in 2.00 passes" in mixture.describe(2 * len(tokens))[0]


def test_a_mix_follows_its_weights(corpus, tmp_path):
    shouting = write_corpus(tmp_path / "loud.jsonl", [text.upper() for text in TEXTS])
    data = compose("data=files", f"data.mix=[{{path:{corpus},weight:3}},{{path:{shouting}}}]", "data.seq_len=64").data
    mixture = Mixture(data, BYTES)
    assert sum(BYTES.decode(mixture.sample(0, i).tokens).isupper() for i in range(400)) == 100
    assert {text.isupper() for text in mixture.validation_texts} == {False, True}


def test_a_batch_depends_on_the_seed_and_step_alone(corpus):
    data = compose(
        "data=files", f"data.path={corpus}", "data.seq_len=512", "data.mask_documents=true", "data.needles.fraction=0.5"
    ).data
    whole, pieces = (TrainingBatches(Mixture(data, BYTES).sample, True, data, BYTES, 0, 10, size) for size in (8, 2))
    pieces[30]
    for got, want in zip(zip(*(pieces[12 + i] for i in range(4)), strict=True), whole[3], strict=True):
        assert torch.equal(torch.cat(got), want)
    batch = whole[3]
    assert torch.equal(batch.boundaries[0], batch.ids[0] == 256) and batch.weights.sum() == pytest.approx(1)


def test_too_little_text(tmp_path):
    (path := tmp_path / "a.txt").write_text(prose(100))
    assert "one batch needs 4,097" in refusal("prepare", "data=files", f"data.path={path}")
    with pytest.raises(UserError, match=r"too little text .*2 documents, 2 empty"):
        stored(source(write_corpus(tmp_path / "b.jsonl", ["", None])), BYTES, None)


def test_prepare_reports_what_it_read(corpus):
    assert "200 documents read (0 empty" in succeeds("prepare", "data=files", f"data.path={corpus}")
