"""What a tokenizer must do, and the one for bytes. Text never turns into a special token."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from skimlm.data.conversation import Conversation, Message
from skimlm.errors import UserError


class Chat(Protocol):
    def prompt(self, messages: list[Message]) -> list[int]:
        """Up to where the assistant's reply begins."""

    def encode_batch(self, conversations: Sequence[Conversation]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each one's ids, and which of them are trained on: the replies, and the token that ends each."""


class Tokenizer(ABC):
    vocab_size: int
    separator_id: int  # comes before every document, so it also ends the previous one
    model_stop_ids: frozenset[int] = frozenset()  # a pretrained model's own

    @abstractmethod
    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        """A text that is `continuing` another gains no space in front, as it would under Llama 2's tokenizer."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Without the framing ids, or the spare ones of a padded vocabulary."""

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a checkpoint must hold for `from_files` to rebuild this tokenizer."""

    def encode(self, text: str, continuing: bool = False) -> list[int]:
        return self.encode_batch([text], [continuing])[0].tolist()

    def prompt(self, text: str) -> list[int]:
        """The ids from which a model continues this text."""
        return [*self.start_ids, *self.encode(text)] or [self.separator_id]

    @property
    def start_ids(self) -> tuple[int, ...]:
        """What the tokenizer itself puts before a text, such as a BOS."""
        return ()

    @property
    def document_start(self) -> list[int]:
        """The ids that stand before each document in training."""
        return list(dict.fromkeys([self.separator_id, *self.start_ids]))

    @property
    def stop_ids(self) -> frozenset[int]:
        return self.model_stop_ids | {self.separator_id}

    @property
    def framing_ids(self) -> frozenset[int]:
        """Those that start or end a text, and are no part of it."""
        return self.stop_ids | set(self.start_ids)

    @property
    def chat(self) -> Chat:
        raise UserError("conversations need a tokenizer with a chat template, such as an instruct model's")

    def keeps(self, texts: Sequence[str]) -> bool:
        """Whether they come back from their tokens, but for white space at their ends."""
        decoded = map(self.decode, self.encode_batch(texts))
        return all(before.strip() == after.strip() for before, after in zip(texts, decoded, strict=True))

    def count_spelled_specials(self, text: str) -> int:
        return 0

    def chat_frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before a user's message, and between it and the reply."""
        return list(self.start_ids), []

    @property
    def fingerprint(self) -> str:
        return "bytes"

    def __len__(self) -> int:
        return self.vocab_size


class ByteTokenizer(Tokenizer):
    vocab_size = 257
    separator_id = 256

    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.separator_id).decode(errors="replace")

    def prompt(self, text: str) -> list[int]:
        return [self.separator_id, *self.encode(text)]

    @property
    def files(self) -> dict[str, bytes]:
        return {}
