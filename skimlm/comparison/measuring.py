"""Measuring what training did not, on the same text and prompts for every run."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from skimlm.comparison.fairness import why_not_sparse
from skimlm.comparison.request import digest
from skimlm.comparison.runs import Entry, Run
from skimlm.comparison.timing import Contestant, time_in_turns
from skimlm.evaluation.context import TextScore, score_text, usual_distance
from skimlm.evaluation.needle.grid import Grid
from skimlm.evaluation.needle.report import evaluate
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.model.build import build_model
from skimlm.model.decoder import Decoder
from skimlm.model.flops import parameters_in_use, work_against_dense
from skimlm.runs.code import changed_modules, code_digests
from skimlm.runs.folder import Row, read_json
from skimlm.runs.load_settings import LoadSettings
from skimlm.runs.loaded_model import LoadedModel
from skimlm.system.paths import is_writable, write_text
from skimlm.training.config import RunConfig

TIMING_SHARE = 0.02  # of the time that the runs took, unless the fewest rounds take longer


def measure(
    entries: list[Entry], grid_changes: dict[str, Any], far_distance: int | None, loading: dict[str, Any], out: Path
) -> str:
    """Fills in the entries and their runs. The first entry's text and grid serve all. Returns the timing's hardware."""
    first = entries[0].runs[0]
    text = first.folder.read_validation()
    grid = Grid(**Grid.settings_of(first.config) | grid_changes).with_lengths_for(first.length)
    distance = far_distance or _beyond_the_windows(entries, loading["trust_code"])
    contestants = []
    for entry in entries:
        for run in entry.runs:
            print(f"Evaluating {run.folder.path}", flush=True)
            loaded = LoadedModel.load(LoadSettings(checkpoint=str(run.folder.path), **loading))
            place = _places(run, out)
            run.cells, _ = evaluate(NeedleTest(loaded, grid, text), place("needle"), run.folder)
            run.score = _kept_score(loaded, text, run.length, distance, place("score"))
        entry.facts = _facts(loaded.model, entry)
        contestants.append(Contestant(loaded, text))
    seconds = TIMING_SHARE * sum(run.rows[-1]["seconds"] for entry in entries for run in entry.runs)
    hardware = time_in_turns(contestants, seconds)
    for entry, contestant in zip(entries, contestants, strict=True):
        entry.speeds = contestant.speeds
        entry.facts["cache kB"] = contestant.cache_bytes / 1e3
    return hardware


def _places(run: Run, out: Path) -> Callable[[str], Path]:
    """Results go into the run's folder, or beside the report if that is read-only."""
    path = run.folder.path.resolve()
    return lambda kind: path / kind if is_writable(path / kind) else out / kind / f"{path.name}-{digest(path)}"


def _beyond_the_windows(entries: list[Entry], trust_code: bool) -> int:
    length = entries[0].runs[0].length
    configs = [RunConfig.parse(entry.runs[0].config) for entry in entries]
    with torch.device("meta"):
        models = [build_model(x.model, x.attention, 1, trust_code=trust_code) for x in configs]
    windows = [attention.local_reach + 1 for model in models for attention in model.attentions()]
    return max([usual_distance(length), *(window for window in windows if window <= length / 2)])


def _kept_score(loaded: LoadedModel, text: str, length: int, distance: int, folder: Path) -> TextScore:
    file = folder / "kept" / f"{loaded.identity([text, length, distance])}.json"
    if not file.exists():
        write_text(file, json.dumps(asdict(score_text(loaded.model, loaded.tokenizer, text, length, distance))))
    return TextScore(**read_json(file))


def _facts(model: Decoder, entry: Entry) -> Row:
    length = entry.runs[0].length
    tables = sum(weight.numel() for weight in {model.embedding.weight, model.head.weight})
    code = code_digests(model)
    return {
        "work": work_against_dense(model, length),
        "not sparse": why_not_sparse(model, length),
        "parameters without embeddings": parameters_in_use(model, length) - tables,
        "changed code": sorted({x for run in entry.runs for x in changed_modules(run.about.get("code", {}), code)}),
    }
