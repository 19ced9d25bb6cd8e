"""Teaching a model to find needles: some of a batch's sequences become puzzles on their own text."""

from itertools import pairwise
from random import Random

import numpy as np

from skimlm.data.config import NeedleLessons
from skimlm.data.puzzles import Writer, draw_puzzle, stretch
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError

FULL_LENGTH_SHARE = 0.6
MIXED_FROM_LENGTH = 384
MOST_FACTS = 16


class Lessons:
    def __init__(self, config: NeedleLessons, tokenizer: Tokenizer, seq_len: int, total_steps: int) -> None:
        self.config = config
        self.seq_len = seq_len
        self.total_steps = total_steps
        self.writer = Writer(tokenizer, "compact")
        shortest = min(config.start_length, seq_len)
        for task in config.tasks if config.fraction else ():
            puzzle = draw_puzzle(task, "compact", Random(0), held_out=False)
            try:
                haystack = stretch(self.writer.filler, 0, shortest)
                self.writer.write(puzzle, haystack, [0] * len(puzzle.facts), shortest, as_prompt=False)
            except UserError:
                raise UserError(
                    f"a {task} lesson does not fit in {shortest} tokens: "
                    "raise data.needles.start_length and data.seq_len"
                ) from None

    def episode_length(self, step: int) -> int:
        """Grows geometrically to the whole sequence. Far needles are learned much sooner after near ones."""
        start = min(self.config.start_length, self.seq_len)
        steps = self.config.curriculum_fraction * self.total_steps
        return round(start * (self.seq_len / start) ** (step / steps)) if step < steps else self.seq_len

    def rewrite(self, tokens: np.ndarray, weights: np.ndarray, boundaries: np.ndarray, step: int, rng: Random) -> None:
        """Turn one sequence into as many episodes as fit, in place. During the curriculum each is a document."""
        longest = self.episode_length(step)
        shortest = min(self.config.start_length, self.seq_len)
        edges = [0]
        while self.seq_len - edges[-1] >= shortest:
            # A model that only ever meets one length learns to expect the question there.
            length = longest if rng.random() < FULL_LENGTH_SHARE else rng.randint(shortest, longest)
            edges.append(min(edges[-1] + length, self.seq_len))
        boundaries[:] = False
        weights[:] = weights.min()  # conversations serve only as a haystack, as their replies will have moved
        boundaries[[edge for edge in edges[1:] if edge < self.seq_len]] = longest < self.seq_len
        for begin, end in pairwise(edges):
            task = rng.choice(self.config.tasks)
            # More facts give long puzzles more answers. In short ones, a lone fact would delay the matching of keys.
            facts = min(max((end - begin) // self.config.tokens_per_fact, 3), MOST_FACTS) if task == "multi_key" else 3
            if task == "multi_key" and end - begin >= MIXED_FROM_LENGTH:
                facts = rng.choice([1, 3, facts, facts])
            puzzle = draw_puzzle(task, "compact", rng, held_out=False, facts=facts)
            # Depths beyond the ends pile up on them, or needles right beside the question would hardly ever occur.
            depths = [min(max(rng.uniform(-0.1, 1.1), 0), 1) for _ in puzzle.facts]
            haystack = stretch(self.writer.filler, 0, end - begin) if task == "passkey" else tokens[begin:end]
            episode = self.writer.write(puzzle, haystack, depths, end - begin, as_prompt=False)
            tokens[begin:end] = episode.ids
            for answer in episode.answers:
                weights[begin + answer.start - 1 : begin + answer.stop - 1] = self.config.answer_weight
            # A key's first letter gives away the others. Copying them teaches the model to tell keys apart.
            for key in episode.keys if self.config.key_weight else ():
                weights[begin + key.start - 1 : begin + key.stop - 1] = self.config.key_weight
