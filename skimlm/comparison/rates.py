"""Giving each variant its best learning rate, on a seed that is then left out of the comparison."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from skimlm.comparison.request import RATE_SEARCH
from skimlm.comparison.variants import Job, Variant
from skimlm.errors import UserError
from skimlm.runs.folder import Row, RunFolder


@dataclass(frozen=True)
class RateSearch:
    seed: int = 0
    jobs: dict[str, dict[float, Job]] = field(default_factory=dict)  # by variant, and by rate in rising order

    @classmethod
    def of(cls, variants: list[Variant], rates: list[float], seed: int, out: Path) -> "RateSearch":
        def job(variant: Variant, rate: float) -> Job:
            return variant.changed(f"optimizer.lr={rate}").job(seed, out / RATE_SEARCH / f"{variant.name}-lr{rate}")

        searched = [variant for variant in variants if rates and not variant.has_own_rate]
        return cls(seed, {variant.name: {rate: job(variant, rate) for rate in sorted(rates)} for variant in searched})

    def all_jobs(self) -> list[Job]:
        return [job for by_rate in self.jobs.values() for job in by_rate.values()]

    def losses(self, name: str) -> dict[float, float]:
        """Infinite where the run diverged."""
        folders = {rate: RunFolder(job.folder) for rate, job in self.jobs[name].items()}
        return {rate: math.inf if x.diverged() else x.read_metrics()[-1]["val/loss"] for rate, x in folders.items()}

    def best(self, name: str) -> float:
        losses = self.losses(name)
        if min(losses.values()) == math.inf:
            raise UserError(f"{name} diverged at every rate: add lower ones to learning_rates")
        return min(losses, key=losses.__getitem__)

    def rows(self) -> list[Row]:
        return [
            {
                "attention": name,
                "learning rate": rate,
                "seed": self.seed,
                "validation loss": loss if math.isfinite(loss) else None,
                "outcome": "chosen" if rate == best else "" if math.isfinite(loss) else "diverged",
            }
            for name, best in ((name, self.best(name)) for name in self.jobs)
            for rate, loss in self.losses(name).items()
        ]

    def edges(self) -> Iterator[str]:
        for name, by_rate in self.jobs.items():
            if (best := self.best(name)) in (min(by_rate), max(by_rate)):
                side, beyond = ("lowest", "lower") if best == min(by_rate) else ("highest", "higher")
                yield f"{name}'s best rate, {best:g}, is at the edge: it is the {side} tried, so add a {beyond} one."
