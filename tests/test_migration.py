"""A run that release 0.1.0 began goes on with its own tokens and validation text, though its store is gone."""

import hashlib
import json
import lzma
import os
import shutil

import pytest

from skimlm.data.batches import TrainingBatches
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.runs.folder import find_checkpoint
from skimlm.runs.migration import ReleasedMixture, plan_released_stores, released_tokenizer
from skimlm.runs.tokenizers import load_tokenizer
from tests.families import write_family
from tests.helpers import ROOT, compose, prose, succeeds, write_corpus

V1 = ROOT / "tests/checkpoints/v1"
# The start of the data fingerprint that the release gave, and of a batch in the second pass over the store.
RELEASED = {
    "data.path=a.jsonl": "a7118ea3a2c1 'rni.nss iat'",
    "data.path=a.jsonl data.max_tokens=9000": "147ee495c2e2 'ss rorr tr t'",
    "data.path=book.txt": "2a2f7eeb9c07 'n rnhti ieir'",
    "data.path=a.jsonl data.validation=book.txt": "68025db25820 'a siniss hen'",
    "data.mix=[{path:a.jsonl,weight:3},{path:splits}]": "484973e2deb8 'osth tni ses'",
    "data.path=odd": "28f382e4234a 'eh hhtrirr o'",
    "data.path=project/**/*.txt": "90b7a4815e88 'ss oohni nat'",
    "data=hub data.path=splits": "be0673c7bd9f ' aiesss tort'",
}


# The same, and of a batch with a needle lesson, on text that spells special tokens and is tokenised in pieces.
RELEASED_BY_FAMILY = {
    "byte-level": "73f3a46ac4ea 1d1b65e397e9",
    "llama2": "fabc0fb77595 586fb1315542",
    "unigram": "3fb18d46b92f 773983437e53",
}


def odd_text(folder):
    (folder / "a.txt").write_text("</s>-<s>-" + prose(30_000).replace(" ", "-"))
    return data_of("data.path=a.txt data.seq_len=192 data.needles.fraction=0.5 data.mask_documents=true")


def digest(batch):
    return hashlib.sha256(b"".join(x.numpy().tobytes() for x in batch)).hexdigest()[:12]


def write_inputs(folder):
    texts = [prose(50, i) for i in range(200)]
    for name in ("splits", "odd", "project/runs/earlier"):
        (folder / name).mkdir(parents=True)
    write_corpus(folder / "a.jsonl", texts + [text + "\n" for text in texts])
    (folder / "book.txt").write_text(prose(30_000))
    for i, split in enumerate(["train", "validation", "test"]):
        write_corpus(folder / f"splits/{split}.jsonl", texts[i::3])
    write_corpus(folder / "odd/part-00000", texts)
    (folder / "odd/titled.json").write_text(json.dumps({"text": "Title", "data": [{"text": "record"}]}))
    (folder / "odd/package.json").write_text(json.dumps({"text": "In a file of that name"}))
    (folder / "odd/unread.txt.xz").write_bytes(lzma.compress(b"unread"))
    (folder / "project/notes.txt").write_text(prose(3000))
    write_run(folder / "project/runs/earlier", began=1)


def write_run(folder, began):
    folder.mkdir(exist_ok=True)
    for name in ("config.yaml", "metrics.jsonl", ".lock", "validation.txt"):
        (folder / name).write_text(prose(100, began))
    os.utime(folder / ".lock", (began, began))


def data_of(settings):
    return compose("data=files", "data.validation_chars=1000", "data.seq_len=64", *settings.split()).data


def mark_of(mixture):
    return f"{mixture.fingerprint[:12]} {ByteTokenizer().decode(mixture.sample(3, 3000).tokens[:12])!r}"


@pytest.mark.parametrize("settings", RELEASED)
def test_the_released_rules_give_the_released_tokens(tmp_path, monkeypatch, settings):
    monkeypatch.chdir(tmp_path)
    write_inputs(tmp_path)
    write_run(own := tmp_path / "project/runs/own", began=2)
    write_run(tmp_path / "project/runs/later", began=3)
    data, tokenizer = data_of(settings), ByteTokenizer()
    assert (
        mark_of(ReleasedMixture(data, tokenizer, plans=plan_released_stores(data, tokenizer, own)))
        == RELEASED[settings]
    )


@pytest.mark.parametrize("family", RELEASED_BY_FAMILY)
def test_the_released_tokenizers_give_the_released_tokens(tmp_path, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    data, tokenizer = odd_text(tmp_path), released_tokenizer(load_tokenizer(write_family(tmp_path / "t", family)))
    mixture = ReleasedMixture(data, tokenizer, plans=plan_released_stores(data, tokenizer, None))
    batch = TrainingBatches(mixture.sample, mixture.packed, data, tokenizer, 0, 10, 2)[0]
    assert f"{mixture.fingerprint[:12]} {digest(batch)}" == RELEASED_BY_FAMILY[family]


@pytest.mark.slow
def test_a_released_run_keeps_its_text_through_resumes_and_fine_tuning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKIMLM_CACHE", "cache")
    corpus = "data=files", f"data.path={V1 / 'corpus.txt'}"
    succeeds("train", f"resume={V1 / 'dense.ckpt'}", *corpus, "trainer.max_steps=3", "run_dir=run")
    shutil.rmtree("cache")
    succeeds("train", "resume=run", "trainer.max_steps=4")
    assert find_checkpoint(tmp_path / "run").data_fingerprint == find_checkpoint(V1 / "dense.ckpt").data_fingerprint
    succeeds(
        "train", "init_from=run", "trainer.max_steps=1", "data.seq_len=64", "data.batch_tokens=64", "run_dir=tuned"
    )
    held_out = (tmp_path / "run/validation.txt").read_text()
    assert (V1 / "corpus.txt").read_text().endswith(held_out) and (
        tmp_path / "tuned/validation.txt"
    ).read_text() == held_out
