"""Batches of a fixed shape. A training batch is a pure function of the seed and the step."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skimlm.data.config import DataConfig
from skimlm.data.lessons import Lessons
from skimlm.data.rows import Row
from skimlm.data.tokenizer import Tokenizer


class Batch(NamedTuple):
    ids: Tensor  # [B, T]
    targets: Tensor
    weights: Tensor  # of each target in the loss
    boundaries: Tensor | None  # true where attention starts afresh; None if it runs across documents

    @classmethod
    def of(cls, rows: Sequence[Row], packed: bool, total_weight: float = 1) -> "Batch":
        tokens, weights, boundaries = (torch.from_numpy(np.stack(part)) for part in zip(*rows, strict=True))
        ids = tokens[:, :-1].contiguous()
        targets = tokens[:, 1:].contiguous()
        return cls(ids, targets, (weights / total_weight).float(), boundaries if packed else None)

    def rows(self, span: slice) -> "Batch":
        return Batch._make(None if x is None else x[span] for x in self)

    def to(self, device: torch.device) -> "Batch":
        return Batch._make(None if x is None else x.to(device, non_blocking=True) for x in self)


class TrainingBatches(torch.utils.data.Dataset[Batch]):
    """Item i is the i-th micro-batch of the whole run, counted across devices."""

    def __init__(
        self,
        sample: Callable[[int, int], Row],  # takes the seed and an index
        packed: bool,  # whether any row can have boundaries
        config: DataConfig,
        tokenizer: Tokenizer,
        seed: int,
        total_steps: int,
        micro_batch: int,
    ) -> None:
        self.sample = sample
        self.packed = packed
        self.config = config
        self.seed = seed
        self.micro_batch = micro_batch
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
        rows = []
        for index in range(step * config.batch_size, (step + 1) * config.batch_size):
            rows.append(row := self.sample(self.seed, index))
            if int((index + 1) * config.needles.fraction) > int(index * config.needles.fraction):
                self.lessons.rewrite(*row, step, Random(f"{self.seed} {index}"))
        # This depends on the step alone, so a compiled model sees at most one change of its inputs' form.
        short_lessons = config.needles.fraction > 0 and self.lessons.episode_length(step) < config.seq_len
        return Batch.of(rows, self.packed or short_lessons, np.stack([row.weights for row in rows]).sum())


def validation_batches(rows: Sequence[Row], size: int, packed: bool) -> Iterator[Batch]:
    """The last is filled up with rows of no weight."""
    size = min(size, len(rows))
    filler = rows[0]._replace(weights=0 * rows[0].weights)
    for first in range(0, len(rows), size):
        yield Batch.of([*rows[first : first + size], *[filler] * size][:size], packed)
