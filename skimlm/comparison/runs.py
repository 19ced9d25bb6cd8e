"""Reading finished runs, and grouping those that differ in their seed alone."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from skimlm.comparison.request import digest
from skimlm.errors import UserError
from skimlm.evaluation.context import TextScore, by_position
from skimlm.evaluation.needle.cell import Cell
from skimlm.runs.folder import Row, RunFolder, read_json
from skimlm.settings import attention_name, flatten
from skimlm.training.config import RunConfig
from skimlm.training.optimizer import learning_rate

# These change how a run is watched or placed, and not what it learns.
INCIDENTAL = (
    "seed",
    "logger.",
    "checkpoint.",
    "needle.",
    "data.workers",
    "data.path",  # the tokens stand for these two
    "data.validation",
    "trainer.max_minutes",
    "trainer.validate_",
    "trainer.callbacks",
    "trainer.loggers",
)


@dataclass
class Run:
    folder: RunFolder
    config: dict[str, Any]
    about: dict[str, Any]
    rows: list[Row]
    cells: list[Cell] = field(default_factory=list)
    score: TextScore | None = None

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (folder.config_file.exists() and folder.about_file.exists()):
            raise UserError(f"{path} is not a run folder: name folders that train.py wrote")
        run = cls(folder, RunConfig.parse(folder.read_config()).plain(), folder.read_about(), folder.read_metrics())
        if folder.diverged():
            raise UserError(f"{path} diverged: leave it out")
        if run.config["trainer"]["max_steps"] not in folder.saved_steps() or "val/loss" not in (run.rows or [{}])[-1]:
            raise UserError(f"{path} has not finished: resume it, or leave it out")
        return run

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def length(self) -> int:
        return self.config["data"]["seq_len"]

    @cached_property
    def settings(self) -> dict[str, Any]:
        """All that decides what it learned, but for its seed and its code."""
        config = RunConfig.parse(self.config)
        planned = (learning_rate(config.optimizer, row["step"], config.trainer.max_steps) for row in self.rows)
        rates = [row["lr"] for row in self.rows]
        as_planned = all(map(math.isclose, rates, planned))
        return {key: x for key, x in flatten(self.config).items() if not key.startswith(INCIDENTAL)} | {
            "data.tokens": self.about["data_fingerprint"][:8],
            "optimizer.rates": "as set" if as_planned else f"changed on resuming (mean {fmean(rates):.4g})",
        }

    @property
    def figures(self) -> Row:
        # The cells within the training length that are not at the question itself. All runs share these.
        far = [cell.accuracy for cell in self.cells if not cell.past_training_length and cell.depth <= 0.5]
        return (self.score.figures() if self.score else {}) | {
            "validation loss": self.rows[-1]["val/loss"],
            "bits per byte": self.rows[-1]["val/bits_per_byte"],
            "needles": fmean(far) if far else None,
            "parameters": self.about["parameters"],
            "peak MB": self._peak_bytes / 1e6,
        }

    @cached_property
    def _peak_bytes(self) -> int:
        return max(row["peak_memory_bytes"] for row in self.rows)

    @cached_property
    def loss_by_position(self) -> tuple[list[float], list[float]]:
        saved = read_json(self.folder.positions_file)
        return saved["targets"], saved["nats"]


@dataclass(eq=False)
class Entry:
    """A variant's runs, one for each seed."""

    name: str
    runs: list[Run]
    repeats: list[Run] = field(default_factory=list)  # of a seed that it has already, which are no new evidence
    facts: Row = field(default_factory=dict)  # about its model
    speeds: dict[str, list[float]] = field(default_factory=dict)  # tokens per second in each round, by what was timed

    @property
    def kind(self) -> str:
        return attention_name(self.runs[0].config["attention"])

    def by_seed(self, figure: str) -> dict[int, float]:
        return {run.seed: value for run in self.runs if (value := run.figures.get(figure)) is not None}

    def mean(self, figure: str) -> float | None:
        values = self.by_seed(figure).values()
        return fmean(values) if len(values) == len(self.runs) else None

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """A few positions in the context, and the mean validation loss around each."""
        positions, losses = np.mean([by_position(*run.loss_by_position) for run in self.runs], 0)
        return positions, losses

    def cells(self) -> list[Cell]:
        """Needle cells with the seeds' samples pooled."""
        return [
            replace(
                alike[0],
                accuracy=fmean(cell.accuracy for cell in alike),
                log_probability=fmean(cell.log_probability for cell in alike),
            )
            for alike in zip(*(run.cells for run in self.runs), strict=True)
        ]


def group(runs: list[Run]) -> list[Entry]:
    """Each distinct configuration, named by its attention and by what sets it apart from others of that attention."""
    alike = defaultdict(list)
    for run in runs:
        alike[json.dumps(_identity(run), sort_keys=True)].append(run)
    entries = []
    for same in alike.values():
        seeds = [run.seed for run in same]
        firsts = [run for index, run in enumerate(same) if seeds.index(run.seed) == index]
        entries.append(Entry("", firsts, [run for run in same if run.folder not in [x.folder for x in firsts]]))
    for entry in entries:
        own = _identity(entry.runs[0])
        keys = differing([_identity(other.runs[0]) for other in entries if other.kind == entry.kind])
        ends = [key.rpartition(".")[2] for key in keys]
        labels = [f"{end if ends.count(end) == 1 else key}={own.get(key)}" for key, end in zip(keys, ends, strict=True)]
        entry.name = " ".join([entry.kind, *labels])
    return entries


def _identity(run: Run) -> Row:
    return run.settings | {"code": digest(run.about["code"]) if run.about.get("code") else "unknown"}


def differing(settings: list[Row]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if len({str(one.get(key)) for one in settings}) > 1]
