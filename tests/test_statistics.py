"""A comparison's intervals, held to published values and to simulated runs whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from skimlm.comparison import statistics
from skimlm.comparison.statistics import Estimate, paired_difference, paired_ratio, student_t

TRIALS = 3000


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(statistics, "student_t", {n: student_t(n) for n in range(1, 10)}.get)


def simulated_losses(seeds, *means):
    """A seed moves all variants alike, by far more than it moves them apart."""
    rng = np.random.default_rng(seeds)
    noise = rng.normal(size=(TRIALS, len(means), seeds)) * np.linspace(0.005, 0.015, len(means))[:, None]
    return np.array(means)[:, None] + rng.normal(0, 0.1, (TRIALS, 1, seeds)) + noise


@pytest.mark.parametrize(("freedom", "t"), [(1, 12.706), (2, 4.303), (4, 2.776), (9, 2.262), (1000, 1.962)])
def test_students_t(freedom, t):
    assert student_t(freedom) == pytest.approx(t, abs=1e-3)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
def test_a_differences_interval_covers_the_truth_19_times_in_20(seeds):
    found = [paired_difference(*losses) for losses in simulated_losses(seeds, 2.03, 2.0)]
    assert np.mean([x.low <= 0.03 <= x.high for x in found]) == pytest.approx(0.95, abs=0.012)
    assert seeds < 5 or np.mean([x.sign for x in found]) > 0.8, "pairing should reveal what the seeds' spread hides"


@pytest.mark.parametrize("seeds", [3, 5])
def test_a_shares_interval_covers_the_truth_19_times_in_20(seeds):
    found = [
        paired_ratio(window - ours, window - dense) for ours, window, dense in simulated_losses(seeds, 2.1, 2.4, 2)
    ]
    assert np.mean([x.low <= 0.75 <= x.high for x in found]) == pytest.approx(0.95, abs=0.012)


def test_one_seed_and_an_unclear_gain_give_no_interval():
    assert paired_difference([3.0], [1.0]) == Estimate(2.0) and paired_ratio([1.0], [4.0]) == Estimate(0.25)
    assert paired_ratio([1.0, 1.0, 1.0], [-1.0, 1.0, 6.0]) == Estimate(0.5)


@given(st.lists(st.tuples(st.floats(0, 9), st.floats(0, 9), st.floats(0, 9)), min_size=2, max_size=9))
def test_a_difference_ignores_what_a_seed_does_to_both_and_flips_with_its_sides(rows):
    ours, theirs, luck = np.array(rows).T
    value, low, high = paired_difference(ours, theirs)
    assert paired_difference(ours + luck, theirs + luck) == pytest.approx((value, low, high), abs=1e-6)
    assert paired_difference(theirs, ours) == pytest.approx((-value, -high, -low))
