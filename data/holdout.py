"""Choosing the validation text. It depends on the corpus alone: not on a token budget, a tokenizer or a seed."""

import heapq
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from skimlm.data.conversation import Conversation
from skimlm.data.documents import Piece
from skimlm.data.leaks import PASSAGE, squeezed

SHARE = 20  # at most one part in this many is held out, and this many times the wanted size is kept to choose from
EXCERPTS = 25  # long documents are cut so that at least about this many excerpts are drawn
LEAST_EXCERPT_CHARS = 4096
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Excerpt(NamedTuple):
    luck: int  # a hash of its text. The luckiest stay in the pool
    start: int  # characters before it in the corpus
    text: str
    starts_document: bool


def draw(pieces: Iterable[Piece], wanted_chars: int, share: int = SHARE) -> list[str]:
    """Short documents and excerpts of long ones, spread over all the pieces. Memory does not grow with them."""
    pool = _pool(pieces, wanted_chars)
    room = min(wanted_chars, sum(len(excerpt.text) for excerpt in pool) // share)
    # However many are taken in this order, they lie evenly over the corpus.
    order = sorted(range(len(pool)), key=lambda index: (index + 0.5) * GOLDEN_RATIO % 1)
    chosen = []
    left = room
    for excerpt in (pool[index] for index in order):
        if len(excerpt.text) > left:
            if left > room // 4:  # otherwise a little less text is better than a document cut short
                chosen.append(excerpt._replace(text=_start_of(excerpt.text, left)))
            break
        chosen.append(excerpt)
        left -= len(excerpt.text)

    texts = list[str]()
    end = None
    for excerpt in sorted(chosen, key=lambda excerpt: excerpt.start):
        continues = excerpt.start == end and not excerpt.starts_document
        texts.append(texts.pop() + excerpt.text if continues else excerpt.text)
        end = excerpt.start + len(excerpt.text)
    return texts


def _pool(pieces: Iterable[Piece], wanted_chars: int) -> list[Excerpt]:
    """A random sample in the corpus's order, without copies. It is all of a small corpus."""
    size = max(wanted_chars // EXCERPTS, LEAST_EXCERPT_CHARS)
    capacity = SHARE * max(wanted_chars, size)
    pool: list[Excerpt] = []
    members: set[int] = set()
    held = total = cutoff = 0
    for piece, starts_document in pieces:
        for text in _cut(piece, size):
            luck = zlib.crc32(text.encode()) * 0x9E3779B1 % 2**32  # a CRC alone is linear in the text
            # A copy of a short document can be found, but not one of a few words out of a long document.
            if luck >= cutoff and luck not in members and (starts_document or len(squeezed(text)) >= PASSAGE):
                heapq.heappush(pool, Excerpt(luck, total, text, starts_document))
                members.add(luck)
                held += len(text)
                while held - len(pool[0].text) >= capacity:
                    unlucky = heapq.heappop(pool)
                    members.remove(unlucky.luck)
                    held -= len(unlucky.text)
                    cutoff = unlucky.luck + 1
            total += len(text)
            starts_document = False
    return sorted(pool, key=lambda excerpt: excerpt.start)


def _cut(piece: str, size: int) -> Iterator[str]:
    """Into parts of about `size` characters, at the end of a line or a word. Up to twice that stays whole."""
    if len(piece) <= 2 * size or isinstance(piece, Conversation):
        yield piece
        return
    start = 0
    while len(piece) - start > 2 * size:
        span = start + size // 2, start + size
        end = piece.rfind("\n", *span) + 1 or max(piece.rfind(" ", *span), 0) or start + size
        yield piece[start:end]
        start = end
    yield piece[start:]


def _start_of(text: str, chars: int) -> str:
    """Never so little that a copy of it would go unnoticed."""
    if isinstance(text, Conversation):
        return text
    while chars < len(text) and len(squeezed(text[:chars])) < PASSAGE:
        chars += 8
    return text[:chars]
