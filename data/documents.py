"""From texts to documents: the same pieces whatever format a text came in, and however large it is."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from skimlm.data.conversation import Conversation
from skimlm.data.formats import Text

PIECE_CHARS = 1 << 16
BATCH_CHARS = 1 << 20

Document = tuple[str, Iterator[str]]  # its first piece, and the rest

# Tokenizers split between two words anyway, so a cut there changes no token. A line's end is the next best.
_LAST_CUTS = re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\S)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    starts_document: bool


@dataclass
class Counts:
    documents: int = 0
    empty: int = 0
    short: int = 0
    held_out: int = 0  # whole or in part, copies included
    removed_chars: int = 0  # of those


def pieces_of(texts: Iterable[Text], min_chars: int, counts: Counts) -> Iterator[Piece]:
    for first, rest in documents(texts, min_chars, counts):
        yield Piece(first, True)
        for text in rest:
            yield Piece(text, False)


def first_pieces(pieces: Iterable[Piece], chars: float) -> Iterator[Piece]:
    """Until they reach this many characters."""
    for piece in pieces:
        yield piece
        if (chars := chars - len(piece.text)) <= 0:
            return


def batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    pieces = iter(pieces)
    while batch := list(first_pieces(pieces, BATCH_CHARS)):
        yield batch


def documents(texts: Iterable[Text], min_chars: int, counts: Counts) -> Iterator[Document]:
    for text in texts:
        counts.documents += 1
        if isinstance(text, Conversation):  # it is never cut or changed
            rest: Iterator[str] = iter([text] if text else [])
        elif isinstance(text, str):
            rest = _pieces([text.replace("\r\n", "\n").replace("\r", "\n")])  # as reading a file does
        else:
            rest = _pieces(text or [])
        head = []
        size = 0
        blank = True
        for piece in rest:
            head.append(piece)
            size = size + len(piece)
            blank = blank and piece.isspace()
            if size >= min_chars and not blank:
                yield head[0], chain(head[1:], rest)
                break
        else:
            counts.empty += blank
            counts.short += not blank


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    held = ""
    for part in parts:
        text = held + part
        start = 0
        while len(text) - start > PIECE_CHARS:
            end = start + PIECE_CHARS
            matches = (pattern.match(text, end - PIECE_CHARS // 8, end) for pattern in _LAST_CUTS)
            cut = next((match.end() for match in matches if match), end)
            yield text[start:cut]
            start = cut
        held = text[start:]
    if held:
        yield held
