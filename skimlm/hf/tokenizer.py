"""Any transformers tokenizer, behind our small interface."""

import copy
import hashlib
import json
import re
import tempfile
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from skimlm.data.tokenizer import Chat, Tokenizer
from skimlm.errors import UserError, first_line
from skimlm.hf.chat import ChatTemplate

END_OF_TEXT = "<|endoftext|>"
ANCHOR = "\ue000"  # a character that no vocabulary joins to the next


class TransformersTokenizer(Tokenizer):
    def __init__(self, name: str, trust_code: bool = False) -> None:
        try:
            self.inner: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_code)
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
        marked = self.inner.encode("a")
        bare = self.inner.encode("a", add_special_tokens=False)
        self._start_ids = tuple(marked[: marked.index(bare[0])]) if bare else ()
        # A copy, because the wrapper resets these options on its own at each call.
        self.own_backend = copy.deepcopy(getattr(self.inner, "backend_tokenizer", None))
        if self.own_backend is not None:
            self.own_backend.no_truncation()
            self.own_backend.no_padding()
            self.own_backend.encode_special_tokens = True

    @property
    def start_ids(self) -> tuple[int, ...]:
        return self._start_ids

    @cached_property
    def _backend(self) -> Any:
        return None if self.own_backend is None else _without_special_pieces(self.own_backend)

    @cached_property
    def _anchor(self) -> list[int]:
        """Its ids, if a text needs it in front to count as a continuation. They are dropped again."""
        anchor, plain, anchored = self.ids_from(self._backend, [ANCHOR, "a", f"{ANCHOR}a"])
        return anchor if anchored != anchor + plain and anchored[: len(anchor)] == anchor else []

    def ids_from(self, backend: Any, texts: Sequence[str]) -> list[list[int]]:
        if backend is not None:  # skips the offsets and masks that the wrapper would build
            return [row.ids for row in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return [self.inner.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]

    def encode_batch(self, texts: Sequence[str], continuing: Sequence[bool] = ()) -> list[np.ndarray]:
        anchored = continuing if any(continuing) and self._anchor else [False] * len(texts)
        rows = self.ids_from(
            self._backend, [ANCHOR * anchors + text for text, anchors in zip(texts, anchored, strict=True)]
        )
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
    def chat(self) -> Chat:
        return self._chat if self.inner.chat_template and self.own_backend is not None else super().chat

    def count_spelled_specials(self, text: str) -> int:
        special = [token.content for token in self.inner.added_tokens_decoder.values() if token.special]
        return len(re.findall("|".join(map(re.escape, special)), text))

    @property
    def files(self) -> dict[str, bytes]:
        return self._files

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
    def rules(self) -> str:
        # The other files record how the tokenizer was loaded, which does not change its tokens.
        rules = sorted(self.inner.get_vocab().items()) if self.own_backend is None else self.own_backend.to_str()
        return f"{self.separator_id} {rules}"

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.rules} {self.start_ids} {self.inner.chat_template}".encode()).hexdigest()

    def _save(self) -> dict[str, bytes]:
        self.inner.init_kwargs.pop("token", None)
        with tempfile.TemporaryDirectory() as folder:
            self.inner.save_pretrained(folder)
            return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir()) if file.is_file()}


def _without_special_pieces(backend: Any) -> Any:
    """A special token can also be an ordinary piece of a unigram vocabulary, or the result of a merge."""
    rules = json.loads(backend.to_str())
    model = rules["model"]
    added = [token for token in rules["added_tokens"] if token["special"]]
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


def transformers_twin(tokenizer: Tokenizer) -> Any:
    """Their own, or for bytes a byte-level BPE with no merges and the same ids."""
    if hasattr(tokenizer, "inner"):
        return tokenizer.inner
    vocabulary = {symbol: byte for byte, symbol in bytes_to_unicode().items()} | {END_OF_TEXT: tokenizer.separator_id}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = dict.fromkeys(("bos_token", "eos_token", "pad_token"), END_OF_TEXT)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
