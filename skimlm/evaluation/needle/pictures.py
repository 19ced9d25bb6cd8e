"""Heat maps of a needle grid, and a look inside the attention on one prompt."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from skimlm.data.puzzles import Episode
from skimlm.evaluation.needle.cell import MEASURES, Cell
from skimlm.model.decoder import Decoder
from skimlm.model.generation import SHORTEST_CHUNK
from skimlm.system.plots import picture

LEGEND = "* past the training length    † within reach of the stacked windows alone"
BINS = 128  # along the queries and the keys, in the picture of one prompt
MOST_LAYERS = 4


def draw_map(axes: Any, cells: list[Cell], measure: str = "accuracy") -> Any:
    """One task's cells: depth down, length across."""
    lengths, depths = (sorted({getattr(cell, key) for cell in cells}) for key in ("length", "depth"))
    values = np.full((len(depths), len(lengths)), np.nan)
    lowest, highest = (0, 1) if measure == "accuracy" else (min(-12, *(getattr(cell, measure) for cell in cells)), 0)
    for cell in cells:
        x = lengths.index(cell.length)
        y = depths.index(cell.depth)
        value = getattr(cell, measure)
        values[y, x] = value
        colour = "black" if value > (lowest + highest) / 2 else "white"
        label = f"{value:.2f}{'†' if cell.within_window_reach else ''}"
        axes.text(
            x, y, label, ha="center", va="center", color=colour, fontsize="medium" if len(lengths) < 8 else "small"
        )
    past = {cell.length for cell in cells if cell.past_training_length}
    axes.set_xticks(range(len(lengths)), [f"{length:,}{'*' if length in past else ''}" for length in lengths])
    axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
    axes.set(xlabel="prompt length (tokens)", ylabel="depth (0 start, 1 question)")
    return axes.imshow(values, vmin=lowest, vmax=highest, cmap="viridis", aspect="auto")


def draw_task(path: Path, cells: list[Cell], title: str) -> None:
    with picture(path, columns=2, size=(4.8, 3.8)) as (row,):
        titles = f"exact match, {cells[0].samples} samples a cell", "log-probability of the answer (nats)"
        for axes, measure, name in zip(row, MEASURES, titles, strict=True):
            axes.figure.colorbar(draw_map(axes, cells, measure), ax=axes)
            axes.set_title(name)
        axes.figure.suptitle(title)
        axes.figure.supxlabel(LEGEND, fontsize=8)


@torch.inference_mode()
def draw_inside(path: Path, model: Decoder, episode: Episode, title: str) -> None:
    """For some layers: which keys each query selected, and the gates along the prompt."""
    ids = torch.from_numpy(episode.ids[None]).to(model.device)
    cache = model.new_cache()
    chunks = [model.inspect(chunk, cache=cache)[1] for chunk in ids.split(SHORTEST_CHUNK, 1)]
    layers = [layer for layer, insight in chunks[0].items() if insight.selection]
    length = ids.shape[1]
    layers = [layers[i] for i in np.linspace(0, len(layers) - 1, min(len(layers), MOST_LAYERS)).round().astype(int)]
    bins = np.arange(length) * min(length, 4 * BINS) // length
    gated = any(chunks[0][layer].gates for layer in layers)
    with picture(path, rows=1 + gated, columns=len(layers), size=(4.4, 3.2)) as grid:
        for layer, (top, *below) in zip(layers, grid.T, strict=True):
            selections = [selection for chunk in chunks if (selection := chunk[layer].selection)]
            size = selections[0].block_size
            blocks = torch.cat([x.blocks[0] for x in selections]).cpu().numpy()
            merged = -(-length // (size * BINS))  # blocks in a column of the picture
            counts = np.zeros((bins[-1] + 1, -(-length // (size * merged))))
            np.add.at(counts, (bins[np.nonzero(blocks >= 0)[0]], blocks[blocks >= 0] // merged), 1)
            shares = counts / (np.bincount(bins)[:, None] * blocks.shape[1] * merged)
            extent = 0, counts.shape[1] * size * merged, length, 0
            image = top.imshow(shares, vmin=0, vmax=1, cmap="Blues", aspect="auto", extent=extent, interpolation="none")
            top.axvline(episode.needle.start, color="crimson", linewidth=1, label="needle")
            top.axhline(episode.answers[0].start - 1, color="darkorange", linewidth=1, label="end of the question")
            top.set(title=f"layer {layer}", xlabel="key position", ylabel="query position", xlim=(0, length))
            for branch in chunks[0][layer].gates:
                gate = torch.cat([chunk[layer].gates[branch][0] for chunk in chunks]).float().mean(1).cpu().numpy()
                means = [np.bincount(bins, values) / np.bincount(bins) for values in (np.arange(length), gate)]
                below[0].plot(*means, label=branch, linewidth=0.8)
                below[0].set(xlabel="query position", ylabel="gate, mean over heads", ylim=(0, 1), xlim=(0, length))
            if below:
                below[0].set_visible(bool(chunks[0][layer].gates))
        top.figure.colorbar(image, ax=top, label="share of groups that read the block")
        grid[0, 0].legend(loc="upper right")
        if gated:
            first = next(axes for axes in grid[1] if axes.get_visible())
            first.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)
        top.figure.suptitle(title)
