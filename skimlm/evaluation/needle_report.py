"""Running a needle grid to the end, and writing it down: results, a table and pictures."""

import hashlib
import json
from pathlib import Path
from typing import get_args

from skimlm.data.config import Task
from skimlm.evaluation.needle import Search
from skimlm.evaluation.needle_pictures import LEGEND, draw_inside, draw_task
from skimlm.paths import is_writable, taking_turns, write_text
from skimlm.run_folder import Row, RunFolder, read_json
from skimlm.terminal import csv_text, progress_bar, table
from skimlm.tracking import Tracker

PICTURES = [f"{name}.png" for name in (*get_args(Task), "selection")]


def evaluate(search: Search, out: Path, logged_to: RunFolder | None) -> tuple[list[Row], list[Path]]:
    """The cells and the pictures. `logged_to` is the run whose wandb run gets them."""
    with taking_turns(out / ".lock", f"scoring needles in {out}"):
        cells = score_all(search, out)
        with Tracker(logged_to if logged_to and is_writable(logged_to.path) else None) as tracker:
            return cells, publish(search, cells, out, tracker)


def score_all(search: Search, out: Path) -> list[Row]:
    """Each cell is kept under `out/cells` as it finishes, and is never scored again for the same weights and setup."""
    identity = json.dumps([search.subject.weights_digest(), search.setup], sort_keys=True)
    kept = out / "cells" / f"{hashlib.sha256(identity.encode()).hexdigest()[:16]}.json"
    known = read_json(kept)["cells"] if kept.exists() else []
    by_place = {(cell["task"], cell["length"], cell["depth"]): cell for cell in known}
    places = search.places()
    with progress_bar("needles", sum(length for _, length, _ in places)) as bar:
        for place in places:
            if place not in by_place:
                by_place[place] = search.score(*place)
                _write_results(kept, search, list(by_place.values()))
                _write_results(out / "results.json", search, [by_place[x] for x in places if x in by_place])
            bar.update(place[1])
    return [by_place[place] for place in places]


def _write_results(path: Path, search: Search, cells: list[Row]) -> None:
    precision = str(search.subject.model.head.weight.dtype).removeprefix("torch.")
    write_text(path, json.dumps({**search.setup, "precision": precision, "cells": cells}, indent=1))


def publish(search: Search, cells: list[Row], out: Path, tracker: Tracker, look_inside: bool = True) -> list[Path]:
    """Returns the pictures."""
    subject, pictures = search.subject, {}
    _write_results(out / "results.json", search, cells)
    write_text(out / "results.csv", csv_text(flat_cells(cells)))
    for name in PICTURES:  # an earlier grid's would pass for this one's
        (out / name).unlink(missing_ok=True)
    for task in dict.fromkeys(cell["task"] for cell in cells):
        pictures[f"needle/{task}"] = path = out / f"{task}.png"
        draw_task(path, [cell for cell in cells if cell["task"] == task], f"{task}: {subject.title}")
    if look_inside and cells[0]["selected_by_layer"]:
        # The worst cell within the training length is the one that needs explaining.
        cell = min(cells, key=lambda c: (c["past_training_length"], c["accuracy"], -c["length"], abs(c["depth"] - 0.4)))
        episode, _ = next(search.problems(cell["task"], cell["length"], cell["depth"]))
        pictures["needle/selection"] = path = out / "selection.png"
        draw_inside(path, subject.model, episode, f"{cell['task']} at depth {cell['depth']:g}: {subject.title}")
    tracker.log_pictures(pictures, subject.step)
    tracker.log_table("needle/cells", flat_cells(cells), subject.step)
    return list(pictures.values())


def flat_cells(cells: list[Row]) -> list[Row]:
    return [
        {key: value for key, value in cell.items() if not isinstance(value, dict)}
        | {f"selected_in_layer_{layer}": share for layer, share in cell["selected_by_layer"].items()}
        for cell in cells
    ]


def _by_layer(shares: list[float]) -> str:
    if len(shares) <= 8:
        return " ".join(f"{share:.2f}" for share in shares)
    return f"mean {sum(shares) / len(shares):.2f}, best {max(shares):.2f}"


def describe(cells: list[Row]) -> str:
    selects = bool(cells[0]["selected_by_layer"])
    header = ["task", "length", "depth", "accuracy", "95% interval", "log-prob", "needle's block selected, by layer"]
    rows = [
        [
            cell["task"],
            f"{cell['length']:,}{'*' if cell['past_training_length'] else ' '}",
            f"{cell['depth']:.2f}{'†' if cell['within_window_reach'] else ' '}",
            f"{cell['accuracy']:.2f}",
            f"{cell['accuracy_low']:.2f} to {cell['accuracy_high']:.2f}",
            f"{cell['log_probability']:.2f}",
            _by_layer(list(cell["selected_by_layer"].values())),
        ]
        for cell in cells
    ]
    return f"{table(row if selects else row[:-1] for row in [header, *rows])}\n{LEGEND}"
