"""The order in which a run visits the stretches of one store, which may have grown while the run went on."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np


class Order:
    def __init__(self, source: int, sizes: Sequence[tuple[int, int]]) -> None:
        """`sizes` holds, for each size that the store has had, the draws made before it and its count of stretches."""
        self._source = source
        self._phases: list[tuple[int, int, int]] = []  # the first draw, and the range of stretches that are new
        known = fresh_until = 0
        for draws, stretches in sizes:
            if stretches > known:
                first_draw = max(draws, fresh_until)  # the text that was new before is finished first
                self._phases.append((first_draw, known, stretches))
                fresh_until = first_draw + stretches - known
                known = stretches
        self._shuffled = lru_cache(maxsize=1)(_shuffled)

    def stretch(self, seed: int, draw: int) -> int:
        """Each stretch that is new comes once. Then every pass visits all of them, in a new order."""
        first_draw, old, stretches = next(phase for phase in reversed(self._phases) if phase[0] <= draw)
        key = (seed, self._source)
        rank = draw - first_draw
        if rank < stretches - old:
            return old + int(self._shuffled((*key, 0), stretches - old)[rank])
        passes, rank = divmod(rank + old, stretches)
        return int(self._shuffled((*key, passes), stretches)[rank])


def _shuffled(key: tuple[int, ...], count: int) -> np.ndarray:
    return np.random.default_rng(key).permutation(count)
