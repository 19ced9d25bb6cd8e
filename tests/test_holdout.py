"""The validation text is never trained on, is typical, costs no other text, and stays the same."""

import json
import random
import re
import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skimlm.data import documents, holdout
from skimlm.data.documents import Counts, Piece
from skimlm.data.leaks import PASSAGE, LeakFilter
from skimlm.data.mixture import Mixture
from skimlm.data.order import Order
from tests.helpers import compose, metrics, prose, refusal, train, write_corpus
from tests.test_store import BYTES, split_documents

ENGLISH = [prose(100, seed) for seed in range(500)]
RUSSIAN = [prose(100, seed).translate(str.maketrans("etaoinshr", "етаоинсхр")) for seed in range(500, 2000)]
BOOK = "\n".join(ENGLISH[:300])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mixture(*settings):
    return Mixture(compose("data=files", *settings).data, BYTES)


def training_text(mixture):
    return "\n".join(text for store in mixture.stores for text in split_documents(store.train))


def passages(text, length=PASSAGE):
    letters = "".join(text.split())
    return {letters[i : i + length] for i in range(len(letters) - length + 1)}


def russian_share(texts):
    letters = re.findall(r"\w", "".join(texts))
    return sum(not letter.isascii() for letter in letters) / len(letters)


@pytest.mark.parametrize(
    "respaced",
    [
        lambda text: text,
        lambda text: text + "\n",
        lambda text: "  " + text.replace(" ", "\n\t"),
        lambda text: text.replace(" ", "\u00a0"),
        lambda text: f"Quoted: “{text[150:300]}”",
    ],
    ids=["same", "newline", "wrapped", "no-break", "quoted"],
)
def test_no_copy_in_any_source_is_trained_on(tmp_path, respaced):
    write_corpus(tmp_path / "a.jsonl", ENGLISH[:200] + RUSSIAN[:200])
    write_corpus(tmp_path / "b.jsonl", map(respaced, RUSSIAN[:200] + ENGLISH[:200]))
    found = mixture("data.mix=[{path:a.jsonl},{path:b.jsonl}]")
    trained = passages(training_text(found))
    assert len(found.validation_texts) > 20 and not any(passages(text) & trained for text in found.validation_texts)


def test_a_validation_file_that_is_the_corpus_own_end(tmp_path):
    (tmp_path / "book.txt").write_text(BOOK)
    (tmp_path / "end.txt").write_text(BOOK[-20_000:])
    found = mixture("data.path=book.txt", "data.validation=end.txt")
    assert found.validation_texts == [BOOK[-20_000:]] and training_text(found).strip() == BOOK[:-20_000].strip()
    assert f"{len(BOOK[-20_000:].strip()):,} characters of 1 document removed" in found.describe()[0]


def test_short_documents_leave_with_their_copies_only(tmp_path):
    lines = [f"line {i}" for i in range(2000)]
    write_corpus(tmp_path / "a.jsonl", lines + [line.replace(" ", "  ") for line in lines])
    found = mixture("data.path=a.jsonl")
    held_out = {" ".join(text.split()) for text in found.validation_texts}
    trained = {" ".join(text.split()) for text in split_documents(found.stores[0].train)}
    assert len(held_out) > 100 and trained == set(lines) - held_out


def test_a_second_edition_keeps_its_new_text(tmp_path):
    (tmp_path / "first.txt").write_text(BOOK)
    (tmp_path / "second.txt").write_text("\n".join(ENGLISH))
    found = mixture("data.path=*.txt")
    trained, held_out = training_text(found), "".join(found.validation_texts)
    assert all(
        (line in trained) != (line in held_out) for line in ENGLISH if line[:30] not in found.validation_texts[-1]
    )
    assert sum(line in trained for line in ENGLISH[300:]) > 160


@pytest.mark.parametrize("form", ["documents", "one file", "validation file"])
def test_a_sorted_corpus_gives_typical_text(tmp_path, form):
    write_corpus(tmp_path / "a.jsonl", ENGLISH + RUSSIAN)
    (tmp_path / "a.txt").write_text("\n".join(ENGLISH + RUSSIAN + [text[::-1] for text in RUSSIAN + ENGLISH]))
    write_corpus(tmp_path / "other.jsonl", [text.upper() for text in ENGLISH])
    settings = {
        "documents": ["data.path=a.jsonl", "data.validation_chars=30000"],
        "one file": ["data.path=a.txt"],
        "validation file": ["data.path=other.jsonl", "data.validation=a.jsonl"],
    }
    assert russian_share(mixture(*settings[form]).validation_texts) == pytest.approx(0.75, abs=0.07)


@pytest.mark.slow
def test_a_mix_validates_by_its_weights_and_logs_each_source(tmp_path):
    write_corpus(tmp_path / "en.jsonl", ENGLISH), write_corpus(tmp_path / "ru.jsonl", RUSSIAN)
    mix = "data.mix=[{path:en.jsonl,weight:9},{path:ru.jsonl}]", "data.validation_chars=12000"
    assert russian_share(mixture(*mix).validation_texts) == pytest.approx(0.1, abs=0.03)
    # The first source cannot spare its share of so much, and still counts as much in the loss.
    assert "by source" in train("run", "data=files", mix[0], "data.validation_chars=50000", "attention=dense")
    whole, first, second = metrics("run", "val/loss", "val/source_0/loss", "val/source_1/loss")[-1]
    assert whole == pytest.approx(0.9 * first + 0.1 * second, abs=1e-4) and abs(first - second) > 0.05
    positions = json.loads((tmp_path / "run/loss_by_position.json").read_text())
    assert sum(positions["nats"]) / sum(positions["targets"]) == pytest.approx(whole)


@pytest.mark.slow
def test_no_run_folder_is_read_as_data(tmp_path):
    (tmp_path / "notes").mkdir()
    for i, text in enumerate(ENGLISH[:50]):
        (tmp_path / f"notes/{i}.txt").write_text(text)
    before = mixture("data.path=notes").fingerprint
    train("runs/first", "data=files", "data.path=**/*.txt", "attention=dense")
    train("notes", "data=files", "data.path=notes", "attention=dense", "needle.every_n_steps=6", "needle.samples=1")
    assert {mixture(f"data.path={path}").fingerprint for path in ("**/*.txt", ".", "notes")} == {before}
    named = mixture("data.path=notes", "data.validation=runs/first/validation.txt")
    assert named.validation_texts == [(tmp_path / "runs/first/validation.txt").read_text()]


def test_a_corpus_that_is_one_passage_over_and_over_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text(ENGLISH[0] * 500)
    assert "repeat the validation text" in refusal("prepare", "data=files", "data.path=a.txt")


@given(st.integers(0, 10**6), st.integers(20, 400))
def test_exactly_the_shared_passages_are_removed_wherever_the_text_is_cut(seed, batch_chars):
    rng = random.Random(seed)

    def noise(count):
        return "".join(rng.choices("abcdefg  \nжя漢\u3000", k=count))

    held_out = [noise(400) for _ in range(3)]
    quotes = [rng.choice(held_out)[rng.randrange(300) :][: rng.randrange(60, 200)] for _ in range(8)]
    text = "".join(noise(rng.randrange(200)) + quote for quote in quotes)
    letters, shared = "".join(text.split()), set().union(*map(passages, held_out))
    leaked = {j for i in range(len(letters)) if letters[i : i + PASSAGE] in shared for j in range(i, i + PASSAGE)}
    cuts = [0, *sorted(rng.sample(range(1, len(text)), 12)), len(text)]
    pieces, counts = [Piece(text[a:b], a == 0) for a, b in pairwise(cuts)], Counts()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(documents, "BATCH_CHARS", batch_chars + 150)
        kept = list(LeakFilter(held_out).clean(pieces, counts))
    left = "".join(piece.text for piece in kept)
    assert "".join(left.split()) == "".join(x for i, x in enumerate(letters) if i not in leaked)
    assert counts.removed_chars == len(text) - len(left) and [piece.starts_document for piece in kept].index(True) == 0


@given(st.lists(st.integers(30, 3000), min_size=1, max_size=30), st.integers(10, 20_000), st.integers(1, 3))
def test_any_corpus_is_split_without_loss_or_overlap(sizes, wanted, copies):
    texts = [prose(size, seed) for seed, size in enumerate(sizes)]
    pieces = [Piece(text, True) for text in texts * copies]
    held_out = holdout.draw(pieces, wanted)
    kept = [piece.text for piece in LeakFilter(held_out).clean(pieces, Counts())]
    room = min(wanted, sum(map(len, texts)) // 20)
    assert 0.7 * room <= sum(map(len, held_out)) <= 1.25 * room + 2 * PASSAGE
    assert not passages("".join(kept)) & set().union(*map(passages, held_out))
    assert sum(map(len, kept)) == pytest.approx(
        copies * sum(map(len, texts)) - copies * sum(map(len, held_out)), abs=2 * copies * len(held_out)
    )


@pytest.mark.slow
def test_memory_does_not_grow_with_the_corpus():
    def peak(count):
        def pieces():
            return (Piece(random.Random(i).randbytes(1500).hex(), True) for i in range(count))

        tracemalloc.start()
        assert sum(1 for _ in LeakFilter(holdout.draw(pieces(), 10_000)).clean(pieces(), Counts())) == count - 3
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    small = peak(1500)
    assert peak(9000) < 1.2 * small


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(0, 30)), max_size=4), st.integers(1, 30))
def test_growing_a_store_changes_no_earlier_draw_and_its_new_text_comes_first(growths, stretches):
    sizes, before = [(0, stretches)], Order(0, [(0, stretches)])
    for draws, more in growths:
        sizes.append((sizes[-1][0] + draws, sizes[-1][1] + more))
        (at, count), after = sizes[-1], Order(0, sizes)
        past = [after.stretch(1, draw) for draw in range(at)]
        assert past == [before.stretch(1, draw) for draw in range(at)]
        unseen = set(range(count)) - set(past)
        assert {after.stretch(1, at + i) for i in range(len(unseen))} == unseen
        before = after
