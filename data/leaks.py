"""Taking the validation text, and every copy of it, out of the training text.

Texts are compared without their white space. A *passage* is `PASSAGE` characters of what is left. In a conversation,
passages are looked for in the replies alone, because no loss is taken on the rest.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, chain, pairwise

import numpy as np

from skimlm.data.conversation import Conversation, Span, scored_text
from skimlm.data.documents import Counts, Piece, batched

PASSAGE = 72  # about 90 characters of English, with their spaces
# Every passage holds a whole anchor that starts at a multiple of the stride, so only those are looked up at first.
ANCHOR = 56
STRIDE = 16
SPACE = b" "
BETWEEN_TEXTS = b"\xff"


@cache
def _byte_of_each_character() -> np.ndarray:
    """Characters beyond ASCII share bytes, which is harmless when dozens in a row must agree."""
    table = (128 + np.arange(0x110000) % 127).astype(np.uint8)
    table[:128] = np.arange(128)
    table[[code for code in range(0x3001) if chr(code).isspace()]] = ord(SPACE)
    return table


_ASCII_SPACES = bytes(code for code in range(128) if chr(code).isspace())


def _folded(text: str) -> np.ndarray:
    return _byte_of_each_character().take(np.frombuffer(text.encode("utf-32-le"), "<u4"))


def squeezed(text: str) -> bytes:
    """One byte for each character that is not white space."""
    return (text.encode() if text.isascii() else _folded(text).tobytes()).translate(None, _ASCII_SPACES)


def _hashes(text: bytes, starts: np.ndarray | slice, length: int) -> np.ndarray:
    """Of the `length` bytes from each start, taken eight at a time."""
    places = max(len(text) - length + 1, 0)
    hashes: np.ndarray = np.zeros(1, np.uint64)
    for offset in range(0, length, 8):
        words = np.ndarray(places, "<u8", text, offset if places else 0, strides=(1,))
        hashes = (hashes ^ words[starts]) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes


class _Runs:
    """Every run of `length` bytes in a text."""

    def __init__(self, text: bytes, length: int) -> None:
        self._length = length
        self._hashes = np.sort(_hashes(text, slice(None), length))
        # Most look-ups miss, and this table says so far sooner than a search.
        self._shift = np.uint64(64 - min(len(text).bit_length() + 4, 26))
        self._may_hold = np.zeros(1 << (64 - int(self._shift)), bool)
        self._may_hold[self._hashes >> self._shift] = True

    def found_in(self, text: bytes, starts: np.ndarray | slice) -> np.ndarray:
        """The indices, into `starts`, of those at which one of the runs begins."""
        hashes = _hashes(text, starts, self._length)
        likely = np.flatnonzero(self._may_hold.take((hashes >> self._shift).view(np.int64)))
        return likely[self._hashes.take(self._hashes.searchsorted(hashes[likely]), mode="clip") == hashes[likely]]


class LeakFilter:
    def __init__(self, validation_texts: list[str]) -> None:
        joined = BETWEEN_TEXTS.join(squeezed(scored_text(text)) for text in validation_texts)
        self._anchors = _Runs(joined, ANCHOR)
        self._passages = _Runs(joined, PASSAGE)
        self._short_documents = {
            "".join(text.split()) for text in validation_texts if len(squeezed(scored_text(text))) < PASSAGE
        }

    def clean(self, pieces: Iterable[Piece], counts: Counts) -> Iterator[Piece]:
        """What is left of each piece, in order."""
        starts_pending = counted = False
        for (text, starts_document), spans in self._with_leaks(pieces):
            if starts_document:
                starts_pending = True
                counted = False
            kept, removed = _without(text, spans) if spans else (text, 0)
            if removed:
                counts.removed_chars += removed
                counts.held_out += not counted
                counted = True
            if kept:
                yield Piece(kept, starts_pending)
                starts_pending = False

    def _with_leaks(self, pieces: Iterable[Piece]) -> Iterator[tuple[Piece, list[Span]]]:
        """A passage may run on from one piece into the next, so each batch is searched with its neighbours' ends."""
        batches = ((batch, [squeezed(scored_text(x.text)) for x in batch]) for batch in chain(batched(pieces), [[]]))
        before = b""
        for (batch, letters), (_, next_letters) in pairwise(batches):
            text = b"".join([before, *letters, b"".join(next_letters)[:PASSAGE]])
            leaked = self._leaked(text)
            edges = list(accumulate(map(len, letters), initial=len(before)))
            touched = np.diff(leaked.searchsorted(edges)).tolist()
            for piece, (begin, end), count in zip(batch, pairwise(edges), touched, strict=True):
                if end - begin < PASSAGE and "".join(piece.text.split()) in self._short_documents:
                    yield piece, [(0, len(piece.text))]
                elif count:
                    yield piece, _spans(scored_text(piece.text), leaked[leaked.searchsorted(begin) :][:count] - begin)
                else:
                    yield piece, []
            before = text[: edges[-1]][-PASSAGE:]

    def _leaked(self, text: bytes) -> np.ndarray:
        """The indices of the bytes that lie in a passage of the validation text."""
        anchors = STRIDE * self._anchors.found_in(text, slice(None, None, STRIDE))
        starts = (anchors[:, None] - np.arange(STRIDE)[::-1]).ravel()
        starts = starts[(starts >= 0) & (starts + PASSAGE <= len(text))]
        starts = starts[self._passages.found_in(text, starts)]
        lengths = np.minimum(np.diff(starts, append=len(text)), PASSAGE)  # up to where the next passage takes over
        return np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())


def _spans(text: str, letters: np.ndarray) -> list[Span]:
    """Where runs of these letters, which are counted without white space, lie in the text."""
    places = np.flatnonzero(_folded(text) != ord(SPACE))
    breaks = np.flatnonzero(np.diff(letters) > 1)
    firsts = places[letters[np.r_[0, breaks + 1]]]
    lasts = places[letters[np.r_[breaks, -1]]]
    return list(zip(firsts.tolist(), (lasts + 1).tolist(), strict=True))


def _without(text: str, spans: list[Span]) -> tuple[str, int]:
    """What is left, and how many characters went. Plain text is joined, and a reply stays whole but is not trained."""
    scored = scored_text(text)
    gaps = pairwise([(0, 0), *spans, (len(text), len(text))])
    kept = "".join(scored[end:begin] for (_, end), (begin, _) in gaps)
    if not kept.strip():
        return "", len(text)
    return Conversation(text.messages, spans) if isinstance(text, Conversation) else kept, len(scored) - len(kept)
