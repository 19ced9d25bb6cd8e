"""From stored tokens to the rows of a batch."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from skimlm.data.tokenizer import Tokenizer

# The bits of a token's mark, in a store of conversations.
TRAINED = 1
ENDS_CONVERSATION = 2


class Row(NamedTuple):
    tokens: np.ndarray  # one more than the others, because the last is only a target
    weights: np.ndarray  # of each target
    boundaries: np.ndarray  # true where attention starts afresh


class TextRows:
    """Stretches of equal length, which run across documents."""

    def __init__(self, tokens: np.ndarray, seq_len: int, tokenizer: Tokenizer, mask_documents: bool) -> None:
        self.tokens = tokens
        self.seq_len = seq_len
        self._first_id = tokenizer.document_start[-1] if mask_documents else -1

    def count_within(self, tokens: int) -> int:
        """Of whole rows."""
        return (tokens - 1) // self.seq_len

    def __getitem__(self, index: int) -> Row:
        """A row that runs past the end repeats the last token, with no weight."""
        places = index * self.seq_len + np.arange(self.seq_len + 1)
        tokens = np.asarray(self.tokens[places.clip(max=len(self.tokens) - 1)], np.int64)
        return Row(tokens, (places[1:] < len(self.tokens)).astype(float), tokens[:-1] == self._first_id)

    def every_row(self) -> Iterator[Row]:
        """Every token after the first is a target exactly once."""
        return (self[index] for index in range(-(-(len(self.tokens) - 1) // self.seq_len)))


class ChatRows:
    """As many whole conversations as fit, then padding. One that is longer than a row loses its end."""

    def __init__(self, tokens: np.ndarray, marks: np.ndarray, seq_len: int, tokenizer: Tokenizer, whole: bool) -> None:
        """`whole` says that no more tokens can ever follow these."""
        self.tokens = tokens
        self.marks = marks
        self.seq_len = seq_len
        self._pad_id = tokenizer.separator_id
        self._whole = whole
        self.cut_conversations = 0
        chunks = range(0, len(marks), 1 << 24)
        ends = [np.flatnonzero(marks[at : at + (1 << 24)] & ENDS_CONVERSATION) + at + 1 for at in chunks]
        edges = np.unique(np.concatenate([[0, len(marks)], *ends]))  # a budget may end inside a conversation
        self._spans = np.array(list(self._pack(edges)), np.int64).reshape(-1, 2)

    def _pack(self, edges: np.ndarray) -> Iterator[tuple[int, int]]:
        first = 0
        while first + 1 < len(edges):
            begin = edges[first]
            first = max(int(edges.searchsorted(begin + self.seq_len + 1, "right")) - 1, first + 1)
            end = min(edges[first], begin + self.seq_len + 1)
            self.cut_conversations += end < edges[first]
            if (self.marks[begin + 1 : end] & TRAINED).any():
                yield begin, end

    def count_within(self, tokens: int) -> int:
        """Of the rows that a larger store would have too."""
        if self._whole and tokens == len(self.tokens):
            return len(self._spans)
        return int(self._spans[:, 0].searchsorted(tokens - self.seq_len - 1, "right"))

    def __getitem__(self, index: int) -> Row:
        begin, end = self._spans[index]
        padding = 0, self.seq_len + 1 - (end - begin)
        tokens = np.pad(self.tokens[begin:end].astype(np.int64), padding, constant_values=self._pad_id)
        marks = np.pad(self.marks[begin:end], padding)
        starts = np.append(False, marks[:-1] & ENDS_CONVERSATION > 0)
        return Row(tokens, ((marks & TRAINED > 0) & ~starts)[1:].astype(float), starts[:-1])

    def every_row(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self._spans)))
