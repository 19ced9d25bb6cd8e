"""Running a needle grid to the end, and writing it down: results, a table and pictures."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from skimlm.data.config import Task
from skimlm.evaluation.needle.cell import Cell
from skimlm.evaluation.needle.pictures import LEGEND, draw_inside, draw_task
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.runs.folder import RunFolder, read_json
from skimlm.runs.tracking import Tracker
from skimlm.system.paths import is_writable, taking_turns, write_text
from skimlm.system.terminal import csv_text, progress_bar, table

PICTURES = [f"{name}.png" for name in (*get_args(Task), "selection")]


def evaluate(test: NeedleTest, out: Path, logged_to: RunFolder | None) -> tuple[list[Cell], list[Path]]:
    """The cells and the pictures. `logged_to` is the run whose wandb run gets them."""
    with taking_turns(out / ".lock", f"scoring needles in {out}"):
        cells = score_all(test, out)
        with Tracker(logged_to if logged_to and is_writable(logged_to.path) else None) as tracker:
            return cells, publish(test, cells, out, tracker)


def score_all(test: NeedleTest, out: Path) -> list[Cell]:
    """Each cell is kept under `out/cells` as it finishes, and is never scored again for the same model and setup."""
    identity = test.loaded.identity(test.setup)
    kept = out / "cells" / f"{identity}.json"
    known = [Cell(**cell) for cell in read_json(kept)["cells"]] if kept.exists() else []
    by_place = {(cell.task, cell.length, cell.depth): cell for cell in known}
    places = test.places()
    with progress_bar("needles", sum(length for _, length, _ in places)) as bar:
        for place in places:
            if place not in by_place:
                by_place[place] = test.score(*place)
                _write_results(kept, test, list(by_place.values()))
                _write_results(out / "results.json", test, [by_place[x] for x in places if x in by_place])
            bar.update(place[1])
    return [by_place[place] for place in places]


def _write_results(path: Path, test: NeedleTest, cells: list[Cell]) -> None:
    precision = str(test.loaded.model.head.weight.dtype).removeprefix("torch.")
    write_text(path, json.dumps({**test.setup, "precision": precision, "cells": list(map(asdict, cells))}, indent=1))


def publish(test: NeedleTest, cells: list[Cell], out: Path, tracker: Tracker, look_inside: bool = True) -> list[Path]:
    """Returns the pictures."""
    loaded = test.loaded
    pictures = {}
    _write_results(out / "results.json", test, cells)
    write_text(out / "results.csv", csv_text([cell.flat() for cell in cells]))
    for name in PICTURES:  # an earlier grid's would pass for this one's
        (out / name).unlink(missing_ok=True)
    for task in dict.fromkeys(cell.task for cell in cells):
        pictures[f"needle/{task}"] = path = out / f"{task}.png"
        draw_task(path, [cell for cell in cells if cell.task == task], f"{task}: {loaded.title}")
    if look_inside and cells[0].selected_by_layer:
        # The worst cell within the training length is the one that needs explaining.
        cell = min(cells, key=lambda c: (c.past_training_length, c.accuracy, -c.length, abs(c.depth - 0.4)))
        episode, _ = next(test.problems(cell.task, cell.length, cell.depth))
        pictures["needle/selection"] = path = out / "selection.png"
        draw_inside(path, loaded.model, episode, f"{cell.task} at depth {cell.depth:g}: {loaded.title}")
    tracker.log_pictures(pictures, loaded.step)
    tracker.log_table("needle/cells", [cell.flat() for cell in cells], loaded.step)
    return list(pictures.values())


def _by_layer(shares: list[float]) -> str:
    if len(shares) <= 8:
        return " ".join(f"{share:.2f}" for share in shares)
    return f"mean {sum(shares) / len(shares):.2f}, best {max(shares):.2f}"


def describe(cells: list[Cell]) -> str:
    selects = bool(cells[0].selected_by_layer)
    header = ["task", "length", "depth", "accuracy", "95% interval", "log-prob", "needle's block selected, by layer"]
    rows = [
        [
            cell.task,
            f"{cell.length:,}{'*' if cell.past_training_length else ' '}",
            f"{cell.depth:.2f}{'†' if cell.within_window_reach else ' '}",
            f"{cell.accuracy:.2f}",
            f"{cell.accuracy_low:.2f} to {cell.accuracy_high:.2f}",
            f"{cell.log_probability:.2f}",
            _by_layer(list(cell.selected_by_layer.values())),
        ]
        for cell in cells
    ]
    return f"{table(row if selects else row[:-1] for row in [header, *rows])}\n{LEGEND}"
