"""Conversations as tokens, through a tokenizer's own chat template."""

import copy
import re
import secrets
from collections.abc import Sequence
from datetime import date
from typing import Any

import numpy as np
import tokenizers
from jinja2 import TemplateError

from skimlm.data.conversation import Conversation, Message, Span
from skimlm.errors import UserError, first_line

TRAINING_DATE = date(2025, 1, 1)  # for templates that write today's, which would change a run's tokens overnight
# Marks around a reply. Unicode keeps these two characters for a program's own use.
OPEN = "\U0010fffe"
CLOSE = "\U0010ffff"
# A template may trim a reply, or drop its reasoning, so a mark goes wherever the part that it keeps may begin.
_REPLY_STARTS = re.compile(r"^\s*(<think>\s*)?|</think>\s*")


class ChatTemplate:
    """Only the template can write a special token. One that a message spells stays text."""

    def __init__(self, inner: Any, backend: Any) -> None:
        """`backend` takes special tokens for text. Its copy learns a secret name for each, which the template uses."""
        self._inner = inner
        self._backend = copy.deepcopy(backend)
        self._secret = f"q{secrets.token_hex(6)}"
        self._backend.encode_special_tokens = True  # which a copy forgets
        special = {index: token for index, token in inner.added_tokens_decoder.items() if token.special}
        self._names = {token.content: f"{self._secret}x{index}x" for index, token in special.items()}
        self._backend.add_tokens([
            tokenizers.AddedToken(self._names[x.content], lstrip=x.lstrip, rstrip=x.rstrip, normalized=x.normalized)
            for x in special.values()
        ])  # fmt: skip
        self._real_ids = np.arange(max(self._backend.get_vocab().values()) + 1, dtype=np.uint32)
        for index, token in special.items():
            self._real_ids[self._backend.token_to_id(self._names[token.content])] = index
        self._special = re.compile("|".join(map(re.escape, sorted(self._names, key=len, reverse=True))))
        self._end_of_turn = re.compile(rf"\s*{self._secret}x\d+x|\s*")

    def prompt(self, messages: list[Message]) -> list[int]:
        text = self._render(messages, add_generation_prompt=True)
        return self._real_ids[self._backend.encode(text, add_special_tokens=False).ids].tolist()

    def encode_batch(self, conversations: Sequence[Conversation]) -> list[tuple[np.ndarray, np.ndarray]]:
        rendered = [self._with_spans(conversation) for conversation in conversations]
        encodings = self._backend.encode_batch([text for text, _ in rendered], add_special_tokens=False)
        results = []
        for encoding, (text, spans) in zip(encodings, rendered, strict=True):
            in_span = np.zeros(len(text) + 1, bool)
            for begin, end in spans:
                in_span[begin:end] = True
            last_characters = np.array([end - 1 for _, end in encoding.offsets], int)
            results.append((self._real_ids[encoding.ids], in_span[last_characters]))
        return results

    def _with_spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """A second rendering, with marks around the replies, shows where they lie in the first."""
        text = self._render(conversation.messages, strftime_now=TRAINING_DATE.strftime)
        marked = self._render(_with_marks(conversation), strftime_now=TRAINING_DATE.strftime)
        spans = []
        begin = None
        for count, mark in enumerate(re.finditer(f"[{OPEN}{CLOSE}]", marked)):
            place = mark.start() - count
            if mark[0] == OPEN and begin is None:
                begin = place
            elif mark[0] == CLOSE and begin is not None:
                ending = self._end_of_turn.match(text, place)
                spans.append((begin, ending.end() if ending else place))
                begin = None
        if marked.replace(OPEN, "").replace(CLOSE, "") != text or not spans:
            raise UserError(
                f"the chat template rewrites the reply {conversation.replies[:40]!r}, so it cannot be found"
            )
        return text, spans

    def _render(self, messages: list[Message], **options: Any) -> str:
        # A mark inside a message's spelling of a special token hides it until the template's own have been renamed.
        hider = f"{self._secret}h"
        hidden = [
            {key: self._special.sub(lambda x: x[0][0] + hider + x[0][1:], text) for key, text in message.items()}
            for message in messages
        ]
        try:
            text = self._inner.apply_chat_template(hidden, tokenize=False, **options)
        except TemplateError as error:
            raise UserError(
                f"the chat template refuses the conversation that starts with {messages[0]['content'][:40]!r} "
                f"({first_line(error)}): mend or remove it"
            ) from error
        return self._special.sub(lambda x: self._names[x[0]], text).replace(hider, "")


def _with_marks(conversation: Conversation) -> list[Message]:
    messages = []
    offset = 0
    for message in conversation.messages:
        content = message["content"]
        if message["role"] == "assistant":
            end = len(content.rstrip())
            untrained = [(max(a - offset, 0), min(b - offset, end)) for a, b in conversation.untrained]
            untrained = [(a, b) for a, b in untrained if a < b]
            starts = [min(match.end(), end) for match in _REPLY_STARTS.finditer(content)]
            starts = [place for place in starts if not any(a < place < b for a, b in untrained)]
            marks = [(place, OPEN) for place in (*starts, *(b for _, b in untrained))]
            marks += [(place, CLOSE) for place in (*(a for a, _ in untrained), end)]
            offset += len(content) + 1
            for place, mark in sorted(marks, reverse=True):
                content = content[:place] + mark + content[place:]
        messages.append(message | {"content": content})
    return messages
