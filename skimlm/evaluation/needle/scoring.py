"""Scoring needles: the prompts of a cell, a model's replies, and what they add up to."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from random import Random
from statistics import fmean
from typing import Any

import numpy as np
import torch

from skimlm.data.config import Task, Wording
from skimlm.data.puzzles import Episode, Question, Writer, draw_puzzle, stretch
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.errors import UserError
from skimlm.evaluation.needle.cell import Cell, Example
from skimlm.evaluation.needle.grid import PRETRAINED_GRID, Grid
from skimlm.model.attention.base import Selection
from skimlm.model.decoder import Decoder
from skimlm.model.generation import prefill
from skimlm.runs.loaded_model import LoadedModel

Place = tuple[Task, int, float]  # task, length and depth


@dataclass(frozen=True)
class Reply:
    generated: list[int]
    log_probability: float  # of the right answer
    selected: dict[int, bool] = field(default_factory=dict)  # by layer: did any group read the needle's block?


def reply(model: Decoder, episodes: list[Episode], new_tokens: int) -> list[Reply]:
    """One prefill serves two copies of each prompt: one decodes greedily, and one is fed the right answer."""
    count = len(episodes)
    length = episodes[0].answers[0].start
    device = model.device
    rights = [episode.ids[length:] for episode in episodes]
    right = torch.from_numpy(np.stack([np.pad(ids, (0, new_tokens - len(ids))) for ids in rights])).to(device)
    with torch.inference_mode():
        cache = model.new_cache()
        prefill(model, [episode.ids[: length - 1].tolist() for episode in episodes], cache)
        last = torch.tensor([[episode.ids[length - 1]] for episode in episodes], device=device)
        hidden, insights = model.inspect(last, cache=cache)
        cache.reorder(torch.arange(count, device=device).repeat(2))
        logits = model.head(hidden).repeat(2, 1, 1)
        generated = []
        scores = []
        for step in range(new_tokens):
            generated.append(logits[:count].argmax(-1))
            scores.append(logits[count:, 0].float().log_softmax(-1).gather(1, right[:, step, None]))
            if step + 1 < new_tokens:
                logits = model(torch.cat([generated[-1], right[:, step, None]]), cache=cache)
    rows = zip(torch.cat(generated, 1).tolist(), torch.cat(scores, 1).tolist(), rights, strict=True)
    selections = {layer: insight.selection for layer, insight in insights.items() if insight.selection}
    return [
        Reply(ids, sum(score[: len(answer)]), {i: _reads(x, row, episodes[row].needle) for i, x in selections.items()})
        for row, (ids, score, answer) in enumerate(rows)
    ]


def _reads(selection: Selection, row: int, needle: slice) -> bool:
    return bool((selection.blocks[row] == needle.start // selection.block_size).any())


def wilson_interval(hits: int, samples: int, z: float = 1.96) -> tuple[float, float]:
    """A 95% confidence interval that stays honest at 0 and 1."""
    centre = hits + z * z / 2
    spread = z * math.sqrt(hits * (samples - hits) / samples + z * z / 4)
    return max((centre - spread) / (samples + z * z), 0), min((centre + spread) / (samples + z * z), 1)


def usual_grid(loaded: LoadedModel) -> dict[str, Any]:
    """The settings that suit a model, unless the user has others."""
    return Grid.settings_of(loaded.config) if loaded.config else PRETRAINED_GRID


def was_taught_needles(loaded: LoadedModel) -> bool:
    return bool(loaded.config and loaded.config["data"]["needles"]["fraction"])


def usual_wording(loaded: LoadedModel) -> Wording:
    """A model of bytes is too small to follow a sentence, whether it was taught or not."""
    return "compact" if was_taught_needles(loaded) or len(loaded.tokenizer) == ByteTokenizer.vocab_size else "natural"


class NeedleTest:
    """A grid for one model. It refuses a cell that cannot be built before any is scored."""

    def __init__(
        self,
        loaded: LoadedModel,
        grid: Grid,
        haystack: str,
        wording: Wording | None = None,
        seed: int = 0,
        batch_tokens: int = 32768,
    ) -> None:
        self.loaded = loaded
        self.grid = grid
        self.seed = seed
        self.batch_tokens = batch_tokens
        self.writer = Writer(loaded.tokenizer, wording or usual_wording(loaded))
        self.haystack = loaded.tokenizer.encode_batch([haystack])[0]
        if not haystack.strip() or not len(self.haystack):
            raise UserError("the haystack is empty: name some text with haystack=")
        usual = loaded.config["data"]["seq_len"] if loaded.config else loaded.training_length
        self.lengths = sorted(set(grid.with_lengths_for(usual).lengths or []))
        self.depths = sorted(set(grid.depths))
        self.reach = sum(attention.local_reach for attention in loaded.model.attentions())
        for task in grid.tasks:
            try:
                problems = list(self.problems(task, self.lengths[0], 0))
            except UserError as error:
                raise UserError(f"{task}: {error}, with lengths=[...], or in a run's settings needle.lengths") from None
            loaded.model.check_length(self.lengths[-1] + self._new_tokens([episode for episode, _ in problems]) - 1)

    @cached_property
    def setup(self) -> dict[str, Any]:
        """Everything besides the weights and the cell's place that decides its score."""
        return {
            "step": self.loaded.step,
            "attention": self.loaded.attention,
            "wording": self.writer.wording,
            "seed": self.seed,
            "samples": self.grid.samples,
            "haystack": hashlib.sha256(self.haystack.data).hexdigest()[:16],
            "haystack_tokens": len(self.haystack),
            "training_length": self.loaded.training_length,
            "window_reach": self.reach,
        }

    def places(self) -> list[Place]:
        return list(product(dict.fromkeys(self.grid.tasks), self.lengths, self.depths))

    def problems(self, task: Task, length: int, depth: float) -> Iterator[tuple[Episode, Question]]:
        """A sample has the same facts in every cell of its task, so cells differ by length and depth alone."""
        source = self.writer.filler if task == "passkey" else self.haystack
        for sample in range(self.grid.samples):
            rng = Random(f"{self.seed} {task} {sample}")
            puzzle = draw_puzzle(task, self.writer.wording, rng, held_out=True)
            depths = [depth, *(rng.random() for _ in range(max(len(puzzle.facts) - 1, 2)))]
            start = int(rng.random() * max(len(source) - length, 0))
            episode = self.writer.write(puzzle, stretch(source, start, length), depths, length, as_prompt=True)
            yield episode, puzzle.questions[0]

    def score(
        self,
        task: Task,
        length: int,
        depth: float,
        answer: Callable[[Decoder, list[Episode], int], list[Reply]] = reply,
    ) -> Cell:
        episodes, questions = map(list, zip(*self.problems(task, length, depth), strict=True))
        size = max(self.batch_tokens // length, 1)
        new_tokens = self._new_tokens(episodes)
        batches = (episodes[first : first + size] for first in range(0, len(episodes), size))
        device = self.loaded.model.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(self.seed)  # for `attention.picks=random`
            replies = [one for batch in batches for one in answer(self.loaded.model, batch, new_tokens)]
        texts = [self.loaded.tokenizer.decode(one.generated) for one in replies]
        hits = sum(question.is_answered_by(text) for question, text in zip(questions, texts, strict=True))
        low, high = wilson_interval(hits, len(replies))
        distance = min(length - episode.needle.stop for episode in episodes)
        return Cell(
            task=task,
            length=length,
            depth=depth,
            samples=len(replies),
            accuracy=hits / len(replies),
            accuracy_low=low,
            accuracy_high=high,
            log_probability=fmean(one.log_probability for one in replies),
            distance=distance,
            past_training_length=length > self.loaded.training_length,
            within_window_reach=distance <= self.reach,
            selected_by_layer={str(i): fmean(one.selected[i] for one in replies) for i in replies[0].selected},
            example=Example(expected=questions[0].values, generated=texts[0]),
        )

    def _new_tokens(self, episodes: list[Episode]) -> int:
        """One more than the answer, to see that it ends. Natural replies may add a quotation mark or an "and"."""
        longest = max(episode.answers[0].stop - episode.answers[0].start for episode in episodes)
        return longest + (1 if self.writer.wording == "compact" else 4)
