"""Bytes, or any transformers tokenizer, behind one small interface. Text never turns into a special token."""

import copy
import hashlib
import json
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skimlm.data.chat import ChatTemplate
from skimlm.errors import UserError, first_line

END_OF_TEXT = "<|endoftext|>"
ANCHOR = "\ue000"  # a character that no vocabulary joins to the next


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

    @abstractmethod
    def to_transformers(self) -> Any: ...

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
    def chat(self) -> ChatTemplate:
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
    vocab_size, separator_id = 257, 256

    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i < self.separator_id).decode(errors="replace")

    def prompt(self, text: str) -> list[int]:
        return [self.separator_id, *self.encode(text)]

    @property
    def files(self) -> dict[str, bytes]:
        return {}

    def to_transformers(self) -> Any:
        """The same ids: a byte-level BPE with no merges."""
        import tokenizers
        from transformers import PreTrainedTokenizerFast
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()} | {END_OF_TEXT: self.separator_id}
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = tokenizers.decoders.ByteLevel()
        special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT)
        return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


class TransformersTokenizer(Tokenizer):
    def __init__(self, name: str, trust_code: bool = False) -> None:
        from transformers import AutoTokenizer

        try:
            self.inner: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
        except (OSError, ValueError) as error:
            raise UserError(
                f"data.tokenizer={name} cannot be loaded ({first_line(error)}): use bytes, a hub name or a folder"
            ) from error
        candidates = self.inner.eos_token_id, self.inner.sep_token_id, self.inner.bos_token_id
        if all(token is None for token in candidates):
            raise UserError(f"data.tokenizer={name} has no end-of-text token: save it again with an eos_token")
        self.separator_id = next(token for token in candidates if token is not None)
        self.vocab_size = max(self.inner.get_vocab().values()) + 1
        self._files = self._save()
        marked, bare = self.inner.encode("a"), self.inner.encode("a", add_special_tokens=False)
        self._start_ids = tuple(marked[: marked.index(bare[0])]) if bare else ()
        # A copy, because the wrapper resets these options on its own at each call.
        self._own = copy.deepcopy(getattr(self.inner, "backend_tokenizer", None))
        if self._own is not None:
            self._own.no_truncation()
            self._own.no_padding()
            self._own.encode_special_tokens = True

    @property
    def start_ids(self) -> tuple[int, ...]:
        return self._start_ids

    @cached_property
    def _backend(self) -> Any:
        return None if self._own is None else _without_special_pieces(self._own)

    def _fast(self) -> Any:
        return self._backend

    @cached_property
    def _anchor(self) -> list[int]:
        """Its ids, if a text needs it in front to count as a continuation. They are dropped again."""
        anchor, plain, anchored = self._ids([ANCHOR, "a", f"{ANCHOR}a"])
        return anchor if anchored != anchor + plain and anchored[: len(anchor)] == anchor else []

    def _ids(self, texts: Sequence[str]) -> list[list[int]]:
        if self._own is not None:  # skips the offsets and masks that the wrapper would build
            return [row.ids for row in self._fast().encode_batch_fast(texts, add_special_tokens=False)]
        return [self.inner.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]

    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        anchored = continuing if any(continuing) and self._anchor else [False] * len(texts)
        rows = self._ids([ANCHOR * anchors + text for text, anchors in zip(texts, anchored, strict=True)])
        return [
            np.array(row[anchors and len(self._anchor) :], np.uint32)
            for row, anchors in zip(rows, anchored, strict=True)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        frame = self.framing_ids
        kept = [int(i) for i in ids if i not in frame and i < self.vocab_size]
        return self.inner.decode(kept, clean_up_tokenization_spaces=False)

    @cached_property
    def _chat(self) -> ChatTemplate:
        return ChatTemplate(self.inner, self._backend)

    @property
    def chat(self) -> ChatTemplate:
        return self._chat if self.inner.chat_template and self._own is not None else super().chat

    def count_spelled_specials(self, text: str) -> int:
        special = [token.content for token in self.inner.added_tokens_decoder.values() if token.special]
        return len(re.findall("|".join(map(re.escape, special)), text))

    @property
    def files(self) -> dict[str, bytes]:
        return self._files

    def to_transformers(self) -> Any:
        return self.inner

    def chat_frame(self) -> tuple[list[int], list[int]]:
        if not self.inner.chat_template:
            return super().chat_frame()
        text = self.inner.apply_chat_template(
            [{"role": "user", "content": "<message>"}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        # The template writes its own BOS, if the model wants one.
        before, after = (self.inner.encode(part, add_special_tokens=False) for part in text.split("<message>"))
        return before, after

    @cached_property
    def _rules(self) -> str:
        # The other files record how the tokenizer was loaded, which does not change its tokens.
        return (
            f"{self.separator_id} {sorted(self.inner.get_vocab().items()) if self._own is None else self._own.to_str()}"
        )

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self._rules} {self.start_ids} {self.inner.chat_template}".encode()).hexdigest()

    def _save(self) -> dict[str, bytes]:
        self.inner.init_kwargs.pop("token", None)
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def _without_special_pieces(backend: Any) -> Any:
    """A special token can also be an ordinary piece of a unigram vocabulary, or the result of a merge."""
    rules = json.loads(backend.to_str())
    model, added = rules["model"], [token for token in rules["added_tokens"] if token["special"]]
    special = {token["content"] for token in added if len(token["content"]) > 1}
    if model["type"] == "Unigram":
        unreachable = {name: f"\U0010fffd{index}" for index, name in enumerate(sorted(special))}
        model["vocab"] = [[unreachable.get(piece, piece), score] for piece, score in model["vocab"]]
        for token in added:
            token["content"] = unreachable.get(token["content"], token["content"])
    elif any(a + b in special for a, b in model.get("merges", [])):
        model["merges"] = [(a, b) for a, b in model["merges"] if a + b not in special]
    else:
        return backend
    backend = type(backend).from_str(json.dumps(rules))
    backend.encode_special_tokens = True
    return backend


def load_tokenizer(name: str, trust_code: bool = False) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else TransformersTokenizer(name, trust_code)


def from_files(files: dict[str, bytes], trust_code: bool = False) -> Tokenizer:
    if not files:
        return ByteTokenizer()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / Path(name).name).write_bytes(content)
        return TransformersTokenizer(folder, trust_code)
