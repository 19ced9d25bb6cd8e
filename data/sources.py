"""Where texts come from: files, the hub, or Python's standard library."""

import glob
import math
import os
import sysconfig
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from skimlm.data.config import Source
from skimlm.data.documents import Counts, documents
from skimlm.data.formats import Text, checked_text, format_of, read_file, require_column
from skimlm.data.holdout import take_first
from skimlm.errors import UserError, first_line

NOT_CONTENT = {"__pycache__", "__MACOSX"}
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

    def fraction_read(self) -> float: ...


def open_corpus(source: Source, validation: bool = False) -> Corpus:
    """`source.validation` is a split on the hub, and a path for files."""
    if source.source == "hub":
        return Hub(source, str(source.validation) if validation else source.split)
    if source.source == "stdlib":
        root = Path(sysconfig.get_path("stdlib"))
        files = [file for file in _walk(root, NOT_STDLIB) if file.suffix == ".py" and "_sysconfigdata" not in file.name]
        return Files(source, files, [])
    patterns = source.validation if validation else source.path
    setting = "data.validation" if validation else "data.path"
    files, notes = find_files([patterns] if isinstance(patterns, str) else patterns or [], source, setting)
    if source.validation and not validation:
        held_out = {file.resolve() for file in find_files([source.validation], source, "data.validation")[0]}
        files = [file for file in files if file.resolve() not in held_out]
    return Files(source, files, notes)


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
    files = Files(source, *find_files([str(source.path)], source, setting))
    return "\n\n".join(take_first(documents(files.texts(), 0, Counts()), most_chars).texts)


def find_files(patterns: list[str], source: Source, setting: str) -> tuple[list[Path], list[str]]:
    """A name that exists is taken as it is, so brackets in it are not a pattern."""
    files: dict[Path, None] = {}
    skipped: Counter[str] = Counter()
    for pattern in patterns:
        root = next(folder for folder in (Path(pattern), *Path(pattern).parents) if folder.exists())
        rest = os.path.relpath(pattern, root)
        matches = (
            [root]
            if root == Path(pattern)
            else sorted(root / name for name in glob.glob(rest, root_dir=root, recursive=True))
        )
        if not matches:
            raise UserError(f"{setting}={pattern} matches no file: check its spelling")
        for match in matches:
            for file in _walk(match, NOT_CONTENT) if match.is_dir() else [match]:
                if file == match or source.format or format_of(file) or _is_saved_dataset(file):
                    files[file] = None
                else:
                    skipped[file.suffix] += 1
    kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common())
    notes = [f"skipped files of unknown kinds ({kinds}): a pattern or data.format=text reads them"] if skipped else []
    if not files:
        raise UserError(f"{setting}={','.join(patterns)} holds no text files" + "".join(f"; {note}" for note in notes))
    return list(files), notes


def _is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or all(
        (path / n).is_file() for n in ("state.json", "dataset_info.json")
    )


def _walk(folder: Path, ignored: set[str]) -> Iterator[Path]:
    """Files, and folders that `save_to_disk` wrote, in name order. Hidden ones are not content."""
    if _is_saved_dataset(folder):
        yield folder
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or entry.name in ignored:
            continue
        if entry.is_file() or not entry.exists():  # a broken link is reported when it is read
            yield entry
        elif entry.is_dir() and not folder.resolve().is_relative_to(
            entry.resolve()
        ):  # a link to a parent would never end
            yield from _walk(entry, ignored)


class Files:
    def __init__(self, source: Source, files: list[Path], notes: list[str]) -> None:
        self.source, self.files, self.notes = source, files, notes
        stats = {file: [x.stat() for x in (sorted(file.rglob("*")) if file.is_dir() else [file])] for file in files}
        # Tools restore a file's modification time, but nothing can restore its change time.
        self.identity: object = [(str(f), [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats[f]]) for f in files]
        self._sizes = [sum(stat.st_size for stat in stats[file]) for file in files]
        self.size: float = sum(self._sizes)
        self._finished_bytes, self._raw = 0, pa.BufferReader(b"")

    def texts(self) -> Iterator[Text]:
        self._finished_bytes = 0
        for file, size in zip(self.files, self._sizes, strict=True):
            if file.is_dir():
                yield from self._saved_dataset(file)
            else:
                with pa.OSFile(str(file)) as self._raw:
                    texts = read_file(file, self._raw, self.source)
                    yield next(texts, None)  # a file with no rows, as a failed export leaves, counts as one empty
                    yield from texts
            self._finished_bytes += size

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
        self.source, self.split, self.notes = source, split, list[str]()
        self.identity: object = source.path, source.name, split
        self.size = math.inf

    def texts(self) -> Iterator[Text]:
        import datasets

        path, name = self.source.path, self.source.name
        try:
            dataset = datasets.load_dataset(path, name, split=self.split, streaming=True)
            yield from _dataset_texts(dataset, self.source.column, path)
        except UserError:
            raise
        except Exception as error:  # the hub's client, its HTTP library and Arrow each raise their own kinds
            raise UserError(
                f"data.path={path} cannot be read from the hub ({first_line(error)}): {_remedy(error)}"
            ) from error

    def fraction_read(self) -> float:
        return 0.0


def _remedy(error: Exception) -> str:
    message = str(error).lower()
    for clue, remedy in (
        ("gated", "accept its terms on the hub, then run `hf auth login`"),
        ("doesn't exist", "check its spelling, and run `hf auth login` if it is private"),
        ("config name is missing", f"set data.name; {' '.join(str(error).splitlines()[1:2])}"),
        ("builderconfig", "set data.name to one of those"),
        ("bad split", "set data.split or data.validation to one of those"),
    ):
        if clue in message:
            return remedy
    return "check the connection and run the command again, which keeps the tokens already stored"


def _dataset_texts(dataset: Any, column: str, where: object) -> Iterator[Text]:
    name = require_column(dataset.column_names or list(next(iter(dataset), {})), column, where)
    for number, batch in enumerate(dataset.select_columns([name]).iter(256)):
        for row, value in enumerate(batch[name], 256 * number + 1):
            yield checked_text(value, where, f"row {row}")
