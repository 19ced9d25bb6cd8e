"""95% intervals for measurements that come in pairs, one pair for each seed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    value: float
    low: float | None = None  # None where there can be no interval
    high: float | None = None

    @property
    def sign(self) -> int:
        """Of every value in the interval, or 0 if it holds 0 or there is none."""
        return 0 if self.low is None or self.high is None else (self.low > 0) - (self.high < 0)

    def scaled(self, factor: float) -> "Estimate":
        return Estimate._make(x if x is None else x * factor for x in self)

    def text(self, form: str) -> str:
        value = format(self.value, form)
        return value if self.low is None else f"{value} ({self.low:{form}} to {self.high:{form}})"


def student_t(freedom: int) -> float:
    """The t within which 95% lies. Over the angle atan(t / √freedom), the density is a power of the cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = (np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1)).cumsum()
    return math.sqrt(freedom) * math.tan(np.interp(0.95 * mass[-1], mass, edges[1:]))


def paired_difference(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Whatever a seed does to both sides cancels."""
    differences = np.subtract(ours, theirs)
    mean = float(differences.mean())
    if (count := len(differences)) < 2:
        return Estimate(mean)
    margin = student_t(count - 1) * float(differences.std(ddof=1)) / math.sqrt(count)
    return Estimate(mean, mean - margin, mean + margin)


def paired_ratio(tops: Sequence[float], bottoms: Sequence[float]) -> Estimate:
    """Of the means, with Fieller's interval. That has no ends unless the bottoms' mean is clearly not 0."""
    top = float(np.mean(tops))
    bottom = float(np.mean(bottoms))
    if (count := len(tops)) < 2:
        return Estimate(top / bottom)
    noise = np.cov(tops, bottoms) * student_t(count - 1) ** 2 / count
    square = bottom**2 - noise[1, 1]
    middle = top * bottom - noise[0, 1]
    rest = top**2 - noise[0, 0]
    if square <= 0:
        return Estimate(top / bottom)
    root = math.sqrt(max(middle**2 - square * rest, 0))
    return Estimate(top / bottom, float((middle - root) / square), float((middle + root) / square))
