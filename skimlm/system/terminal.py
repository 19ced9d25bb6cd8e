"""Text for people: progress, tables, commands to copy, and streamed generations."""

import csv
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm


class _Expendable:
    """A stream whose text goes nowhere once it can no longer be written: its terminal, pipe or disk is gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError:
            discard(self._stream)


def discard(stream: TextIO) -> None:
    """From now on, for the processes that this one starts too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def expendable_output() -> Iterator[None]:
    """For commands whose work matters more than what they print."""
    out: Any = _Expendable(sys.stdout or io.StringIO())
    errors: Any = _Expendable(sys.stderr or io.StringIO())
    with redirect_stdout(out), redirect_stderr(errors):
        try:
            yield
        finally:
            out.flush()  # or a failure at exit would change the exit code


def progress_bar(description: str, total: float, **options: Any) -> "tqdm[Any]":
    """Quick work shows none, and a log file gets a line now and then."""
    pause = 0.2 if sys.stderr.isatty() else 10
    options = {"bar_format": "{l_bar}{bar}| {elapsed}<{remaining}{postfix}", "leave": False, "delay": 1, **options}
    return tqdm(desc=description, total=total, mininterval=pause, maxinterval=60, dynamic_ncols=True, **options)


def printable(text: str) -> str:
    """A model can emit control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)


def size(count: float) -> str:
    """Of bytes: 1.5 GB."""
    unit, factor = next(((u, f) for u, f in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)) if count >= f), ("kB", 1e3))
    return f"{count / factor:,.{int(count < 100 * factor)}f} {unit}"


def duration(seconds: float) -> str:
    unit, factor = next(((u, f) for u, f in (("days", 86400), ("h", 3600), ("min", 60)) if seconds >= 2 * f), ("s", 1))
    return f"{seconds / factor:,.{int(seconds < 10 * factor)}f} {unit}"


def shown(value: object) -> str:
    """In a table's cell."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
    return "" if value is None else str(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def command_line(script: str, **settings: object) -> str:
    """A command in the form that this process was started in: installed, or from a checkout."""
    path = Path(__file__).parents[2] / ("train.py" if script == "train" else f"scripts/{script}.py")
    from_checkout = sys.argv[0].endswith(".py") and path.with_name("train.py").exists()
    program = (
        f"python {shlex.quote(min(str(path), os.path.relpath(path), key=len))}" if from_checkout else f"skimlm-{script}"
    )
    return " ".join([program, *(f"{key}={shlex.quote(str(value))}" for key, value in settings.items())])


def table(rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """Text columns are set left, and the numbers after them right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pad = [str.ljust if column < text_columns else str.rjust for column in range(len(widths))]
    return "\n".join("  ".join(map(lambda f, cell, width: f(cell, width), pad, row, widths)).rstrip() for row in cells)


class RowPrinter:
    """Streams a batch of generations one after another: a row waits until those above it have ended."""

    RULE = "-" * 40

    def __init__(
        self, prompts: Sequence[Sequence[int]], decode: Callable[[list[int]], str], follows: bool = False
    ) -> None:
        if follows:
            print(self.RULE)
        self.rows = [list(prompt) for prompt in prompts]
        self.decode = decode
        self._row = self._shown = 0
        self._context = 0  # how a token reads can depend on those before it, so decoding starts again from here

    def add(self, tokens: Sequence[int | None]) -> None:
        for row, token in zip(self.rows, tokens, strict=True):
            if token is not None:
                row.append(token)
        while self._row < len(self.rows) and tokens[self._row] is None:
            self._show(final=True)
            self._row += 1
            self._shown = self._context = 0
            print(f"\n{self.RULE}" if self._row < len(self.rows) else "", flush=True)
        if self._row < len(self.rows):
            self._show(final=False)

    def finish(self) -> None:
        self.add([None] * len(self.rows))

    def _show(self, final: bool) -> None:
        row = self.rows[self._row]
        start = self._context
        text = self.decode(row[start:])
        if final or not text.endswith("\ufffd"):  # otherwise a character may be half written
            print(printable(text[len(self.decode(row[start : self._shown])) :]), end="", flush=True)
            if self.decode(row[self._shown :]):  # after no text at all, a decoder would drop a leading space
                self._context = self._shown
            self._shown = len(row)


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    out = io.StringIO()
    writer = csv.DictWriter(out, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: f"'{v}" if isinstance(v, str) and re.match(r"[=+\-@\t\r]", v) else v for k, v in row.items()}
        )
    return out.getvalue()
