"""A document that is a conversation, as the readers give it."""

from typing import Any, Self

from skimlm.errors import UserError

Message = dict[str, str]
Span = tuple[int, int]


class Conversation(str):
    """As a text it is all that was said, so it is counted, hashed and held out like any other document."""

    messages: list[Message]
    replies: str  # the assistant's messages, a line break between each two. Only they are trained on
    untrained: list[Span]  # parts of `replies` that the validation text has too

    def __new__(cls, messages: list[Message], untrained: list[Span] | None = None) -> Self:
        replies = "\n".join(message["content"] for message in messages if message["role"] == "assistant")
        # With no reply it has nothing to teach, and counts as empty.
        self = super().__new__(cls, "\n".join(message["content"] for message in messages) if replies.strip() else "")
        self.messages = messages
        self.replies = replies
        self.untrained = untrained or []
        return self

    def __getnewargs__(self) -> Any:
        return self.messages, self.untrained

    @classmethod
    def read(cls, items: list[Any], where: str) -> Self:
        for item in items:
            if not isinstance(item, dict) or not all(isinstance(item.get(key), str) for key in ("role", "content")):
                raise UserError(
                    f"{where} holds a list, but not of messages that each have a role and a text as their content: "
                    "rewrite it so, or set data.column"
                )
            if item.get("tool_calls"):
                raise UserError(f"{where} holds tool_calls, which are not read: write them into the message's content")
        if items and not any(item["role"] in ("user", "assistant") for item in items):
            raise UserError(f"{where} has the role {items[-1]['role']!r}: call the speakers user and assistant")
        return cls([{key: value for key, value in item.items() if isinstance(value, str)} for item in items])


def scored_text(text: str) -> str:
    """The part of a document that a loss is taken on."""
    return text.replies if isinstance(text, Conversation) else text
