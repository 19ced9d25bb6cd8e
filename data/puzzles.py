"""Needle tasks, in the spirit of RULER (Hsieh et al., arXiv 2404.06654): facts hidden in text, and questions on them.

Prompts are put together from token ids, so their lengths are exact and no text is tokenised twice.
"""

import re
import string
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from random import Random

import numpy as np

from skimlm.data.config import Task, Wording
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError

FILLER = "The tide comes in. The tide goes out. Gulls circle the pier. Another day passes. "
COLOURS = "amber azure bronze coral crimson golden indigo ivory jade olive scarlet silver teal violet"
ANIMALS = "badger beaver camel falcon gecko heron lemur otter panda raven salmon tiger walrus zebra"
ASKING = " {"
CHAINS = 2  # with one, listing every variable would do
CHAIN_VARIABLES = 3
INSTRUCTION = "Some secret codes are hidden in the text below. Remember them: a question follows.\n\n"


@dataclass(frozen=True)
class Question:
    keys: list[str]
    values: list[str]
    ordered: bool = True

    @property
    def asks_for_variables(self) -> bool:
        return _is_variable(self.values[0])

    def is_answered_by(self, text: str) -> bool:
        """The text must begin with exactly the values, so echoing the prompt or listing guesses earns nothing."""
        symbols = "A-Z" if self.asks_for_variables else r"\d"
        match = re.match(r"[\s\"'*:]*" + f"[^{symbols}]{{1,8}}".join([f"([{symbols}]+)"] * len(self.values)), text)
        found = list(match.groups()) if match else []
        return found == self.values if self.ordered else sorted(found) == sorted(self.values)


@dataclass(frozen=True)
class Puzzle:
    facts: list[tuple[str, str]]  # key and value. The first question asks for the first fact
    questions: list[Question]

    def in_order(self, depths: Sequence[float]) -> list[float]:
        """Depths for the facts, where a variable that copies another is moved to somewhere after that one."""
        placed: list[float] = []
        for (key, _), depth in zip(self.facts, depths, strict=False):
            placed.append(placed[-1] + (1 - placed[-1]) * depth if _is_variable(key) else depth)
        return placed


def _is_variable(text: str) -> bool:
    return text.isupper()


def draw_puzzle(task: Task, wording: Wording, rng: Random, held_out: bool, facts: int = 3) -> Puzzle:
    """Keys and values are split by a hash, so none that is `held_out` for evaluation is ever trained on."""

    def draw(count: int, make: Callable[[], str]) -> list[str]:
        drawn: dict[str, None] = {}
        while len(drawn) < count:
            if (zlib.crc32((text := make()).encode()) % 4 == 0) == held_out:
                drawn[text] = None
        return list(drawn)

    def key() -> str:
        if wording == "compact":
            return "".join(rng.choices(string.ascii_lowercase, k=4))
        return f"the {rng.choice(COLOURS.split())} {rng.choice(ANIMALS.split())}"

    def code() -> str:
        return str(rng.randrange(10_000, 100_000))

    if task == "variable_tracking":
        names = draw(CHAINS * CHAIN_VARIABLES, lambda: "".join(rng.choices(string.ascii_uppercase, k=3)))
        chains = [[value, *names[index::CHAINS]] for index, value in enumerate(draw(CHAINS, code))]
        links = [link for chain in chains for link in pairwise(chain)]
        return Puzzle(links, [Question(chains[0][:1], chains[0][1:], ordered=False)])
    count = 1 if task in ("single", "passkey") else facts
    keys = draw(count, key)
    values = draw(count, code)
    match task:
        case "passkey":
            keys = ["pass" if wording == "compact" else "the door"]
        case "multi_value":
            return Puzzle([(keys[0], value) for value in values], [Question(keys[:1], values, ordered=False)])
        case "multi_query":
            return Puzzle(list(zip(keys, values, strict=True)), [Question(keys[:2], values[:2])])
    pairs = list(zip(keys, values, strict=True))
    return Puzzle(pairs, [Question([key], [value]) for key, value in pairs])


@dataclass(frozen=True)
class Episode:
    """A haystack with facts in it, then questions, each followed by its answer."""

    ids: np.ndarray
    answers: list[slice]
    needle: slice  # the value of the first fact
    keys: list[slice]  # in each compact question, what follows the key's first token


class Writer:
    """Writes puzzles for one tokenizer: `compact` as tiny models are taught, or `natural` for pretrained ones."""

    def __init__(self, tokenizer: Tokenizer, wording: Wording) -> None:
        self.tokenizer = tokenizer
        self.wording = wording
        self.filler = np.array(tokenizer.encode(FILLER * 8))
        self._opening = list(tokenizer.start_ids)
        self._turn = []
        self._reply_continues = True
        self._encode = partial(tokenizer.encode, continuing=True)
        if wording == "natural":
            before, after = tokenizer.chat_frame()
            self._opening = before + tokenizer.encode(INSTRUCTION)
            self._turn = after or self._encode("\nAnswer:\n")
            self._reply_continues = not after or tokenizer.decode(after)[-1:].isspace()  # else it wants a space

    def write(
        self, puzzle: Puzzle, haystack: np.ndarray, depths: Sequence[float], length: int, as_prompt: bool
    ) -> Episode:
        """Exactly `length` tokens. A prompt asks one question, and its answer comes on top of the length."""
        encode = self._encode
        depths = puzzle.in_order(depths)
        facts = [[encode(part) for part in self._fact(*fact)] for fact in puzzle.facts]
        # An unordered answer is taught, and its probability taken, in the order of the text.
        place = {value: depth for (_, value), depth in zip(puzzle.facts, depths, strict=False)}
        asked = [self._ask(question, place) for question in puzzle.questions[: 1 if as_prompt else None]]
        ending = [asked[0][0]] if as_prompt else [part for parts in asked for part in parts]
        room = length - len(self._opening) - sum(map(len, ending)) - sum(len(part) for fact in facts for part in fact)
        if room < 0:
            raise UserError(f"this needle task takes {length - room} tokens, more than the length {length}: raise it")

        parts: list[Sequence[int] | np.ndarray] = [self._opening]
        used = 0
        needle = slice(0)
        for index in sorted(range(len(facts)), key=depths.__getitem__):
            cut = round(depths[index] * room)
            before, value, after = facts[index]
            parts += [haystack[used:cut], before]
            needle = _next_span(parts, value) if index == 0 else needle
            parts += [value, after]
            used = cut
        parts.append(haystack[used:room])
        keys = []
        answers = []
        for question, answer, close in asked:
            span = _next_span(parts, question)
            keys.append(slice(span.start + len(encode(ASKING)) + 1, span.stop))
            parts.append(question)
            answers.append(_next_span(parts, answer))
            parts += [answer] if as_prompt else [answer, close]
        return Episode(np.concatenate([np.asarray(part, np.int64) for part in parts]), answers, needle, keys)

    def _fact(self, key: str, value: str) -> tuple[str, str, str]:
        if self.wording == "compact":
            # With nothing between key and value, copying what followed the last token already half solves the task.
            return f" [{key}", value, "] "
        if _is_variable(value):
            return "\nLet", f" {value}", f" = {key}.\n"
        return f"\nThe secret code of {key} is", f" {value}", ".\n"

    def _ask(self, question: Question, place: dict[str, float]) -> tuple[list[int], list[int], list[int]]:
        encode = self._encode
        keys = question.keys
        values = question.values if question.ordered else sorted(question.values, key=place.__getitem__)
        if self.wording == "compact":
            answer = [token for value in values for token in (*encode(","), *encode(value))][len(encode(",")) :]
            # In a fact's own brackets, the model could not tell a question from a new fact, and would hedge.
            return encode(ASKING + ("" if question.ordered else "*") + ",".join(keys)), answer, encode("} ")
        subject = f"secret code{'s' if len(values) > 1 else ''} of {' and '.join(keys)}"
        subject = subject if question.ordered else f"three {subject}"
        subject = f"three variables that equal {keys[0]}" if question.asks_for_variables else subject
        verb = "are" if len(values) > 1 else "is"
        ids = encode(f"\n\nQuestion: What {verb} the {subject}?") + self._turn
        ids += self.tokenizer.encode(f"The {subject} {verb}", self._reply_continues)
        return ids, encode(f" {', '.join(values)}"), encode(".")


def _next_span(parts: Sequence[Sequence[int] | np.ndarray], ids: Sequence[int]) -> slice:
    start = sum(map(len, parts))
    return slice(start, start + len(ids))


def stretch(tokens: np.ndarray, start: int, length: int) -> np.ndarray:
    """A text that is too short repeats."""
    return tokens[(start + np.arange(length)) % len(tokens)]
