"""The stores of a run, and which stretch of which store each training sample is."""

import hashlib
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from skimlm.data.config import DataConfig
from skimlm.data.conversation import scored_text
from skimlm.data.order import Order
from skimlm.data.rows import ChatRows, Row, TextRows
from skimlm.data.store import StorePlan, open_store, plan_stores
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError

EXCERPT_CHARS = 2_000_000  # of the validation text, kept in a run folder for haystacks

EarlierBudget = tuple[int, int]  # a step, and the `data.max_tokens` that held until then


class ValidationPart(NamedTuple):
    rows: list[Row]
    weight: float  # in the validation loss
    text_bytes: int | None  # of the text that is scored; None if the tokenizer loses some of it


class Mixture:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        earlier_budgets: Sequence[EarlierBudget] = (),
        plans: list[StorePlan] | None = None,
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.earlier_budgets = list(earlier_budgets)
        self._turns = config.turns()
        self.shares = config.shares()
        # Each source's turns are spread evenly, so that every batch has nearly the weights asked for.
        self._pattern = sorted(
            ((turn + 0.5) / count, i, turn) for i, count in enumerate(self._turns) for turn in range(count)
        )
        self.names = [source.title for source in config.sources()]
        budgets = config.token_budgets(config.max_tokens)
        self.stores = list(map(open_store, plans or plan_stores(config, tokenizer), budgets))
        self._rows = [self._rows_of(store.train, store.train_marks, store.whole) for store in self.stores]
        self.packed = config.mask_documents or any(isinstance(rows, ChatRows) for rows in self._rows)
        for name, store, rows, share in zip(self.names, self.stores, self._rows, self.shares, strict=True):
            needed = math.ceil(config.batch_size * share) * config.seq_len
            if rows.count_within(len(store.train)) * config.seq_len < needed:
                if isinstance(rows, ChatRows) and len(store.train) > 2 * needed:
                    raise UserError(f"the replies in {name} begin after data.seq_len={config.seq_len} tokens: raise it")
                repeats = store.counts.removed_chars > 2 * sum(map(len, store.validation_texts))
                raise UserError(
                    f"{name} gives {len(store.train):,} training tokens, and one batch needs {needed + 1:,}: "
                    + f"{store.counts.removed_chars:,} of its characters repeat the validation text, so " * repeats
                    + "add text, raise data.max_tokens, or lower data.seq_len and data.batch_tokens"
                )
        self._orders = [self._order_of(source) for source in range(len(self.stores))]
        self.validation = np.concatenate([store.validation for store in self.stores])
        self.validation_texts = [text for store in self.stores for text in store.validation_texts]

    @cached_property
    def validation_parts(self) -> list[ValidationPart]:
        """Each source weighs in the validation loss as it does in the training loss."""
        return [
            self._validation_part(store.validation, store.validation_marks, store.validation_texts, share)
            for store, share in zip(self.stores, self.shares, strict=True)
        ]

    def _validation_part(
        self, tokens: np.ndarray, marks: np.ndarray | None, texts: list[str], weight: float
    ) -> ValidationPart:
        rows = list(self._rows_of(tokens, marks, whole=True).every_row())
        if not rows:
            raise UserError(f"every held-out reply begins after data.seq_len={self.config.seq_len} tokens: raise it")
        kept = self.tokenizer.keeps(list(map(scored_text, texts)))
        if marks is not None:  # what a row had no room for is not scored
            texts = [self.tokenizer.decode(row.tokens[1:][row.weights > 0]) for row in rows]
        # Bytes are counted in the text itself, because tokens that split a character would miscount them.
        return ValidationPart(rows, weight, sum(len(text.encode()) for text in texts) if kept else None)

    def _rows_of(self, tokens: np.ndarray, marks: np.ndarray | None, whole: bool) -> TextRows | ChatRows:
        if marks is None:
            return TextRows(tokens, self.config.seq_len, self.tokenizer, self.config.mask_documents)
        return ChatRows(tokens, marks, self.config.seq_len, self.tokenizer, whole)

    @cached_property
    def validation_excerpt(self) -> str:
        """If there is too much, texts are left out evenly, so that the rest is still typical."""
        every = math.ceil(sum(map(len, self.validation_texts)) / EXCERPT_CHARS)
        return "\n\n".join(self.validation_texts[::every])[:EXCERPT_CHARS]

    def sample(self, seed: int, index: int) -> Row:
        period, place = divmod(index, len(self._pattern))
        _, source, turn = self._pattern[place]
        return self._rows[source][self._orders[source].stretch(seed, period * self._turns[source] + turn)]

    def describe(self, run_tokens: int | None = None) -> list[str]:
        lines = []
        for index, (name, store, share) in enumerate(zip(self.names, self.stores, self.shares, strict=True)):
            line = f"{name}{f' (source {index}, {share:.0%})' if len(self.stores) > 1 else ''}: {store.describe()}"
            rows = self._rows[index]
            tokens = len(store.train)
            if isinstance(rows, ChatRows):
                tokens = rows.count_within(tokens) * self.config.seq_len  # with their padding
                line += f"; {rows.cut_conversations:,} conversations are longer than data.seq_len, and lose their ends"
            if run_tokens and (passes := run_tokens * share / tokens) > 1.005:
                line += f"; the run REPEATS it, in {passes:,.2f} passes"
            lines.append(line)
        if any(part.text_bytes is None for part in self.validation_parts):
            lines.append(
                "the tokenizer LOSES TEXT in a round trip, so bits per byte would flatter it and are not given"
            )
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
        stretches = [self._rows[source].count_within(self._lengths_within(budget)[source]) for budget in budgets]
        return Order(source, list(zip(map(draws_before, steps), stretches, strict=True)))
