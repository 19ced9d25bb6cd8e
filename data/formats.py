"""Reading one file. Each reader yields a *text* for each document: a string, a stream of them, or None if empty.

`datasets` retypes cells (`007`, `NA`, dates), ignores brackets in names and hides the line of an error, so only
its own folders go through it.
"""

import csv
import io
import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa

from skimlm.data.config import Format, Source
from skimlm.errors import UserError, first_line

Text = str | Iterator[str] | None

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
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


def format_of(path: Path) -> Format | None:
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    return FORMATS.get(inner.suffix.lower())


def read_file(path: Path, raw: pa.NativeFile, source: Source) -> Iterator[Text]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    kind = source.format or format_of(path) or "text"
    stream = pa.input_stream(raw, compression=compression)
    if kind in ("parquet", "arrow"):
        return _explained(path, source, _read_arrow(path, stream, kind, source.column))
    file = io.TextIOWrapper(stream, "utf-8-sig" if source.encoding == "utf-8" else source.encoding)
    if kind == "text":
        return iter([_explained(path, source, _without_nuls(path, iter(lambda: file.read(1 << 20), "")))])
    readers = {"json": _read_json, "jsonl": _read_json_lines, "csv": _read_csv}
    return _explained(path, source, readers[kind](path, _without_nuls(path, file), source))


def _explained(path: Path, source: Source, items: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from items
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {source.encoding} text ({getattr(error, 'reason', error)}): "
            "set data.encoding to its encoding, such as cp1252 or utf-16"
        ) from error
    except (OSError, pa.ArrowException) as error:
        raise UserError(
            f"{path} is damaged, cut short or misnamed ({first_line(error)}): copy it again, or set data.format"
        ) from error


def _without_nuls(path: Path, parts: Iterable[str] | TextIO) -> Iterator[str]:
    for part in parts:
        if "\0" in part:
            raise UserError(f"{path} holds NUL bytes, so it is binary or UTF-16: leave it out, or set data.encoding")
        yield part


def find_column(names: Iterable[str], column: str, where: object) -> str | None:
    """The name that is `column`, ignoring case and spaces unless that makes it ambiguous."""
    alike = [name for name in names if name.strip().casefold() == column.casefold()]
    exact = [name for name in alike if name == column]
    if len(exact or alike) > 1:
        raise UserError(f"{where} has several columns named {alike}: rename one, or give the exact data.column")
    return next(iter(exact or alike), None)


def require_column(names: list[str], column: str, where: object) -> str:
    if (found := find_column(names, column, where)) is None:
        raise UserError(f"{where} has no column {column!r}, only {str(names)[:200]}: name its text with data.column")
    return found


def checked_text(value: Any, where: object, place: str) -> str | None:
    if value is not None and not isinstance(value, str):
        raise UserError(f"{where}, {place}, holds a {type(value).__name__} instead of text: set data.column")
    return value


def _read_json_lines(path: Path, lines: Iterator[str], source: Source) -> Iterator[Text]:
    numbered = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    return _read_records(path, ((f"line {n}", _parse(path, line.rstrip(), n)) for n, line in numbered), source.column)


def _read_json(path: Path, lines: Iterator[str], source: Source) -> Iterator[Text]:
    head = []
    for line in lines:
        head.append(line)
        if sum(bool(line.strip()) for line in head) == 2:
            try:
                _JSON.decode("".join(head[:-1]))
            except ValueError:
                break
            # More after a whole value: JSON Lines, as `datasets` and pandas write under this suffix.
            yield from _read_json_lines(path, chain(head, lines), source)
            return
    if text := "".join(chain(head, lines)).rstrip():
        records = _json_records(path, _parse(path, text, 1), source.column)
        yield from _read_records(path, ((f"record {n}", x) for n, x in enumerate(records, 1)), source.column)


def _json_records(path: Path, value: Any, column: str) -> list[Any]:
    """The records of a list, of an object of columns, or of an object that wraps one list."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if (key := find_column(value, column, path)) is not None:
        cells = value[key]
        return list(cells.values()) if isinstance(cells, dict) else cells if isinstance(cells, list) else [cells]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    if value and all(isinstance(item, dict) for item in value.values()):
        return list(value.values())
    lists = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    return lists[0] if len(lists) == 1 else [value]


def _parse(path: Path, text: str, line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {line + error.lineno - 1}, is not JSON ({error.msg}): mend or remove it"
        ) from None


def _read_records(path: Path, records: Iterator[tuple[str, Any]], column: str) -> Iterator[Text]:
    """A record that lacks the column is empty, as long as some record has it."""
    names: dict[str, None] = {}
    for count, (place, value) in enumerate(records, 1):
        if isinstance(value, dict):
            key = column if column in value else find_column(value, column, path)
            if column not in names:
                names.update(dict.fromkeys(value if key is None else [column]))
            value = None if key is None else value[key]
        if count == RECORDS_BEFORE_GIVING_UP and names:
            require_column(list(names), column, path)
        if (text := checked_text(value, path, place)) and not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise UserError(f"{path}, {place}, escapes half of a character: mend or remove it") from None
        yield text
    if names:
        require_column(list(names), column, path)


def _find_header(path: Path, lines: Iterator[str], column: str) -> tuple[int, str, list[str]] | None:
    """Its index, its delimiter and its names. Blank rows, a title or Excel's `sep=;` may stand above it."""
    first, titles_only = None, dict.fromkeys(",;\t|", True)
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
    index = header.index(require_column(header, source.column, path))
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


def _read_arrow(path: Path, stream: pa.NativeFile, kind: Format, column: str) -> Iterator[Text]:
    import pyarrow.parquet

    file = stream if stream.seekable() else pa.BufferReader(stream.read())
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
    for row, value in enumerate(chain.from_iterable(batch[name].to_pylist() for batch in batches), 1):
        yield checked_text(value, path, f"row {row}")
