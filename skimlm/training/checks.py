"""The evaluations that run during training. Each returns metrics for the current step's row."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from statistics import fmean

import torch

from skimlm.data.batches import Batch, validation_batches
from skimlm.evaluation.loss import mean_gates, validation_metrics, validation_sums
from skimlm.evaluation.needle import Search
from skimlm.evaluation.needle_report import publish
from skimlm.evaluation.subject import Subject
from skimlm.hardware import autocast
from skimlm.paths import write_text
from skimlm.run_folder import Row
from skimlm.tracking import Tracker
from skimlm.training import sharding
from skimlm.training.module import LanguageModel


@contextmanager
def evaluating(module: LanguageModel) -> Iterator[None]:
    module.model.eval()
    # Evaluation has shapes of its own, and is too short to repay compiling them.
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        autocast(module.placement.device, module.placement.dtype),
    ):
        yield
    module.model.train()
    sharding.release(module.model)


def validate(module: LanguageModel) -> Row:
    """The ranks share the batches, so all of them must call this."""
    data = module.config.data
    placement = module.placement
    separator = module.tokenizer.separator_id

    def batches() -> Iterator[Batch]:
        ends = separator if data.mask_documents else None
        return validation_batches(module.mixture.validation, data.seq_len, placement.micro_batch, ends)

    with evaluating(module):
        mine = _share(batches(), module.global_rank, placement.devices)
        sums = validation_sums(module.model, mine, data.seq_len, separator)
        gates = mean_gates(module.model, next(batches()))
    sums = module.trainer.strategy.reduce(sums, reduce_op="sum")
    if module.global_rank == 0:
        by_position = {"step": module.step, "targets": sums[0].tolist(), "nats": sums[1].tolist()}
        write_text(module.plan.folder.positions_file, json.dumps(by_position))
    return validation_metrics(sums, module.mixture.validation_texts) | gates


def _share(batches: Iterator[Batch], rank: int, ranks: int) -> Iterator[Batch]:
    """Sharded weights need every rank in every pass, so one that has no batch left repeats one with no weight."""
    while turn := list(islice(batches, ranks)):
        yield turn[rank] if rank < len(turn) else turn[0]._replace(weights=torch.zeros_like(turn[0].weights))


def needle_search(module: LanguageModel) -> Search:
    """Raises if the run's grid cannot be evaluated."""
    config, folder = module.config, module.plan.folder
    subject = Subject(
        module.model, module.tokenizer, config.attention, config.data.seq_len, config.plain(), module.step, folder
    )
    return Search(subject, module.config.needle, module.mixture.validation_excerpt)


def find_needles(module: LanguageModel, tracker: Tracker) -> Row:
    search = needle_search(module)
    with evaluating(module):
        cells = [search.score(*place) for place in search.places()]
        if module.global_rank == 0:
            out = module.plan.folder.path / "needle" / f"step_{module.step:06d}"
            publish(search, cells, out, tracker, look_inside=not module.placement.sharded)
    return {
        f"needle/{task}/{measure}": fmean(cell[measure] for cell in cells if cell["task"] == task)
        for task in search.grid.tasks
        for measure in ("accuracy", "log_probability")
    }
