"""The pictures of a comparison. Each is saved as PNG and PDF. A line is the mean over seeds, and a band their range."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from skimlm.comparison.runs import Entry, Run
from skimlm.evaluation.needle.pictures import LEGEND, draw_map
from skimlm.system.plots import picture, short_number

POSITION_BINS = 8
COSTS = "training tokens/s", "decoding tokens/s", "peak MB", "cache kB"


def draw_all(out: Path, entries: list[Entry]) -> Iterator[tuple[str, Path]]:
    """Headings and PNG files."""

    def files(name: str) -> tuple[Path, Path]:
        return out / f"{name}.png", out / f"{name}.pdf"

    with picture(*files("loss"), columns=3, size=(3.9, 3.3)) as (row,):
        _losses(row, entries)
    yield "Validation loss", files("loss")[0]
    with picture(*files("loss_by_position"), columns=2, size=(5.85, 3.3)) as (row,):
        _positions(row, entries)
    yield "Loss by position in the context", files("loss_by_position")[0]
    for task in dict.fromkeys(cell.task for cell in entries[0].cells()):
        with picture(*files(f"needle_{task}"), columns=len(entries), size=(2.95, 3.1)) as (row,):
            for axes, entry in zip(row, entries, strict=True):
                draw_map(axes, [cell for cell in entry.cells() if cell.task == task])
                axes.set_title(entry.name)
                axes.label_outer()
            axes.figure.supxlabel(LEGEND if len(entries) > 1 else LEGEND.replace("    ", "\n"), fontsize=8)
        yield f"Needles, {task}: exact match", files(f"needle_{task}")[0]
    with picture(*files("costs"), columns=len(COSTS), size=(2.95, 2.6)) as (row,):
        for axes, figure in zip(row, COSTS, strict=True):
            _bars(axes, entries, figure)
    yield "Speed and memory", files("costs")[0]


def _bars(axes: Any, entries: list[Entry], figure: str) -> None:
    """A dot for each seed."""
    for place, entry in enumerate(entries):
        values = entry.values(figure)
        axes.bar(place, np.mean(values), color=f"C{place}")
        axes.plot([place] * len(values), values, "k.", markersize=3)
    axes.set_xticks(range(len(entries)), [entry.name for entry in entries])
    axes.yaxis.set_major_formatter(short_number)
    axes.set_title(figure)


def _band(axes: Any, x: Any, curves: Any, name: str) -> None:
    (line,) = axes.plot(x, np.mean(curves, 0), marker=".", label=name)
    axes.fill_between(x, np.min(curves, 0), np.max(curves, 0), color=line.get_color(), alpha=0.2, linewidth=0)
    axes.grid(alpha=0.25)


def _losses(row: Any, entries: list[Entry]) -> None:
    for entry in entries:
        validated = [{x["step"]: x for x in run.rows if x.get("val/loss") is not None} for run in entry.runs]
        steps = sorted(set.intersection(*map(set, validated)))
        losses, tokens, seconds = (
            np.array([[rows[step][key] for step in steps] for rows in validated])
            for key in ("val/loss", "tokens", "seconds")
        )
        for axes, x in zip(
            row, (tokens[0], tokens[0] * entry.runs[0].about["flops_per_token"], seconds.mean(0)), strict=True
        ):
            _band(axes, x, losses, entry.name)
    for axes, label in zip(row, ("tokens", "FLOPs", "seconds of training"), strict=True):
        axes.set_xlabel(label)
        axes.xaxis.set_major_formatter(short_number)
    row[0].set_ylabel("nats per token")
    row[0].legend()


def _binned(run: Run) -> tuple[np.ndarray, np.ndarray]:
    targets, nats = map(np.array, run.loss_by_position())
    bins = np.arange(len(targets)) * min(POSITION_BINS, len(targets)) // len(targets)
    counts = np.bincount(bins, targets)
    seen = counts > 0
    positions, losses = (np.bincount(bins, x)[seen] / counts[seen] for x in (targets * np.arange(len(targets)), nats))
    return positions, losses


def _positions(row: Any, entries: list[Entry]) -> None:
    baseline = _binned(entries[0].runs[0])[0], np.mean([_binned(run)[1] for run in entries[0].runs], 0)
    for entry in entries:
        x = _binned(entry.runs[0])[0]
        curves = np.array([_binned(run)[1] for run in entry.runs])
        _band(row[0], x, curves, entry.name)
        _band(row[1], x, curves - np.interp(x, *baseline), entry.name)
    row[0].set(xlabel="position", ylabel="nats per token")
    row[1].set(xlabel="position", ylabel=f"minus {entries[0].name}'s")
    row[0].legend()
