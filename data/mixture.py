"""The stores of a run, and which stretch of which store each training sample is."""

import hashlib
import math
from functools import cached_property

import numpy as np

from skimlm.data.config import DataConfig, WeightedSource
from skimlm.data.store import open_store
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError

EXCERPT_CHARS = 2_000_000  # of the validation text, kept in a run folder for haystacks
PERIOD = 4096  # samples after which the pattern of sources repeats


def _turns(config: DataConfig) -> list[int]:
    """How many samples of a period each source gives."""
    weights = [source.weight for source in config.sources()]
    return [max(round(PERIOD * weight / sum(weights)), 1) for weight in weights]


def token_budgets(config: DataConfig) -> list[tuple[WeightedSource, int | None]]:
    """Each source, with its share of `data.max_tokens`."""
    turns = _turns(config)
    budgets = [config.max_tokens and math.ceil(config.max_tokens * (count / sum(turns))) for count in turns]
    return list(zip(config.sources(), budgets, strict=True))


class Mixture:
    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        sources, self.seq_len = config.sources(), config.seq_len
        turns = _turns(config)
        self._turns, self.shares = turns, [count / sum(turns) for count in turns]
        # Each source's turns are spread evenly, so that every batch has nearly the weights asked for.
        self._pattern = sorted(
            ((turn + 0.5) / count, i, turn) for i, count in enumerate(turns) for turn in range(count)
        )
        self._orders: dict[int, tuple[tuple[int, int], np.ndarray]] = {}
        self.names = [str(source.path or "Python's standard library") for source in sources]
        self.stores = [open_store(source, tokenizer, budget) for source, budget in token_budgets(config)]
        for name, store, share in zip(self.names, self.stores, self.shares, strict=True):
            if len(store.train) <= (needed := math.ceil(config.batch_size * share) * config.seq_len):
                raise UserError(
                    f"{name} gives {len(store.train):,} training tokens, and one batch needs {needed + 1:,}: "
                    "add text, raise data.max_tokens, or lower data.seq_len and data.batch_tokens"
                )
        self.validation = np.concatenate([store.validation for store in self.stores])
        self.validation_texts = [text for store in self.stores for text in store.validation_texts]
        self.validation_excerpt = "\n\n".join(self.validation_texts)[:EXCERPT_CHARS]

    def sample(self, seed: int, index: int) -> np.ndarray:
        """`seq_len + 1` tokens. Each pass over a store visits all of its stretches, in a new order."""
        period, place = divmod(index, len(self._pattern))
        _, source, turn = self._pattern[place]
        tokens = self.stores[source].train
        stretches = (len(tokens) - 1) // self.seq_len
        epoch, rank = divmod(period * self._turns[source] + turn, stretches)
        if source not in self._orders or self._orders[source][0] != (seed, epoch):
            self._orders[source] = (seed, epoch), np.random.default_rng([seed, source, epoch]).permutation(stretches)
        start = self._orders[source][1][rank] * self.seq_len
        return tokens[start : start + self.seq_len + 1]

    def describe(self, run_tokens: int | None = None) -> list[str]:
        lines = []
        for name, store, share in zip(self.names, self.stores, self.shares, strict=True):
            line = f"{name}{f' ({share:.0%})' if len(self.stores) > 1 else ''}: {store.describe()}"
            if run_tokens and (passes := run_tokens * share / len(store.train)) > 1.005:
                line += f"; the run REPEATS it, in {passes:,.2f} passes"
            lines.append(line)
        return lines

    @cached_property
    def fingerprint(self) -> str:
        """Of the tokens themselves, so it survives a move to another folder or machine."""
        digest = hashlib.sha256(
            str([(n, len(s.train)) for n, s in zip(self._turns, self.stores, strict=True)]).encode()
        )
        for store in self.stores:
            with (store.folder / "train.bin").open("rb") as file:  # through the map, every page would stay resident
                for start in range(0, store.train.nbytes, 1 << 24):
                    digest.update(file.read(min(store.train.nbytes - start, 1 << 24)))
        digest.update(self.validation.data)
        return digest.hexdigest()
