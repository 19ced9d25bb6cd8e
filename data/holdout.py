"""Choosing the validation text. It depends on the corpus alone: not on a token budget, a tokenizer or a seed."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from skimlm.data.documents import Counts, Document

SHARE = 20  # one part in this many is held out, and the choice is made among this many times the wanted size
STRETCH = 4  # a whole document may be this many times the wanted size, if there are no smaller ones
POOL_LIMIT = 1 << 28  # characters read in search of enough documents to choose from


@dataclass
class Holdout:
    texts: list[str]
    kept_chars: dict[bytes, int]  # by key: how much of a held-out document, or of a copy, is left for training

    def training_pieces(self, documents: Iterable[Document], counts: Counts) -> Iterator[tuple[str, bool]]:
        """Each piece, and whether it starts a document."""
        for first, rest in documents:
            left = self.kept_chars.get(_key(first))
            counts.held_out += left is not None
            for index, piece in enumerate(chain([first], rest)):
                if left is not None:
                    piece, left = piece[:left], max(left - len(piece), 0)
                    if not piece:
                        break
                yield piece, index == 0


@dataclass
class _Candidate:
    size: int
    end: str
    copies: int = 1


def _key(first_piece: str) -> bytes:
    return hashlib.blake2b(first_piece.encode(), digest_size=8).digest()


def hold_out(documents: Iterable[Document], wanted_chars: int) -> Holdout:
    """Whole documents, in the order of their hashes. If there are only a few large ones, the end of the largest."""
    pool = _first_documents(documents, wanted_chars)
    total = sum(candidate.size * candidate.copies for candidate in pool.values())
    target, holdout, taken = min(wanted_chars, total // SHARE), Holdout([], {}), 0
    for limit in (target, min(STRETCH * wanted_chars, total // 5)):
        for key, candidate in sorted(pool.items()):
            cost = candidate.size * candidate.copies
            if key not in holdout.kept_chars and taken + cost <= limit and taken < target:
                holdout.texts.append(candidate.end)
                holdout.kept_chars[key], taken = 0, taken + cost
        if 2 * taken >= target:
            return holdout
    key, largest = max(
        (item for item in pool.items() if item[0] not in holdout.kept_chars), key=lambda item: item[1].size
    )
    if size := min(target - taken, largest.size // 5):
        holdout.texts.append(largest.end[-size:])
        holdout.kept_chars[key] = largest.size - size
    return holdout


def _first_documents(documents: Iterable[Document], wanted_chars: int) -> dict[bytes, _Candidate]:
    pool: dict[bytes, _Candidate] = {}
    total = 0
    for count, (first, rest) in enumerate(documents, 1):
        end, end_size, size = deque([first]), len(first), len(first)
        for piece in rest:
            end.append(piece)
            end_size, size = end_size + len(piece), size + len(piece)
            while end_size - len(end[0]) >= STRETCH * wanted_chars:
                end_size -= len(end.popleft())
        pool.setdefault(_key(first), _Candidate(size, "".join(end), 0)).copies += 1
        total += size
        if total >= SHARE * wanted_chars and (count >= SHARE or total >= POOL_LIMIT):
            break
    return pool


def take_first(documents: Iterable[Document], wanted_chars: int) -> Holdout:
    """The start of a source that is meant for validation. Copies of its documents leave the training text."""
    holdout = Holdout([], {})
    for first, rest in documents:
        pieces = []
        for piece in chain([first], rest):
            pieces.append(piece[:wanted_chars])
            wanted_chars -= len(pieces[-1])
            if not wanted_chars:
                break
        holdout.texts.append("".join(pieces))
        holdout.kept_chars[_key(first)] = 0
        if not wanted_chars:
            break
    return holdout
