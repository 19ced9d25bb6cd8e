"""The stores of a run, and which stretch of which store each training sample is."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skimlm.data.config import DataConfig
from skimlm.data.order import Order
from skimlm.data.store import StorePlan, open_store, plan_stores
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError

EXCERPT_CHARS = 2_000_000  # of the validation text, kept in a run folder for haystacks

EarlierBudget = tuple[int, int]  # a step, and the `data.max_tokens` that held until then


class ValidationPart(NamedTuple):
    tokens: np.ndarray
    texts: list[str]
    weight: float  # in the validation loss


class Mixture:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        earlier_budgets: Sequence[EarlierBudget] = (),
        plans: list[StorePlan] | None = None,
    ) -> None:
        self.config, self.earlier_budgets = config, list(earlier_budgets)
        self._turns, self.shares = config.turns(), config.shares()
        # Each source's turns are spread evenly, so that every batch has nearly the weights asked for.
        self._pattern = sorted(
            ((turn + 0.5) / count, i, turn) for i, count in enumerate(self._turns) for turn in range(count)
        )
        self.names = [source.title for source in config.sources()]
        budgets = config.token_budgets(config.max_tokens)
        self.stores = list(map(open_store, plans or plan_stores(config, tokenizer), budgets))
        for name, store, share in zip(self.names, self.stores, self.shares, strict=True):
            if len(store.train) <= (needed := math.ceil(config.batch_size * share) * config.seq_len):
                repeats = store.counts.removed_chars > 2 * sum(map(len, store.validation_texts))
                raise UserError(
                    f"{name} gives {len(store.train):,} training tokens, and one batch needs {needed + 1:,}: "
                    + f"{store.counts.removed_chars:,} of its characters repeat the validation text, so " * repeats
                    + "add text, raise data.max_tokens, or lower data.seq_len and data.batch_tokens"
                )
        self._orders = [self._order_of(source) for source in range(len(self.stores))]
        self.validation = np.concatenate([store.validation for store in self.stores])
        self.validation_texts = [text for store in self.stores for text in store.validation_texts]

    @property
    def validation_parts(self) -> list[ValidationPart]:
        """Each source weighs in the validation loss as it does in the training loss."""
        return [
            ValidationPart(x.validation, x.validation_texts, w) for x, w in zip(self.stores, self.shares, strict=True)
        ]

    @cached_property
    def validation_excerpt(self) -> str:
        """If there is too much, texts are left out evenly, so that the rest is still typical."""
        every = math.ceil(sum(map(len, self.validation_texts)) / EXCERPT_CHARS)
        return "\n\n".join(self.validation_texts[::every])[:EXCERPT_CHARS]

    def sample(self, seed: int, index: int) -> np.ndarray:
        """`seq_len + 1` tokens."""
        period, place = divmod(index, len(self._pattern))
        _, source, turn = self._pattern[place]
        start = self._orders[source].stretch(seed, period * self._turns[source] + turn) * self.config.seq_len
        return self.stores[source].train[start : start + self.config.seq_len + 1]

    def describe(self, run_tokens: int | None = None) -> list[str]:
        lines = []
        for index, (name, store, share) in enumerate(zip(self.names, self.stores, self.shares, strict=True)):
            line = f"{name}{f' (source {index}, {share:.0%})' if len(self.stores) > 1 else ''}: {store.describe()}"
            if run_tokens and (passes := run_tokens * share / len(store.train)) > 1.005:
                line += f"; the run REPEATS it, in {passes:,.2f} passes"
            lines.append(line)
        return lines

    @cached_property
    def fingerprint(self) -> str:
        return self.fingerprint_within(self.config.max_tokens)

    def fingerprint_within(self, max_tokens: int | None) -> str:
        """Of the tokens themselves, so it survives a move to another folder or machine."""
        lengths = self._lengths_within(max_tokens)
        digest = hashlib.sha256(str(list(zip(self._turns, lengths, strict=True))).encode())
        for store, length in zip(self.stores, lengths, strict=True):
            size = length * store.train.itemsize
            with (store.folder / "train.bin").open("rb") as file:  # through the map, every page would stay resident
                for start in range(0, size, 1 << 24):
                    digest.update(file.read(min(size - start, 1 << 24)))
        digest.update(self.validation.data)
        return digest.hexdigest()

    def _lengths_within(self, max_tokens: int | None) -> list[int]:
        budgets = self.config.token_budgets(max_tokens)
        return [len(store.train[:budget]) for store, budget in zip(self.stores, budgets, strict=True)]

    def _order_of(self, source: int) -> Order:
        def draws_before(step: int) -> int:
            periods, places = divmod(step * self.config.batch_size, len(self._pattern))
            return periods * self._turns[source] + sum(i == source for _, i, _ in self._pattern[:places])

        steps = [0, *(step for step, _ in self.earlier_budgets)]
        budgets = [*(budget for _, budget in self.earlier_budgets), self.config.max_tokens]
        stretches = [(self._lengths_within(budget)[source] - 1) // self.config.seq_len for budget in budgets]
        return Order(source, list(zip(map(draws_before, steps), stretches, strict=True)))
