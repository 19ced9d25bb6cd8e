"""The evaluations that run during training. Each returns metrics for the current step's row."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from statistics import fmean

import torch

from skimlm.data.batches import Batch, validation_batches
from skimlm.evaluation.loss import attention_metrics, validation_metrics, validation_sums
from skimlm.evaluation.needle.cell import MEASURES
from skimlm.evaluation.needle.report import publish
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.runs.folder import Row
from skimlm.runs.loaded_model import LoadedModel
from skimlm.runs.tracking import Tracker
from skimlm.system.paths import write_text
from skimlm.training.state import RunState


def validate(run: RunState) -> Row:
    """The ranks share the batches, so all of them must call this."""
    learner = run.learner
    parts = run.mixture.validation_parts
    mine = []
    batches = partial(validation_batches, size=learner.placement.micro_batch, packed=run.mixture.packed)
    with learner.evaluating():
        for part in parts:
            share = _share(batches(part.rows), learner.fabric.global_rank, learner.fabric.world_size)
            mine.append(
                validation_sums(learner.model, share, run.config.data.seq_len, run.mixture.tokenizer.framing_ids)
            )
        inside = attention_metrics(learner.model, next(batches(parts[0].rows)))
    sums = learner.fabric.strategy.all_reduce(torch.stack(mine), reduce_op="sum").cpu()

    # Each source counts by its weight in the mix, however much validation text it could spare.
    targets = sums[:, 0].sum(1)
    scales = torch.tensor([part.weight for part in parts], dtype=torch.float64) * targets.sum() / targets
    weighted = (sums * scales[:, None, None]).sum(0)
    scaled_bytes = [scale * (part.text_bytes or 0) for scale, part in zip(scales.tolist(), parts, strict=True)]
    text_bytes = sum(scaled_bytes) if all(scaled_bytes) else None
    if run.is_first_rank:
        by_position = {"step": run.step, "targets": weighted[0].tolist(), "nats": weighted[1].tolist()}
        write_text(run.folder.positions_file, json.dumps(by_position))
    row = validation_metrics(weighted, text_bytes)
    for index, part in enumerate(parts if len(parts) > 1 else []):
        row |= validation_metrics(sums[index], part.text_bytes, f"val/source_{index}")
    return row | inside


def _share(batches: Iterator[Batch], rank: int, ranks: int) -> Iterator[Batch]:
    """Sharded weights need every rank in every pass, so one that has no batch left repeats one with no weight."""
    while turn := list(islice(batches, ranks)):
        yield turn[rank] if rank < len(turn) else turn[0]._replace(weights=torch.zeros_like(turn[0].weights))


def needle_test(run: RunState) -> NeedleTest:
    """Raises if the run's grid cannot be evaluated."""
    config = run.config
    length = max(config.data.seq_len, run.origin.get("length", 0))
    loaded = LoadedModel(
        run.learner.model, run.mixture.tokenizer, config.attention, length, config.plain(), run.step, run.folder
    )
    return NeedleTest(loaded, config.needle, run.mixture.validation_excerpt)


def find_needles(run: RunState, tracker: Tracker) -> Row:
    test = needle_test(run)
    with run.learner.evaluating():
        cells = [test.score(*place) for place in test.places()]
        if run.is_first_rank:
            out = run.folder.path / "needle" / f"step_{run.step:06d}"
            publish(test, cells, out, tracker, look_inside=not run.learner.placement.sharded)
    return {
        f"needle/{task}/{measure}": fmean(getattr(cell, measure) for cell in cells if cell.task == task)
        for task in test.grid.tasks
        for measure in MEASURES
    }
