"""What a model makes of its context: the loss by position, and on tokens that could be copied from far back.

Splitting the loss by repeats follows Zoology (Arora et al., arXiv 2312.04927).
"""

import math
from dataclasses import dataclass

import numpy as np

from skimlm.data.batches import validation_batches
from skimlm.data.rows import Row, TextRows
from skimlm.data.tokenizer import Tokenizer
from skimlm.evaluation.loss import token_losses
from skimlm.model.decoder import Decoder
from skimlm.system.terminal import progress_bar

REPEAT_BYTES = 8  # a shorter run often recurs by chance
LEAST_DISTANCE = 64
POSITION_BINS = 8


def usual_distance(length: int) -> int:
    return max(length // 16, LEAST_DISTANCE)


def far_repeats(tokens: np.ndarray, run: int, distance: int) -> np.ndarray:
    """True for the last of `run` tokens in a row that occurred before, but not within `distance` tokens."""
    found = np.zeros(len(tokens), bool)
    if len(tokens) > run:
        runs = np.lib.stride_tricks.sliding_window_view(tokens, run)
        order = np.lexsort(runs.T)  # which is stable, so equal runs follow each other as in the text
        found[order[1:] + run - 1] = (runs[order[1:]] == runs[order[:-1]]).all(1) & (np.diff(order) >= distance)
    return found


def by_position(targets: list[float], nats: list[float]) -> tuple[np.ndarray, np.ndarray]:
    """The mean position and the mean loss of the targets in each of a few equal stretches of the context."""
    positions = np.arange(len(targets))
    bins = positions * min(POSITION_BINS, len(targets)) // len(targets)
    counts = np.bincount(bins, targets)
    seen = counts > 0
    return np.bincount(bins, positions * targets)[seen] / counts[seen], np.bincount(bins, nats)[seen] / counts[seen]


@dataclass(frozen=True)
class TextScore:
    targets: list[float]  # at each position
    nats: list[float]
    text_bytes: int | None  # None if the tokenizer loses some of the text
    run: int
    distance: int
    far_targets: float
    far_nats: float

    def figures(self) -> dict[str, float | None]:
        targets = sum(self.targets)
        nats = sum(self.nats)
        return {
            "loss": nats / targets,
            "bits per byte": nats / math.log(2) / self.text_bytes if self.text_bytes else None,
            "share of far repeats": self.far_targets / targets,
            "loss on far repeats": self.far_nats / self.far_targets if self.far_targets else None,
            "loss on the rest": (nats - self.far_nats) / (targets - self.far_targets),
        }


def score_text(
    model: Decoder, tokenizer: Tokenizer, text: str, length: int, distance: int, batch_tokens: int = 8192
) -> TextScore:
    """The text is cut into sequences of `length`, and every token but its first is a target once."""
    tokens = tokenizer.encode_batch([text])[0]
    text_bytes = len(text.encode())
    run = max(round(REPEAT_BYTES * len(tokens) / text_bytes), 2)
    start = np.array(tokenizer.start_ids, np.int64)  # a model that expects a BOS does far worse without it
    rows = [
        Row(np.append(start, row.tokens), np.append(0 * start, row.weights), np.zeros(length, bool))
        for row in TextRows(tokens, length - len(start), tokenizer, mask_documents=False).every_row()
    ]
    sums = np.zeros((4, length))
    with progress_bar(f"scoring at {length:,} tokens", len(rows)) as bar:
        for batch in validation_batches(rows, max(batch_tokens // length, 1), packed=False):
            weights = batch.weights.numpy()
            nats = token_losses(model, batch.to(model.device)).double().cpu().numpy() * weights
            far = np.stack([far_repeats(row, run, distance)[1:] for row in np.c_[batch.ids[:, :1], batch.targets]])
            sums += np.sum([weights, nats, weights * far, nats * far], 1)
            bar.update(min(len(weights), len(rows) - int(bar.n)))
    scored_bytes = text_bytes - len(tokenizer.decode(tokens[:1]).encode().replace("\ufffd".encode(), b"?"))
    kept_bytes = scored_bytes if tokenizer.keeps([text]) else None
    return TextScore(sums[0].tolist(), sums[1].tolist(), kept_bytes, run, distance, *sums[2:].sum(1).tolist())
