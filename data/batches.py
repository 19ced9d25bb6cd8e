"""Batches of a fixed shape. A training batch is a pure function of the seed and the step."""

from collections.abc import Callable, Iterator
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimlm.data.config import DataConfig
from skimlm.data.lessons import Lessons
from skimlm.data.tokenizer import Tokenizer


class Batch(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor
    weights: Tensor  # of each target in the loss
    boundaries: Tensor | None  # true where attention starts afresh; None if it runs across documents

    @classmethod
    def of(cls, tokens: np.ndarray, weights: np.ndarray, boundaries: np.ndarray | None) -> "Batch":
        """`tokens` has one column more than the others."""
        ids = torch.from_numpy(tokens.astype(np.int64))
        starts = None if boundaries is None else torch.from_numpy(boundaries)
        return cls(
            ids[:, :-1].contiguous(), ids[:, 1:].contiguous(), torch.from_numpy(weights.astype(np.float32)), starts
        )

    def rows(self, span: slice) -> "Batch":
        return Batch._make(None if x is None else x[span] for x in self)

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(None if x is None else x.to(device, non_blocking=True) for x in self)


class TrainingBatches(torch.utils.data.Dataset[Batch]):
    """Item i is the i-th micro-batch of the whole run, counted across devices."""

    def __init__(
        self,
        sample: Callable[[int, int], np.ndarray],
        config: DataConfig,
        tokenizer: Tokenizer,
        seed: int,
        total_steps: int,
        micro_batch: int,
    ) -> None:
        """`sample` takes the seed and an index, and gives `seq_len + 1` tokens."""
        self.sample, self.config, self.separator_id = sample, config, tokenizer.separator_id
        self.seed, self.micro_batch = seed, micro_batch
        self.lessons = Lessons(config.needles, tokenizer, config.seq_len, total_steps)
        self._latest: tuple[int, Batch] | None = None

    def __getitem__(self, index: int) -> Batch:
        step, row = divmod(index * self.micro_batch, self.config.batch_size)
        if self._latest is None or self._latest[0] != step:
            self._latest = step, self.step(step)
        return self._latest[1].rows(slice(row, row + self.micro_batch))

    def step(self, step: int) -> Batch:
        """All the sequences of a step. Their weights sum to 1, so the micro-batches' losses simply add up."""
        config = self.config
        samples = range(step * self.config.batch_size, (step + 1) * self.config.batch_size)
        tokens = np.stack([self.sample(self.seed, index) for index in samples])
        weights = np.ones_like(tokens[:, 1:], np.float64)
        boundaries = (tokens[:, :-1] == self.separator_id) & config.mask_documents
        for row, index in enumerate(samples):
            if int((index + 1) * config.needles.fraction) > int(index * config.needles.fraction):
                self.lessons.rewrite(tokens[row], weights[row], boundaries[row], step, Random(f"{self.seed} {index}"))
        # This depends on the step alone, so a compiled model sees at most one change of its inputs' form.
        packed = config.mask_documents or (
            config.needles.fraction and self.lessons.episode_length(step) < config.seq_len
        )
        return Batch.of(tokens, weights / weights.sum(), boundaries if packed else None)


def validation_batches(tokens: np.ndarray, seq_len: int, size: int, separator_id: int | None) -> Iterator[Batch]:
    """Every token after the first is a target exactly once, with weight 1. Documents end at `separator_id`."""
    rows = -(-(len(tokens) - 1) // seq_len)
    size = min(size, rows)
    for first in range(0, rows, size):
        at = np.arange(first, first + size)[:, None] * seq_len + np.arange(seq_len + 1)
        batch = tokens[at.clip(max=len(tokens) - 1)]
        yield Batch.of(batch, at[:, 1:] < len(tokens), None if separator_id is None else batch[:, :-1] == separator_id)
