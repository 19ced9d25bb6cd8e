"""The pictures of a comparison, as PNG and PDF. Each is one column wide, and needs no colour to be read."""

import math
import textwrap
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from skimlm.comparison.findings import FAR, LOSS, Comparison, paired
from skimlm.comparison.runs import Entry
from skimlm.comparison.statistics import paired_difference
from skimlm.comparison.timing import DECODING, TRAINING
from skimlm.evaluation.context import by_position
from skimlm.evaluation.needle.pictures import LEGEND, draw_map
from skimlm.system.plots import COLUMN, legend_above, line_style, picture, short_number

LABEL_CHARS = 22  # in a line


def draw_all(out: Path, comparison: Comparison) -> Iterator[tuple[Path, str]]:
    """PNG files and their captions."""
    entries = comparison.entries
    base = comparison.base.name
    names_height = 0.13 * sum(_label(entry).count("\n") + 1 for entry in entries)

    def sheet(name: str, rows: int, height: float, columns: int = 1) -> AbstractContextManager[Any]:
        files = out / f"{name}.png", out / f"{name}.pdf"
        return picture(*files, rows=rows, columns=columns, size=(COLUMN / columns, height), printed=True)

    if any(comparison.difference(entry, LOSS) for entry in entries[1:]):
        with sheet("differences", 2, 0.55 + names_height) as grid:
            for axes, figure in zip(grid.flat, (LOSS, FAR), strict=True):
                _differences(axes, comparison, figure)
        yield out / "differences.png", f"Against {base}: the mean with its 95% interval, and a tick for each seed."
    with sheet("loss_by_position", 2, 1.7 + names_height / 4) as grid:
        _positions(grid[0, 0], grid[1, 0], comparison)
    yield out / "loss_by_position.png", f"Loss by position. A bar is the 95% interval of the difference from {base}."
    with sheet("loss", 3, 1.4 + names_height / 6) as grid:
        _losses(list(grid.flat), entries)
    yield out / "loss.png", "Validation loss in training, as the mean over seeds. Seconds are at the timed speed."
    if comparison.search.jobs:
        with sheet("rates", 1, 2.1 + names_height / 2) as ((axes,),):
            _rates(axes, comparison)
        yield out / "rates.png", "Loss against learning rate, on the tuning seed. A ring marks the chosen rate."
    for task in dict.fromkeys(cell.task for cell in entries[0].cells()):
        columns = min(len(entries), 2)
        with sheet(f"needle_{task}", math.ceil(len(entries) / columns), 1.55, columns) as grid:
            _needles(list(grid.flat), entries, task)
        yield out / f"needle_{task}.png", f"Needles, {task}: exact match, as the mean over seeds."
    with sheet("costs", 4, 0.45 + names_height) as grid:
        _costs(list(grid.flat), entries)
    yield out / "costs.png", "Speed and memory. A tick is one round of the timing, or one seed's peak."


def _label(entry: Entry) -> str:
    return textwrap.fill(entry.name, LABEL_CHARS)


def _list_names(axes: Any, entries: list[Entry]) -> None:
    axes.set_yticks(range(len(entries)), list(map(_label, entries)))
    axes.set_ylim(len(entries) - 0.5, -0.5)


def _differences(axes: Any, comparison: Comparison, figure: str) -> None:
    entries = [entry for entry in comparison.entries[1:] if comparison.difference(entry, LOSS)]
    for place, entry in enumerate(entries):
        if estimate := comparison.relative(entry, figure):
            value, low, high = estimate.scaled(100)
            ours, theirs = map(np.array, paired(figure, entry, comparison.base))
            axes.plot(100 * (ours - theirs) / theirs.mean(), [place] * len(ours), "|", color="grey")
            axes.plot([] if low is None else [low, high], [] if low is None else [place] * 2, "k-", linewidth=0.9)
            axes.plot(value, place, "ko", markersize=3)
    axes.axvline(0, color="grey", linewidth=0.6)
    _list_names(axes, entries)
    axes.set_xlabel(f"{figure}: change in %")


def _losses(panels: list[Any], entries: list[Entry]) -> None:
    for index, entry in enumerate(entries):
        validated = [{x["tokens"]: x["val/loss"] for x in run.rows if x.get("val/loss")} for run in entry.runs]
        tokens = np.array(sorted(set.intersection(*map(set, validated))))
        losses = np.mean([[by_tokens[count] for count in tokens] for by_tokens in validated], 0)
        speed = median(entry.speeds.get(TRAINING, [math.nan]))
        for axes, per_token in zip(panels, (1, entry.runs[0].about["flops_per_token"], 1 / speed), strict=True):
            axes.plot(tokens * float(per_token), losses, label=_label(entry), **line_style(index))
    for axes, label in zip(panels, ("tokens", "FLOPs", "seconds of training"), strict=True):
        axes.set(xlabel=label, ylabel="nats per token")
        axes.xaxis.set_major_formatter(short_number)
    legend_above(panels[0])


def _positions(top: Any, bottom: Any, comparison: Comparison) -> None:
    baseline = {run.seed: by_position(*run.loss_by_position)[1] for run in comparison.base.runs}
    for index, entry in enumerate(comparison.entries):
        positions, losses = entry.positions()
        top.plot(positions, losses, label=_label(entry), **line_style(index))
        if entry is not comparison.base and comparison.difference(entry, LOSS):
            runs = [run for run in entry.runs if run.seed in baseline]
            pairs = np.array([(by_position(*run.loss_by_position)[1], baseline[run.seed]) for run in runs])
            value, _, high = np.array([paired_difference(*pair) for pair in pairs.T], float).T
            # Side by side, so that the bars do not hide one another.
            shift = (index / len(comparison.entries) - 0.5) * positions[0] * 0.8
            bottom.errorbar(positions + shift, value, high - value, elinewidth=0.4, **line_style(index))
    bottom.axhline(0, color="black", linewidth=0.6)
    bottom.sharex(top)
    top.set(ylabel="nats per token")
    bottom.set(xlabel="position in the context", ylabel="minus the baseline's")
    legend_above(top)


def _rates(axes: Any, comparison: Comparison) -> None:
    search = comparison.search
    for index, entry in enumerate(comparison.entries):
        if entry.name in search.jobs:
            losses = search.losses(entry.name)
            best = search.best(entry.name)
            axes.plot(list(losses), list(losses.values()), label=_label(entry), **line_style(index))
            axes.plot(best, losses[best], "o", markersize=7, fillstyle="none", color="black", markeredgewidth=0.6)
    axes.set(xscale="log", xlabel="learning rate (none drawn where it diverged)", ylabel="validation loss")
    axes.set_xticks(list(losses), [f"{rate:g}" for rate in losses])
    axes.minorticks_off()
    legend_above(axes)


def _needles(panels: list[Any], entries: list[Entry], task: str) -> None:
    for axes, entry in zip(panels, entries, strict=False):
        draw_map(axes, [cell for cell in entry.cells() if cell.task == task])
        axes.set(title=_label(entry), xlabel="", ylabel="")
    for axes in panels[len(entries) :]:
        axes.set_axis_off()
    panels[0].figure.supylabel("depth (0 start, 1 question)", fontsize="medium")
    panels[0].figure.supxlabel("prompt length (tokens)\n" + LEGEND.replace("    ", "\n"), fontsize="medium")


def _costs(panels: list[Any], entries: list[Entry]) -> None:
    for axes, figure in zip(panels, (TRAINING, DECODING, "peak MB", "cache kB"), strict=True):
        for place, entry in enumerate(entries):
            values = entry.speeds.get(figure) or list(entry.by_seed(figure).values()) or [entry.facts.get(figure, 0)]
            axes.barh(place, median(values), color="0.75")
            if len(values) > 1:
                axes.plot(values, [place] * len(values), "k|", markersize=4, markeredgewidth=0.5)
        _list_names(axes, entries)
        axes.xaxis.set_major_formatter(short_number)
        axes.set_xlabel(figure)
