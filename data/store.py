"""The token store: a source tokenised once, into a file that is memory-mapped for training.

A store's folder holds `train.bin`, `validation.json` and `progress.json`. One of conversations also has
`marks.bin`, a byte for each token. Only the tokens that `progress.json` counts are real, so a build can stop at any
moment, and a later one continues it or extends it to a larger budget.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from skimlm.data import holdout
from skimlm.data.config import DataConfig, Source
from skimlm.data.conversation import Conversation
from skimlm.data.documents import Counts, Piece, batched, pieces_of
from skimlm.data.leaks import LeakFilter
from skimlm.data.rows import ENDS_CONVERSATION, TRAINED
from skimlm.data.sources import Corpus, open_corpora
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.system.paths import cache_folder, check_cache, taking_turns, write_text
from skimlm.system.terminal import counted, progress_bar

STORE_VERSION = 2
SAVE_SECONDS = 5.0
CHARS_PER_SPECIAL = 1000  # text that spells special tokens more often than this is probably a rendered chat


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
class StorePlan:
    """Where a source's store lies and what goes into it. Making one reads no text."""

    source: Source
    corpus: Corpus
    tokenizer: Tokenizer
    folder: Path
    validation_texts: Callable[[], list[str]]  # it leaves them in `validation.json`
    training_pieces: Callable[[Counts], Iterator[Piece]]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("<u2" if self.tokenizer.vocab_size <= 1 << 16 else "<u4")

    def progress(self) -> Progress:
        """A store that has lost a file, or the end of one, starts again."""
        try:
            progress = Progress(**json.loads((self.folder / "progress.json").read_bytes()))
            whole = (self.folder / "train.bin").stat().st_size >= progress.tokens * self.dtype.itemsize
        except (FileNotFoundError, NotADirectoryError):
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
    whole: bool  # it has all of its source's text
    train_marks: np.ndarray | None  # of conversations
    validation_marks: np.ndarray | None

    def describe(self) -> str:
        counts = self.counts
        short = f", {counts.short:,} too short" if counts.short else ""
        removed = f"{counts.removed_chars:,} characters of " if counts.removed_chars else ""
        return "; ".join([
            f"{len(self.train):,} training and {len(self.validation):,} validation tokens",
            f"{counted(counts.documents, 'document')} read ({counts.empty:,} empty{short})",
            f"{removed}{counted(counts.held_out, 'document')} removed as validation text or copies of it",
            *self.notes,
        ])  # fmt: skip


def store_folder(*identity: object) -> Path:
    return cache_folder() / "stores" / hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:20]


def reading_settings(source: Source) -> dict[str, object]:
    """Without the paths, for which the files themselves stand."""
    return source.model_dump(include=set(Source.model_fields) - {"path", "validation"})


def plan_stores(config: DataConfig, tokenizer: Tokenizer) -> list[StorePlan]:
    """No store holds any source's validation text, so each depends on all the sources."""
    sources = config.sources()
    corpora = [open_corpora(source) for source in sources]
    identities = [
        (reading_settings(source), corpus.identity, separate and separate.identity)
        for source, (corpus, separate) in zip(sources, corpora, strict=True)
    ]

    def training_pieces(source: Source, corpus: Corpus, counts: Counts) -> Iterator[Piece]:
        leaks = LeakFilter([text for plan in plans for text in plan.validation_texts()])
        return leaks.clean(pieces_of(corpus.texts(), source.min_document_chars, counts), counts)

    plans = []
    for index, (source, (corpus, separate)) in enumerate(zip(sources, corpora, strict=True)):
        folder = store_folder(STORE_VERSION, identities, index, tokenizer.fingerprint)
        validation = partial(_validation_texts, folder / "validation.json", source, corpus, separate)
        plans.append(StorePlan(source, corpus, tokenizer, folder, validation, partial(training_pieces, source, corpus)))
    return plans


def _validation_texts(file: Path, source: Source, corpus: Corpus, separate: Corpus | None) -> list[str]:
    if file.exists():
        return [
            text if isinstance(text, str) else Conversation(text) for text in json.loads(file.read_bytes())["texts"]
        ]
    counts = Counts()
    drawn_from = separate or corpus
    with progress_bar("choosing validation text", 1) as bar:

        def pieces() -> Iterator[Piece]:
            for batch in batched(drawn_from.survey(holdout.SHARE * source.validation_chars, counts)):
                bar.update(drawn_from.fraction_read() - bar.n)
                yield from batch

        texts = holdout.draw(pieces(), source.validation_chars, 1 if separate else holdout.SHARE)
    if not texts:
        raise UserError(
            f"{source.validation or source.title} has too little text to validate on "
            f"({counted(counts.documents, 'document')}, {counts.empty} empty, "
            f"{counts.short} under data.min_document_chars): add text, or check data.column"
        )
    write_text(file, json.dumps({"texts": [getattr(text, "messages", text) for text in texts]}))
    return texts


def open_store(plan: StorePlan, max_tokens: int | None) -> Store:
    """The first `max_tokens` of a source's training text, or all of it. Builds whatever is missing."""
    folder = plan.folder
    dtype = plan.dtype
    if not plan.progress().covers(max_tokens):
        check_cache(folder.parent)
        with taking_turns(folder.with_suffix(".lock"), f"building {folder}"):
            _build(plan, max_tokens)
    progress = plan.progress()
    texts = plan.validation_texts()
    count = min(progress.tokens, max_tokens or progress.tokens)
    train = np.memmap(folder / "train.bin", dtype, "r", shape=count) if count else np.empty(0, dtype)
    chats = isinstance(texts[0], Conversation)
    validation, validation_marks = _encode([Piece(text, True) for text in texts], plan, chats)
    notes = list(plan.corpus.notes)
    if not chats and CHARS_PER_SPECIAL * sum(map(plan.tokenizer.count_spelled_specials, texts)) > sum(map(len, texts)):
        notes.append(
            "it is FULL OF SPECIAL TOKENS, which are trained as plain characters: if these are chats, give them as "
            "a `messages` column of role and content, and they go through the chat template"
        )
    return Store(
        folder=folder,
        train=train,
        validation=validation,
        validation_texts=texts,
        counts=Counts(**progress.counts),
        notes=notes,
        whole=progress.finished and count == progress.tokens,
        train_marks=np.memmap(folder / "marks.bin", np.uint8, "r", shape=count) if chats and count else None,
        validation_marks=validation_marks if chats else None,
    )


def _build(plan: StorePlan, max_tokens: int | None) -> None:
    folder = plan.folder
    corpus = plan.corpus
    dtype = plan.dtype
    progress = plan.progress()
    counts = Counts()
    if progress.covers(max_tokens):
        return
    chats = isinstance(plan.validation_texts()[0], Conversation)
    pieces = plan.training_pieces(counts)
    if _checksum(islice(pieces, progress.pieces), 0) != progress.checksum:
        raise UserError(
            f"{plan.source.title} has changed since part of it was tokenised: delete {folder} to start again"
        )

    with (
        (folder / "train.bin").open("ab") as file,
        (folder / "marks.bin").open("ab") as marks_file,
        progress_bar("tokenising", 1) as bar,
    ):

        def save() -> float:
            for written in (file, marks_file):
                written.flush()
                os.fsync(written.fileno())
            write_text(folder / "progress.json", json.dumps(asdict(progress)))
            return time.monotonic()

        file.truncate(progress.tokens * dtype.itemsize)
        marks_file.truncate(progress.tokens * chats)
        saved_at = save()
        try:
            for batch in batched(pieces):
                tokens, marks = _encode(batch, plan, chats)
                file.write(tokens.data)
                marks_file.write(marks.data)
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
            progress.finished = True
            progress.counts = asdict(counts)
        finally:
            save()


def _checksum(pieces: Iterable[Piece], checksum: int) -> int:
    for text, _ in pieces:
        checksum = zlib.crc32(text.encode(), checksum)
    return checksum


def _encode(pieces: list[Piece], plan: StorePlan, chats: bool) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and for conversations their marks."""
    tokenizer = plan.tokenizer
    texts = [piece.text for piece in pieces]
    conversations = [text for text in texts if isinstance(text, Conversation)]
    if len(conversations) != chats * len(texts):
        raise UserError(f"{plan.source.title} has both conversations and plain text: give each its entry in data.mix")
    parts = []
    marks = [np.empty(0, np.uint8)]
    if chats:
        for tokens, trained in tokenizer.chat.encode_batch(conversations):
            parts.append(tokens)
            marks.append(trained * np.uint8(TRAINED))
            marks[-1][-1] |= ENDS_CONVERSATION
    else:
        start = np.array(tokenizer.document_start, plan.dtype)
        encoded = tokenizer.encode_batch(texts, [not piece.starts_document for piece in pieces])
        for piece, tokens in zip(pieces, encoded, strict=True):
            parts += [start, tokens] if piece.starts_document else [tokens]
    return np.concatenate(parts, dtype=plan.dtype, casting="unsafe"), np.concatenate(marks)
