"""Bytes, or any transformers tokenizer, behind one small interface. Text never turns into a special token."""

import copy
import hashlib
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from skimlm.errors import UserError, first_line

END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    vocab_size: int
    separator_id: int  # comes before every document, so it also ends the previous one

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str: ...

    @property
    @abstractmethod
    def files(self) -> dict[str, bytes]:
        """What a checkpoint must hold for `from_files` to rebuild this tokenizer."""

    @abstractmethod
    def to_transformers(self) -> Any: ...

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0].tolist()

    def chat_frame(self) -> tuple[list[int], list[int]]:
        """The ids that go before a user's message, and between it and the reply."""
        return [], []

    @property
    def fingerprint(self) -> str:
        return "bytes"

    def __len__(self) -> int:
        return self.vocab_size


class ByteTokenizer(Tokenizer):
    vocab_size, separator_id = 257, 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return bytes(int(i) for i in ids if i != self.separator_id).decode(errors="replace")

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
        # A copy, because the wrapper resets these options on its own at each call.
        self._fast = copy.deepcopy(getattr(self.inner, "backend_tokenizer", None))
        if self._fast is not None:
            self._fast.no_truncation()
            self._fast.no_padding()
            self._fast.encode_special_tokens = True

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if self._fast is not None:  # skips the offsets and masks that the wrapper would build
            rows = [row.ids for row in self._fast.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            rows = [self.inner.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]
        return [np.array(row, np.uint32) for row in rows]

    def decode(self, ids: Iterable[int]) -> str:
        kept = [int(i) for i in ids if i != self.separator_id]
        return self.inner.decode(kept, clean_up_tokenization_spaces=False)

    @property
    def files(self) -> dict[str, bytes]:
        return self._files

    def to_transformers(self) -> Any:
        return self.inner

    def chat_frame(self) -> tuple[list[int], list[int]]:
        if not self.inner.chat_template:
            marked, bos = self.inner.encode("a"), self.inner.bos_token_id
            return [bos] if marked[0] == bos else [], []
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
    def fingerprint(self) -> str:
        # The other files record how the tokenizer was loaded, which does not change its tokens.
        rules = self._fast.to_str() if self._fast is not None else sorted(self.inner.get_vocab().items())
        return hashlib.sha256(f"{self.separator_id} {rules}".encode()).hexdigest()

    def _save(self) -> dict[str, bytes]:
        self.inner.init_kwargs.pop("token", None)
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def load_tokenizer(name: str, trust_code: bool = False) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else TransformersTokenizer(name, trust_code)


def from_files(files: dict[str, bytes], trust_code: bool = False) -> Tokenizer:
    if not files:
        return ByteTokenizer()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / Path(name).name).write_bytes(content)
        return TransformersTokenizer(folder, trust_code)
