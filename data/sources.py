"""Where texts come from: files, the hub, or Python's standard library."""

import math
import os
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from skimlm.data.config import Source
from skimlm.data.documents import Counts, Piece, first_pieces, pieces_of
from skimlm.data.files import NOT_CONTENT, find_files, walk
from skimlm.data.formats import Text, column_texts, read_file, require_column
from skimlm.errors import UserError, first_line

SURVEYED_SHARDS = 16
# Some builds of Python leave these out, or generate them.
NOT_STDLIB = {
    "site-packages",
    "dist-packages",
    "test",
    "tests",
    "idlelib",
    "lib2to3",
    "tkinter",
    "turtledemo",
    "encodings",
}


class Corpus(Protocol):
    identity: object  # changes when the texts may have
    size: float  # bytes on disk; infinite for a stream
    notes: list[str]  # on what was left out

    def texts(self) -> Iterator[Text]: ...

    def survey(self, chars: int, counts: Counts) -> Iterator[Piece]:
        """Text that is typical of it: all of it, or if that would be a download, about `chars` characters."""

    def fraction_read(self) -> float: ...


def open_corpora(source: Source) -> tuple[Corpus, Corpus | None]:
    """The training text, and the validation text if the source has one of its own."""
    if source.source == "hub":
        return Hub(source, source.split), Hub(source, source.validation) if source.validation else None
    if source.source == "stdlib":
        root = Path(sysconfig.get_path("stdlib"))
        files = [file for file in walk(root, NOT_STDLIB) if file.suffix == ".py" and "_sysconfigdata" not in file.name]
        return Files(source, files, []), None
    found = find_files(source.paths, source, "data.path", source.split)
    held_out = found.validation
    if source.validation:
        held_out = find_files([source.validation], source, "data.validation", "validation").files
    elif held_out:
        found.notes.append("its validation split gives the validation text")
    resolved = {file.resolve() for file in held_out}
    training = [file for file in found.files if not resolved or file.resolve() not in resolved]
    return Files(source, training, found.notes), Files(source, held_out, []) if held_out else None


def builtin_prose() -> str:
    """Half a megabyte of English that needs no network: Python's language reference."""
    from pydoc_data.topics import topics

    return "\n\n".join(dict.fromkeys(topics.values()))


def read_text(pattern: str, setting: str, most_chars: int = 1 << 23) -> str:
    """The start of some files' documents, as one text."""
    source = Source(
        source="files", path=pattern, name=None, split="train", column="text", format=None, encoding="utf-8",
        quoted=True, min_document_chars=0, validation=None, validation_chars=most_chars,
    )  # fmt: skip
    files = Files(source, find_files(source.paths, source, setting, source.split).files, [])
    pieces = first_pieces(pieces_of(files.texts(), 0, Counts()), most_chars)
    return "".join("\n\n" * piece.starts_document + piece.text for piece in pieces)[2:][:most_chars]


def _stamps(files: list[Path]) -> list[tuple[str, list[tuple[int, int, int]]]]:
    """Sizes and times. Tools restore a file's modification time, but nothing can restore its change time."""
    stats = {file: [x.stat() for x in (sorted(file.rglob("*")) if file.is_dir() else [file])] for file in files}
    return [(str(file), [(x.st_size, x.st_mtime_ns, x.st_ctime_ns) for x in stats[file]]) for file in files]


class Files:
    def __init__(
        self,
        source: Source,
        files: list[Path],
        notes: list[str],
        read: Callable[[Path, pa.NativeFile, Source], Iterator[Text]] = read_file,
    ) -> None:
        self.source = source
        self.files = files
        self.notes = notes
        self._read = read
        stamps = _stamps(files)
        self.identity: object = stamps
        self._sizes = [sum(size for size, _, _ in stats) for _, stats in stamps]
        self.size: float = sum(self._sizes)
        self._finished_bytes = 0
        self._raw = pa.BufferReader(b"")

    def texts(self) -> Iterator[Text]:
        self._finished_bytes = 0
        for file, size in zip(self.files, self._sizes, strict=True):
            if file.is_dir():
                yield from self._saved_dataset(file)
            else:
                with pa.OSFile(os.fsencode(file)) as self._raw:
                    texts = self._read(file, self._raw, self.source)
                    yield next(texts, None)  # a file with no rows, as a failed export leaves, counts as one empty
                    yield from texts
            self._finished_bytes += size

    def survey(self, chars: int, counts: Counts) -> Iterator[Piece]:
        return pieces_of(self.texts(), self.source.min_document_chars, counts)

    def fraction_read(self) -> float:
        return (self._finished_bytes + (0 if self._raw.closed else self._raw.tell())) / max(self.size, 1)

    def _saved_dataset(self, folder: Path) -> Iterator[Text]:
        import datasets

        if (folder / "dataset_dict.json").is_file():
            if not (folder / self.source.split).is_dir():
                splits = sorted(entry.name for entry in folder.iterdir() if entry.is_dir())
                raise UserError(f"{folder} has no split {self.source.split!r}, only {splits}: set data.split")
            folder = folder / self.source.split
        try:
            dataset = datasets.load_from_disk(str(folder))
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} is damaged or cut short ({first_line(error)}): copy it again") from error
        return _dataset_texts(dataset.with_format(None), self.source.column, folder)


class Hub:
    def __init__(self, source: Source, split: str) -> None:
        self.source = source
        self.split = split
        self.notes = list[str]()
        local = Path(str(source.path))
        stamps = _stamps(list(walk(local, NOT_CONTENT))) if local.is_dir() else None
        self.identity: object = source.path, source.name, split, stamps
        self.size = math.inf

    def texts(self) -> Iterator[Text]:
        with self._stream() as dataset:
            yield from _dataset_texts(dataset, self.source.column, self.source.path)

    def survey(self, chars: int, counts: Counts) -> Iterator[Piece]:
        """The starts of shards that lie evenly over the data set."""
        with self._stream() as dataset:
            shards = min(dataset.num_shards, SURVEYED_SHARDS)
            for index in range(shards):
                texts = _dataset_texts(dataset.shard(shards, index), self.source.column, self.source.path)
                yield from first_pieces(pieces_of(texts, self.source.min_document_chars, counts), chars / shards)

    @contextmanager
    def _stream(self) -> Iterator[Any]:
        import datasets

        path = self.source.path
        try:
            yield self._split_of(self._splits())
        except UserError:
            raise
        except Exception as error:  # the hub's client, its HTTP library and Arrow each raise their own kinds
            remedy = "check the connection and run the command again, which keeps the tokens already stored"
            if isinstance(error, datasets.exceptions.DatasetNotFoundError):
                remedy = "check its spelling. If it is private or gated, get access and run `hf auth login`"
            raise UserError(f"data.path={path} cannot be read from the hub ({first_line(error)}): {remedy}") from error

    def _splits(self) -> Any:
        import datasets

        path = self.source.path
        name = self.source.name
        try:
            return datasets.load_dataset(path, name, streaming=True)
        except ValueError:
            if name not in (names := datasets.get_dataset_config_names(path)) and (name or len(names) > 1):
                raise UserError(f"{path} has the configs {str(names)[:300]}: set data.name to one of them") from None
            raise

    def _split_of(self, splits: Any) -> Any:
        if self.split not in splits:
            raise UserError(
                f"{self.source.path} has no split {self.split!r}, only {list(splits)}: "
                "set data.split or data.validation to one of them"
            )
        return splits[self.split]

    def fraction_read(self) -> float:
        return 0.0


def _dataset_texts(dataset: Any, column: str, where: object) -> Iterator[Text]:
    name = require_column(dataset.column_names or list(next(iter(dataset), {})), column, where)
    values = (value for batch in dataset.select_columns([name]).iter(256) for value in batch[name])
    yield from column_texts(where, name, values, column)
