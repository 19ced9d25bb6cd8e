"""Reading one file. Each reader yields a *text* for each document: a string, a stream of them, or None if empty.
A conversation is a kind of string.

`datasets` retypes cells (`007`, `NA`, dates), ignores brackets in names and hides the line of an error, so only
its own folders go through it.
"""

import codecs
import csv
import io
import json
import lzma
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from skimlm.data.config import Format, Source
from skimlm.data.conversation import Conversation
from skimlm.errors import UserError, first_line
from skimlm.settings import flatten

Text = str | Iterator[str] | None

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz"}
ARCHIVES = {".zip", ".tar", ".tgz", ".7z", ".rar"}
# JSON that configures a source tree, and holds no records.
PROJECT_FILES = re.compile(
    r"(package(-lock)?|[tj]sconfig(\..+)?|composer|deno|bower|renovate|vcpkg|CMakePresets)\.json"
)
UTF16_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
TEXT_SUFFIXES = """
    txt text md markdown mdx rst tex bib org adoc log srt html htm xml css scss py pyi pyx c h cc cpp cxx hpp cu cuh cs
    java kt scala go rs js jsx mjs ts tsx vue rb php pl lua r jl m swift dart zig hs ml ex exs erl clj lisp el f90 v sv
    asm s sql sh bash zsh ps1 bat cmake mk yaml yml toml ini cfg conf proto lean raw tokens
"""
FORMATS: dict[str, Format] = {
    **{f".{suffix}": "text" for suffix in TEXT_SUFFIXES.split()},
    **{"": "text", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".jsonlines": "jsonl"},
    **{".csv": "csv", ".tsv": "csv", ".tab": "csv", ".parquet": "parquet", ".pq": "parquet"},
    **{".arrow": "arrow", ".feather": "arrow", ".ipc": "arrow"},
}
LINES_ABOVE_HEADER = 10
RECORDS_BEFORE_GIVING_UP = 10_000  # on finding the text column

# Numbers stay as they were written, and pandas' NaN is a missing text.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


def _inner_suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: Path, project_files_as_text: bool = True) -> Format | None:
    return "text" if project_files_as_text and PROJECT_FILES.fullmatch(path.name) else FORMATS.get(_inner_suffix(path))


def is_archive(path: Path) -> bool:
    return _inner_suffix(path) in ARCHIVES


def is_binary(path: Path, source: Source) -> bool:
    """As git tells: by a NUL near its start. A `.txt` or a table with one is damaged instead, and must be refused."""
    as_text = (source.format or format_of(path) or "text") == "text" and not source.encoding.startswith(
        ("utf-16", "utf-32")
    )
    if not as_text or path.suffix.lower() in (".txt", ".md", *COMPRESSIONS):
        return is_archive(path)
    with path.open("rb") as file:
        start = file.read(8000)
    return b"\0" in start and not start.startswith(UTF16_MARKS)


def read_file(path: Path, raw: pa.NativeFile, source: Source, refuse_titled_records: bool = True) -> Iterator[Text]:
    if is_archive(path):
        raise UserError(f"{path} is an archive: unpack it, and name the folder")
    compression = COMPRESSIONS.get(path.suffix.lower())
    kind = source.format or format_of(path) or "text"
    stream = lzma.open(raw) if compression == "xz" else pa.input_stream(raw, compression=compression)  # noqa: SIM115
    match kind:
        case "text":
            return iter([_explained(path, source, _read_prose(path, stream, source))])
        case "json":
            texts = _read_json(path, _lines(path, stream, source), source.column, refuse_titled_records)
        case "jsonl":
            texts = _read_json_lines(path, _lines(path, stream, source), source.column)
        case "csv":
            texts = _read_csv(path, _lines(path, stream, source), source)
        case "parquet" | "arrow":
            texts = _read_arrow(path, stream, kind, source.column)
    return _explained(path, source, texts)


def _decoded(stream: Any, encoding: str) -> TextIO:
    buffered = io.BufferedReader(stream)
    if encoding == "utf-8":  # the default, which a byte order mark overrules
        encoding = "utf-16" if buffered.peek(2).startswith(UTF16_MARKS) else "utf-8-sig"
    return io.TextIOWrapper(buffered, encoding)


def _lines(path: Path, stream: Any, source: Source) -> Iterator[str]:
    yield from _without_nuls(path, _decoded(stream, source.encoding))


def _read_prose(path: Path, stream: Any, source: Source) -> Iterator[str]:
    file = _decoded(stream, source.encoding)
    start = file.read(1 << 20)
    says_its_format = source.format or (_inner_suffix(path) and format_of(path))
    if not says_its_format and re.match(r'\s*\{ *"[^"\n]*" *:', start):
        raise UserError(
            f"{path} starts like JSON Lines, but its name does not say so: set data.format to jsonl or text"
        )
    yield from _without_nuls(path, chain([start], iter(lambda: file.read(1 << 20), "")))


def _explained(path: Path, source: Source, items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {source.encoding} text ({getattr(error, 'reason', error)}): save it as {source.encoding}, "
            "or leave it out. Only if every file has another encoding, set data.encoding to that, such as cp1252"
        ) from error
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is damaged, cut short or misnamed ({first_line(error)}): copy it again, or set data.format"
        ) from error


def _without_nuls(path: Path, parts: Iterable[str] | TextIO) -> Iterator[str]:
    for part in parts:
        if "\0" in part:
            raise UserError(f"{path} holds NUL bytes, so it is binary or UTF-16: leave it out, or set data.encoding")
        yield part


def find_column(names: Collection[str], column: str, where: object) -> str | None:
    """The name that is `column`, ignoring case and spaces unless that makes it ambiguous.

    Where there is no `text`, `messages` stands in for it.
    """
    alike = [name for name in names if name.strip().casefold() == column.casefold()]
    exact = [name for name in alike if name == column]
    if len(exact or alike) > 1:
        raise UserError(f"{where} has several columns named {alike}: rename one, or give the exact data.column")
    if not alike and column == "text":
        return find_column(names, "messages", where)
    return next(iter(exact or alike), None)


def require_column(names: list[str], column: str, where: object) -> str:
    """The name that is `column`, or that holds it as `doc` holds `doc.text`."""
    if (found := find_column(names, column, where) or find_column(names, column.partition(".")[0], where)) is None:
        raise _no_column(names, column, where)
    return found


def _no_column(names: list[str], column: str, where: object) -> UserError:
    return UserError(
        f"{where} has no column {column!r}, only {str(names)[:200]}: "
        "name its text with data.column, or read whole files with data.format=text"
    )


def column_texts(where: object, name: str, values: Iterable[Any], column: str) -> Iterator[Text]:
    """The texts in the values of a table's column, which `require_column` has named."""
    return _read_records(where, ((f"row {n}", {name: value}) for n, value in enumerate(values, 1)), column)


def _read_json_lines(path: Path, lines: Iterator[str], column: str) -> Iterator[Text]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return _read_records(path, ((f"line {n}", _parse(path, line.rstrip(), n)) for n, line in numbered), column)


def _read_json(path: Path, lines: Iterator[str], column: str, refuse_titled_records: bool) -> Iterator[Text]:
    head = []
    for line in lines:
        head.append(line)
        if sum(bool(line.strip()) for line in head) == 2:
            try:
                _JSON.decode("".join(head[:-1]))
            except ValueError:
                break
            # More after a whole value: JSON Lines, as `datasets` and pandas write under this suffix.
            yield from _read_json_lines(path, chain(head, lines), column)
            return
    if text := "".join(chain(head, lines)).rstrip():
        value = _parse(path, text, 1)
        outer, _, inner = column.partition(".")
        if inner and outer in _record_lists(value):
            value = value[outer]
            column = inner
        elif refuse_titled_records:
            _refuse_titled_records(path, value, column)
        records = _json_records(path, value, column)
        yield from _read_records(path, ((f"record {n}", x) for n, x in enumerate(records, 1)), column)


def _record_lists(value: Any) -> dict[str, list[Any]]:
    items = value.items() if isinstance(value, dict) else ()
    return {key: item for key, item in items if isinstance(item, list) and item and isinstance(item[0], dict)}


def _refuse_titled_records(path: Path, value: Any, column: str) -> None:
    """Its own text may be a title, or a document that has comments."""
    for key, records in _record_lists(value).items():
        if (own := find_column(value, column, path)) not in (None, key) and find_column(records[0], column, path):
            raise UserError(
                f"{path} has a {own!r} of its own, and one in each record of {key!r}: "
                f"set data.column={key}.{column} for the records, or save the text that you mean as JSON Lines"
            )


def _json_records(path: Path, value: Any, column: str) -> list[Any]:
    """The records of a list, of an object of columns, or of an object that wraps one list."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if (key := find_column(value, column, path)) is not None:
        cells = value[key]
        if isinstance(cells, list) and cells and isinstance(cells[0], dict) and "role" in cells[0]:
            return [value]  # one conversation
        return list(cells.values()) if isinstance(cells, dict) else cells if isinstance(cells, list) else [cells]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    if column in flatten(value):
        return [value]
    if value and all(isinstance(item, dict) for item in value.values()):
        return list(value.values())
    lists = list(_record_lists(value).values())
    return lists[0] if len(lists) == 1 else [value]


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}, is not JSON ({error.msg}): mend or remove it"
        ) from None


def _read_records(path: object, records: Iterator[tuple[str, Any]], column: str) -> Iterator[Text]:
    """A record that lacks the column is empty, as long as some record has it."""
    names: dict[str, None] = {}
    for count, (place, value) in enumerate(records, 1):
        if isinstance(value, dict):
            if column not in value:
                value = flatten(value)
            key = column if column in value else find_column(value, column, path)
            if column not in names:
                names.update(dict.fromkeys(value if key is None else [column]))
            value = None if key is None else value[key]
        if count == RECORDS_BEFORE_GIVING_UP and names and column not in names:
            raise _no_column(list(names), column, path)
        if isinstance(value, list):
            value = Conversation.read(value, f"{path}, {place},")
        if value is not None and not isinstance(value, str):
            inside = f", as in data.column={column}.{next(iter(value), 'text')}" if isinstance(value, dict) else ""
            raise UserError(f"{path}, {place}, holds a {type(value).__name__} instead of text: set data.column{inside}")
        if value and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise UserError(f"{path}, {place}, escapes half of a character: mend or remove it") from None
        yield value
    if names and column not in names:
        raise _no_column(list(names), column, path)


def _find_header(path: Path, lines: Iterator[str], column: str) -> tuple[int, str, list[str]] | None:
    """Its index, its delimiter and its names. Blank rows, a title or Excel's `sep=;` may stand above it."""
    first = None
    titles_only = dict.fromkeys(",;\t|", True)
    for index, line in zip(range(LINES_ABOVE_HEADER + 1), lines, strict=False):
        if not line.strip(',;|\t\n "'):
            continue
        readings = [
            (index, mark, next(csv.reader([line], delimiter=mark)))
            for mark, possible in titles_only.items()
            if possible
        ]
        readings.sort(key=lambda reading: -len(reading[2]))
        for _, mark, cells in readings:
            if (first is None or len(cells) > 1) and find_column(cells, column, path):
                return index, mark, cells
            # A title fills one cell. Below anything wider, a cell that reads "text" is data.
            titles_only[mark] = sum(bool(cell.strip()) for cell in cells) == 1
        first = first or readings[0]
    return first


def _read_csv(path: Path, lines: Iterator[str], source: Source) -> Iterator[Text]:
    csv.field_size_limit(sys.maxsize)
    if (found := _find_header(path, lines, source.column)) is None:
        return
    skipped, delimiter, header = found
    name = find_column(header, source.column, path)
    if name is None or name.strip().casefold() != source.column.casefold():  # a cell cannot hold messages
        raise _no_column(header, source.column, path)
    index = header.index(name)
    rows = csv.reader(
        lines,
        delimiter=delimiter if len(header) > 1 else "\0",  # a lone column does not show what its writer would quote
        quoting=csv.QUOTE_MINIMAL if source.quoted else csv.QUOTE_NONE,
        strict=True,
    )
    line = skipped + 2
    try:
        for row in rows:
            if any(map(str.strip, row)) and (len(row) < len(header) or any(row[len(header) :])):
                raise csv.Error(f"{len(row)} fields under a header of {len(header)}")
            yield row[index] if index < len(row) else None
            line = skipped + 2 + rows.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}, is not a valid row ({error}): mend it, or set data.quoted=false if no cell is quoted"
        ) from None


def _read_arrow(path: Path, stream: Any, kind: Format, column: str) -> Iterator[Text]:
    import pyarrow.parquet

    file = stream if isinstance(stream, pa.NativeFile) and stream.seekable() else pa.BufferReader(stream.read())
    magic = file.read(6)
    file.seek(0)
    if kind == "parquet":
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        name = require_column(table.schema_arrow.names, column, path)
        batches = table.iter_batches(256, columns=[name], use_threads=False)
    elif magic == b"ARROW1":
        table = pa.ipc.open_file(file)
        name = require_column(table.schema.names, column, path)
        batches = map(table.get_batch, range(table.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
        name = require_column(batches.schema.names, column, path)
    yield from column_texts(path, name, chain.from_iterable(batch[name].to_pylist() for batch in batches), column)
