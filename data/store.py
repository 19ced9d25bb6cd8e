"""The token store: a source tokenised once, into a file that is memory-mapped for training.

A store's folder holds `train.bin`, `validation.json` and `progress.json`. Only the tokens that `progress.json`
counts are real, so a build can stop at any moment, and a later one continues it or extends it to a larger budget.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from skimlm.data.config import Source
from skimlm.data.documents import Counts, documents
from skimlm.data.holdout import Holdout, hold_out, take_first
from skimlm.data.sources import Corpus, open_corpus
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.paths import cache_folder, lock, write_text
from skimlm.terminal import progress_bar

STORE_VERSION = 1
BATCH_CHARS = 1 << 20
SAVE_SECONDS = 5.0

Piece = tuple[str, bool]  # text, and whether it starts a document


@dataclass
class Progress:
    tokens: int = 0
    pieces: int = 0
    checksum: int = 0  # of the pieces' text
    finished: bool = False
    counts: dict[str, int] = field(default_factory=dict)

    def covers(self, max_tokens: int | None) -> bool:
        return self.finished or (max_tokens is not None and self.tokens >= max_tokens)


@dataclass(frozen=True)
class Location:
    """Where a source's store lies, whether it has been built or not."""

    corpus: Corpus
    separate: Corpus | None  # the source's own validation text
    folder: Path
    dtype: np.dtype

    @classmethod
    def of(cls, source: Source, tokenizer: Tokenizer) -> "Location":
        corpus = open_corpus(source)
        separate = open_corpus(source, validation=True) if source.validation else None
        settings = source.model_dump(include=set(Source.model_fields) - {"path", "validation"})
        identity = STORE_VERSION, settings, corpus.identity, separate and separate.identity, tokenizer.fingerprint
        folder = cache_folder() / "stores" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:20]
        return cls(corpus, separate, folder, np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"))

    def progress(self) -> Progress:
        """A store that has lost a file, or the end of one, starts again."""
        try:
            progress = Progress(**json.loads((self.folder / "progress.json").read_bytes()))
            whole = (self.folder / "train.bin").stat().st_size >= progress.tokens * self.dtype.itemsize
        except FileNotFoundError:
            return Progress()
        return progress if whole and (self.folder / "validation.json").exists() else Progress()


@dataclass(frozen=True)
class Store:
    folder: Path
    train: np.ndarray
    validation: np.ndarray
    validation_texts: list[str]
    counts: Counts
    notes: list[str]

    def describe(self) -> str:
        counts = self.counts
        short = f", {counts.short:,} too short" if counts.short else ""
        read = (
            f"{counts.documents:,} documents read ({counts.empty:,} empty{short}, {counts.held_out:,} for validation)"
        )
        return "; ".join(
            [f"{len(self.train):,} training and {len(self.validation):,} validation tokens", read, *self.notes]
        )


def open_store(source: Source, tokenizer: Tokenizer, max_tokens: int | None) -> Store:
    """The first `max_tokens` of a source's training text, or all of it. Builds whatever is missing."""
    location = Location.of(source, tokenizer)
    folder, dtype = location.folder, location.dtype
    if not location.progress().covers(max_tokens):
        if (held := lock(folder.with_suffix(".lock"), wait=False)) is None:
            print(f"Waiting for another process, which is building {folder}", flush=True)
        with held or lock(folder.with_suffix(".lock"), wait=True) or nullcontext():
            _build(location, source, tokenizer, max_tokens)
    progress = location.progress()
    texts = json.loads((folder / "validation.json").read_bytes())["texts"]
    count = min(progress.tokens, max_tokens or progress.tokens)
    train = np.memmap(folder / "train.bin", dtype, "r", shape=count) if count else np.empty(0, dtype)
    validation = _encode([(text, True) for text in texts], tokenizer, dtype)
    return Store(folder, train, validation, texts, Counts(**progress.counts), location.corpus.notes)


def _build(location: Location, source: Source, tokenizer: Tokenizer, max_tokens: int | None) -> None:
    folder, corpus, dtype = location.folder, location.corpus, location.dtype
    progress, counts = location.progress(), Counts()
    if progress.covers(max_tokens):
        return
    holdout = _choose_validation(folder, source, corpus, location.separate)
    pieces = holdout.training_pieces(documents(corpus.texts(), source.min_document_chars, counts), counts)
    if _checksum(islice(pieces, progress.pieces), 0) != progress.checksum:
        raise UserError(f"{source.path} has changed since part of it was tokenised: delete {folder} to start again")

    with (
        (folder / "train.bin").open("ab") as file,
        progress_bar("tokenising", 1) as bar,
    ):

        def save() -> float:
            file.flush()
            os.fsync(file.fileno())
            write_text(folder / "progress.json", json.dumps(asdict(progress)))
            return time.monotonic()

        file.truncate(progress.tokens * dtype.itemsize)
        saved_at = save()
        try:
            for batch in _batches(pieces):
                tokens = _encode(batch, tokenizer, dtype)
                file.write(tokens.data)
                progress = Progress(
                    progress.tokens + len(tokens),
                    progress.pieces + len(batch),
                    _checksum(batch, progress.checksum),
                    False,
                    asdict(counts),
                )
                bar.set_postfix_str(f"{progress.tokens:,} tokens", refresh=False)
                bar.update(min(max(corpus.fraction_read(), progress.tokens / (max_tokens or np.inf)), 0.999) - bar.n)
                if progress.covers(max_tokens):
                    return
                if time.monotonic() - saved_at > SAVE_SECONDS:
                    saved_at = save()
            progress.finished, progress.counts = True, asdict(counts)
        finally:
            save()


def _choose_validation(folder: Path, source: Source, corpus: Corpus, separate: Corpus | None) -> Holdout:
    file = folder / "validation.json"
    if file.exists():
        saved = json.loads(file.read_bytes())
        return Holdout(saved["texts"], {bytes.fromhex(key): chars for key, chars in saved["kept_chars"].items()})
    counts = Counts()
    candidates = documents((separate or corpus).texts(), source.min_document_chars, counts)
    holdout = (take_first if separate else hold_out)(candidates, source.validation_chars)
    if not holdout.texts:
        raise UserError(
            f"{source.validation or source.path} has too little text to validate on ({counts.documents} documents, "
            f"{counts.empty} empty, {counts.short} under data.min_document_chars): add text, or check data.column"
        )
    kept_chars = {key.hex(): chars for key, chars in holdout.kept_chars.items()}
    write_text(file, json.dumps({"texts": holdout.texts, "kept_chars": kept_chars}))
    return holdout


def _checksum(pieces: Iterable[Piece], checksum: int) -> int:
    for text, _ in pieces:
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece[0])
        if size >= BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(pieces: list[Piece], tokenizer: Tokenizer, dtype: np.dtype) -> np.ndarray:
    separator, parts = np.array([tokenizer.separator_id], dtype), []
    for (_, starts_document), tokens in zip(pieces, tokenizer.encode_batch([text for text, _ in pieces]), strict=True):
        parts += [separator, tokens] if starts_document else [tokens]
    return np.concatenate(parts, dtype=dtype, casting="unsafe")
