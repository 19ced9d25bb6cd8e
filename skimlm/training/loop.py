"""The training loop."""

import math
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from skimlm.data.batches import Batch, TrainingBatches
from skimlm.model.loss import Losses
from skimlm.training import validation
from skimlm.training.learner import Learner
from skimlm.training.metrics import Metrics
from skimlm.training.optimizer import learning_rate
from skimlm.training.state import RunState
from skimlm.training.stopping import StopRequest, ignore_stop_signals


def fit(run: RunState, all_batches: TrainingBatches, metrics: Metrics, stop: StopRequest) -> None:
    config = run.config
    fabric = run.learner.fabric
    batches = _this_ranks_share(run, all_batches)
    fabric.call("on_train_start", run=run)
    while run.step < config.trainer.max_steps and not stop.exit_code:
        losses, norm = train_step(run.learner, batches, run.step, run.learner.placement.accumulation)
        run.step += 1
        fabric.call("on_step_end", run=run, loss=losses.text)
        time_to_log = metrics.note_step(losses, norm)

        last = run.step == config.trainer.max_steps
        stopping = not last and stop.agree()
        # A validation that is due still runs, or the log would differ from an unbroken run's.
        validating = last or run.step % config.trainer.validate_every_n_steps == 0
        finding_needles = config.needle.every_n_steps and (last or run.step % config.needle.every_n_steps == 0)
        time_to_save = run.step % config.checkpoint.every_n_steps == 0
        if not (time_to_log or validating or finding_needles or time_to_save or stopping):
            continue

        rows = metrics.collect()
        if validating:
            rows[-1] |= validation.validate(run)
        if finding_needles:
            rows[-1] |= validation.find_needles(run, metrics.tracker)
        metrics.write(rows)

        validates_finite = math.isfinite(rows[-1].get("val/loss", 0))
        if last and not validates_finite:
            raise metrics.diverged()
        healthy = validates_finite and not metrics.nonfinite_steps
        if (last or stopping or (time_to_save and healthy)) and not run.save(metrics.validation_losses):
            raise metrics.diverged()
        metrics.restart_clock()
    fabric.call("on_train_end", run=run)


def train_step(learner: Learner, batches: Iterator[Batch], step: int, passes: int) -> tuple[Losses, Tensor]:
    """One update from the next `passes` micro-batches. Returns the losses, and the gradients' norm before clipping."""
    fabric = learner.fabric
    config = learner.config
    parts = []
    for index in range(passes):
        batch = next(batches).to(fabric.device)
        # Dropout then repeats after a resume, with no generator state to save.
        torch.manual_seed(zlib.crc32(str((config.seed, step, index, fabric.global_rank)).encode()))
        # Sharded gradients are reduced in every pass, or each device would hold them whole.
        with fabric.no_backward_sync(learner.loss, enabled=index + 1 < passes and not learner.placement.sharded):
            part = learner.loss(batch)
            fabric.backward(part.total * fabric.world_size)  # a step's weights sum to 1, and the ranks take a mean
        parts.append([x if x is None else x.detach() for x in part])

    def over_the_step(values: tuple[Tensor, ...]) -> Tensor:
        return fabric.strategy.all_reduce(torch.stack(values).sum(), reduce_op="sum")

    text, attention = zip(*parts, strict=True)
    losses = Losses(over_the_step(text), None if part.attention is None else over_the_step(attention))
    norm = learner.optimizer.clip()
    lr = learning_rate(config.optimizer, step + 1, config.trainer.max_steps)
    learner.optimizer.update(lr, skip=~(losses.total + norm).isfinite())
    return losses, norm


def _this_ranks_share(run: RunState, batches: TrainingBatches) -> Iterator[Batch]:
    fabric = run.learner.fabric
    each_step = fabric.world_size * run.learner.placement.accumulation
    mine = range(run.step * each_step + fabric.global_rank, run.config.trainer.max_steps * each_step, fabric.world_size)
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=mine,
        num_workers=run.config.data.workers,
        worker_init_fn=ignore_stop_signals,
        pin_memory=fabric.device.type == "cuda",
    )
    return iter(loader)
