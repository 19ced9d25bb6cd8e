"""Reading finished runs, grouping them by seed, and measuring what training did not."""

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from skimlm.data.puzzles import stretch
from skimlm.errors import UserError
from skimlm.evaluation.needle.cell import Cell
from skimlm.evaluation.needle.grid import Grid
from skimlm.evaluation.needle.report import evaluate
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.model.decoder import Decoder
from skimlm.model.generation import prefill, stream
from skimlm.runs.folder import Row, RunFolder, read_json
from skimlm.runs.load_settings import LoadSettings
from skimlm.runs.loaded_model import LoadedModel
from skimlm.settings import attention_name, flatten
from skimlm.system.paths import is_writable

DECODE_STEPS = 32
MOST_REPLIES = 16
DECODE_SECONDS = 1.0
# These change how a run is watched or placed, and not what it learns.
INCIDENTAL = (
    "seed",
    "logger.",
    "checkpoint.",
    "needle.",
    "data.workers",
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
    decoding: Row = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Run":
        folder = RunFolder(path)
        if not (folder.config_file.exists() and folder.about_file.exists()):
            raise UserError(f"{path} is not a run folder: name folders that train.py wrote")
        run = cls(folder, folder.read_config(), folder.read_about(), folder.read_metrics())
        if (
            run.config["trainer"]["max_steps"] not in folder.saved_steps()
            or not run.rows
            or "val/loss" not in run.rows[-1]
        ):
            raise UserError(f"{path} has not finished: resume it, or leave it out")
        return run

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in flatten(self.config).items() if not key.startswith(INCIDENTAL)}

    @property
    def figures(self) -> Row:
        return self._training_figures | self.decoding

    @cached_property
    def _training_figures(self) -> Row:
        last = self.rows[-1]
        return {
            "validation loss": last["val/loss"],
            "bits per byte": last["val/bits_per_byte"],
            "parameters": self.about["parameters"],
            "training tokens/s": median(row["tokens_per_second"] for row in self.rows),
            "peak MB": max(row["peak_memory_bytes"] for row in self.rows) / 1e6,
        }

    def loss_by_position(self) -> tuple[list[float], list[float]]:
        saved = read_json(self.folder.positions_file)
        return saved["targets"], saved["nats"]

    def evaluate(self, grid: Grid, haystack: str, loading: dict[str, Any], decode_length: int, spare: Path) -> None:
        """The needle results go into the run's folder, or into `spare` if that is read-only."""
        loaded = LoadedModel.load(LoadSettings(checkpoint=str(self.folder.path), **loading))
        test = NeedleTest(loaded, grid, haystack)
        out = self.folder.path / "needle"
        self.cells, _ = evaluate(test, out if is_writable(out) else spare, self.folder)

        model = loaded.model
        prompt = stretch(test.haystack, 0, decode_length).tolist()
        with torch.inference_mode():
            cache = model.new_cache(decode_length)
            prefill(model, [prompt], cache)
        self.decoding = {"decoding tokens/s": _decoding_speed(model, prompt), "cache kB": cache.nbytes / 1e3}


def _decoding_speed(model: Decoder, prompt: list[int]) -> float:
    """The best of several replies, because a small model's is so short that any other work on the machine skews it."""
    steps: list[float] = []
    deadline = time.perf_counter() + DECODE_SECONDS
    while not steps or (len(steps) < MOST_REPLIES and time.perf_counter() < deadline):
        stamps = [time.perf_counter() for _ in stream(model, [prompt[:-DECODE_STEPS] or prompt], DECODE_STEPS)]
        steps.append(median(after - before for before, after in pairwise(stamps)))
    return 1 / min(steps)


@dataclass
class Entry:
    """Runs that differ in their seed alone."""

    name: str
    runs: list[Run]

    def values(self, figure: str) -> list[float]:
        return [run.figures[figure] for run in self.runs]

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
    alike = defaultdict(list)
    for run in runs:
        alike[json.dumps(run.settings, sort_keys=True)].append(run)
    return [Entry(attention_name(same[0].config["attention"]), same) for same in alike.values()]


def best_of_each(entries: list[Entry]) -> list[Entry]:
    """By bits per byte, which compares across tokenizers. Dense comes first, as the baseline."""
    names = sorted(dict.fromkeys(entry.name for entry in entries), key=lambda name: name != "dense")
    figure = "bits per byte" if all(all(x.values("bits per byte")) for x in entries) else "validation loss"
    if figure != "bits per byte" and len({x.runs[0].config["data"]["tokenizer"] for x in entries}) > 1:
        raise UserError("these runs have different tokenizers, and one loses text, so no loss compares: leave it out")
    return [min((x for x in entries if x.name == name), key=lambda x: fmean(x.values(figure))) for name in names]
