"""All that is needed to open and continue what release 0.1.0 wrote.

A run that it began keeps its own tokens and validation text to the end. So this module holds that release's way of
finding and reading files, of tokenising and of holding text out, faults included.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from skimlm.conf import attention_settings
from skimlm.data import formats
from skimlm.data.config import DataConfig, Source
from skimlm.data.conversation import Conversation
from skimlm.data.documents import Counts, Document, Piece, documents
from skimlm.data.files import NOT_CONTENT, expand, is_saved_dataset, walk
from skimlm.data.mixture import EXCERPT_CHARS, Mixture, ValidationPart
from skimlm.data.sources import Corpus, Files, Hub, open_corpora
from skimlm.data.store import StorePlan, reading_settings, store_folder
from skimlm.data.tokenizer import ByteTokenizer, Tokenizer
from skimlm.errors import UserError
from skimlm.system.paths import write_text
from skimlm.system.run_files import is_run_output

RELEASED_DATA_RULES = 1
LATER_SETTINGS: dict[str, Any] = {  # which that release lacked
    "attention": {"selector_loss", "selector_queries"},
    "data": {"needles": {"key_weight", "tokens_per_fact"}},
    "trainer": {"callbacks", "loggers"},
    "logger": {"group"},
}
SHARE = 20  # one part in this many is held out, and the choice is made among this many times the wanted size
STRETCH = 4  # a whole document may be this many times the wanted size, if there are no smaller ones
POOL_LIMIT = 1 << 28  # characters read in search of enough documents to choose from


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """From format version 1."""
    return content | {"data_rules": RELEASED_DATA_RULES, "earlier_budgets": [], "origin": {}}


def keeping_no_selector_loss(saved: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Its NSA had no selector loss. Where `wanted` only names today's defaults for that, its runs go on without."""
    tiny, paper = (attention_settings("nsa", sizes) for sizes in ("tiny", "paper"))

    def as_saved(old: Any, new: Any) -> Any:
        if not (old and new) or old["_target_"] != tiny["_target_"] or "selector_loss" in old:
            return new
        unasked = [key for key in LATER_SETTINGS["attention"] if new.get(key) in (0, tiny[key], paper[key])]
        return {key: x for key, x in new.items() if key not in unasked}

    kept = dict(as_saved(saved, wanted))
    if len(saved.get("pattern", [])) == len(wanted.get("pattern", [])) > 0:
        kept["pattern"] = list(map(as_saved, saved["pattern"], wanted["pattern"]))
    return kept


class ReleasedTokenizer(Tokenizer):
    """It starts no text with a BOS, takes every piece of text for a start, and lets text reach a special piece."""

    def __init__(self, current: Any) -> None:
        self.current = current
        self.inner = current.inner
        self.vocab_size = current.vocab_size
        self.separator_id = current.separator_id

    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        return [np.array(ids, np.uint32) for ids in self.current.ids_from(self.current.own_backend, texts)]

    def decode(self, ids: Iterable[int]) -> str:
        return self.current.decode(ids)

    def prompt(self, text: str) -> list[int]:
        return [self.separator_id, *self.encode(text)]

    def chat_frame(self) -> tuple[list[int], list[int]]:
        return self.current.chat_frame()

    @property
    def files(self) -> dict[str, bytes]:
        return self.current.files

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.current.rules.encode()).hexdigest()


def released_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer if isinstance(tokenizer, ByteTokenizer | ReleasedTokenizer) else ReleasedTokenizer(tokenizer)


def current_tokenizer(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer.current if isinstance(tokenizer, ReleasedTokenizer) else tokenizer


class ReleasedMixture(Mixture):
    @cached_property
    def validation_parts(self) -> list[ValidationPart]:
        """One loss over all the sources' text."""
        return [self._validation_part(self.validation, None, self.validation_texts, 1.0)]

    @property
    def validation_excerpt(self) -> str:
        return "\n\n".join(self.validation_texts)[:EXCERPT_CHARS]


def plan_released_stores(config: DataConfig, tokenizer: Tokenizer, run: Path | None) -> list[StorePlan]:
    """They lie where the release put them, so one that is still there is used. `run` is the run's folder."""
    plans = []
    for source in config.sources(validation_by_weight=False):
        corpus, separate = _corpora(source, run)
        settings = reading_settings(source)
        folder = store_folder(1, settings, corpus.identity, separate and separate.identity, tokenizer.fingerprint)
        held = _Holdout(folder / "validation.json", source, corpus, separate)
        plans.append(StorePlan(source, corpus, tokenizer, folder, held.texts, held.training_pieces))
    return plans


def _corpora(source: Source, run: Path | None) -> tuple[Corpus, Corpus | None]:
    if source.source != "files":
        corpora = open_corpora(source)
        for corpus in corpora:
            if isinstance(corpus, Hub):
                corpus.identity = source.path, source.name, corpus.split
        return corpora
    held_out = _find_files([source.validation], source, "data.validation", run) if source.validation else []
    resolved = {file.resolve() for file in held_out}
    files = [file for file in _find_files(source.paths, source, "data.path", run) if file.resolve() not in resolved]
    return Files(source, files, [], _read_file), Files(source, held_out, [], _read_file) if held_out else None


def _find_files(patterns: list[str], source: Source, setting: str, run: Path | None) -> list[Path]:
    """Every split, and the files of earlier runs too."""
    files: dict[Path, None] = {}
    for pattern in patterns:
        root, matches = expand(pattern, setting)
        for match in matches:
            for file in walk(match, NOT_CONTENT) if match.is_dir() else [match]:
                known = formats.format_of(file) and file.suffix.lower() != ".xz"
                wanted = file == match or source.format or known or is_saved_dataset(file)
                if wanted and (file == root or not _written_since(file, root, run)):
                    files[file] = None
    return list(files)


def _written_since(file: Path, root: Path, run: Path | None) -> bool:
    """Whether this run wrote it, or one that began later. A run makes its lock first, and never touches it again."""
    folders = (folder for folder in file.parents if folder.is_relative_to(root))
    locks = [folder / ".lock" for folder in folders if is_run_output(file, folder) and (folder / ".lock").exists()]
    began = (run / ".lock").stat().st_mtime if run and (run / ".lock").exists() else 0
    return any(lock.stat().st_mtime >= began for lock in locks)


def _read_file(path: Path, raw: Any, source: Source) -> Iterator[formats.Text]:
    """A file with no known suffix was prose whatever it held, and a JSON object gave its text and not its records."""
    kind = source.format or (formats.format_of(path, project_files_as_text=False) or "text")
    texts = formats.read_file(path, raw, source.model_copy(update={"format": kind}), refuse_titled_records=False)
    return (None if isinstance(text, Conversation) else text for text in texts)


@dataclass
class _Holdout:
    file: Path
    source: Source
    corpus: Corpus
    separate: Corpus | None

    def texts(self) -> list[str]:
        return self._chosen()["texts"]

    def training_pieces(self, counts: Counts) -> Iterator[Piece]:
        kept_chars = self._chosen()["kept_chars"]  # by key: how much of a held-out document is left for training
        for first, rest in documents(self.corpus.texts(), self.source.min_document_chars, counts):
            left = kept_chars.get(_key(first))
            counts.held_out += left is not None
            for index, piece in enumerate(chain([first], rest)):
                if left is not None:
                    piece = piece[:left]
                    left -= len(piece)
                    if not piece:
                        break
                yield Piece(piece, index == 0)

    def _chosen(self) -> dict[str, Any]:
        if not self.file.exists():
            found = documents((self.separate or self.corpus).texts(), self.source.min_document_chars, Counts())
            texts, kept_chars = (_take_first if self.separate else _hold_out)(found, self.source.validation_chars)
            if not texts:
                raise UserError(f"{self.source.title} has lost its text: resume on the same text, or start a new run")
            write_text(self.file, json.dumps({"texts": texts, "kept_chars": kept_chars}))
        return json.loads(self.file.read_bytes())


@dataclass
class _Candidate:
    size: int
    end: str
    copies: int = 1


def _key(first_piece: str) -> str:
    return hashlib.blake2b(first_piece.encode(), digest_size=8).hexdigest()


def _hold_out(documents: Iterable[Document], wanted_chars: int) -> tuple[list[str], dict[str, int]]:
    """Whole documents, in the order of their hashes. If there are only a few large ones, the end of the largest."""
    pool = _first_documents(documents, wanted_chars)
    total = sum(candidate.size * candidate.copies for candidate in pool.values())
    target = min(wanted_chars, total // SHARE)
    taken = 0
    texts = list[str]()
    kept_chars = dict[str, int]()
    for limit in (target, min(STRETCH * wanted_chars, total // 5)):
        for key, candidate in sorted(pool.items()):
            cost = candidate.size * candidate.copies
            if key not in kept_chars and taken + cost <= limit and taken < target:
                texts.append(candidate.end)
                kept_chars[key] = 0
                taken = taken + cost
        if 2 * taken >= target:
            return texts, kept_chars
    key, largest = max((item for item in pool.items() if item[0] not in kept_chars), key=lambda item: item[1].size)
    if size := min(target - taken, largest.size // 5):
        texts.append(largest.end[-size:])
        kept_chars[key] = largest.size - size
    return texts, kept_chars


def _first_documents(documents: Iterable[Document], wanted_chars: int) -> dict[str, _Candidate]:
    pool: dict[str, _Candidate] = {}
    total = 0
    for count, (first, rest) in enumerate(documents, 1):
        end = deque([first])
        end_size = len(first)
        size = len(first)
        for piece in rest:
            end.append(piece)
            end_size = end_size + len(piece)
            size = size + len(piece)
            while end_size - len(end[0]) >= STRETCH * wanted_chars:
                end_size -= len(end.popleft())
        pool.setdefault(_key(first), _Candidate(size, "".join(end), 0)).copies += 1
        total += size
        if total >= SHARE * wanted_chars and (count >= SHARE or total >= POOL_LIMIT):
            break
    return pool


def _take_first(documents: Iterable[Document], wanted_chars: int) -> tuple[list[str], dict[str, int]]:
    """The start of a source that is meant for validation. Copies of its documents leave the training text."""
    texts = []
    kept_chars = {}
    for first, rest in documents:
        pieces = []
        for piece in chain([first], rest):
            pieces.append(piece[:wanted_chars])
            wanted_chars -= len(pieces[-1])
            if not wanted_chars:
                break
        texts.append("".join(pieces))
        kept_chars[_key(first)] = 0
        if not wanted_chars:
            break
    return texts, kept_chars
