"""The Lightning module: one optimizer step from the batch of that step.

Lightning always starts at its step 0 and runs the steps that are left. Ours is the only position that is saved, so
a resume does not depend on Lightning's counters, which go stale when the devices or the accumulation change.
"""

import signal
import zlib
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from skimlm.data.batches import Batch, TrainingBatches
from skimlm.data.mixture import Mixture
from skimlm.data.tokenizer import Tokenizer
from skimlm.evaluation.loss import training_loss
from skimlm.model.decoder import Decoder
from skimlm.training import sharding
from skimlm.training.optimizer import Optimizer, learning_rate
from skimlm.training.placement import Placement
from skimlm.training.plan import Plan
from skimlm.training.stopping import STOP_SIGNALS


class LanguageModel(L.LightningModule):
    optimizer: Optimizer

    def __init__(
        self, plan: Plan, model: Decoder, tokenizer: Tokenizer, mixture: Mixture, placement: Placement
    ) -> None:
        super().__init__()
        self.plan, self.config, self.placement = plan, plan.config, placement
        self.model, self.tokenizer, self.mixture = model, tokenizer, mixture
        self.batches = TrainingBatches(
            mixture, self.config.data, tokenizer, self.config.seed, self.config.trainer.max_steps, placement.micro_batch
        )
        self._losses: list[Tensor] = []
        self.lr, self.loss_and_norm = 0.0, torch.empty(0)  # of the latest step

    @property
    def step(self) -> int:
        """Optimizer steps finished, over the whole run."""
        return self.plan.first_step + self.global_step

    def train_dataloader(self) -> DataLoader[Batch]:
        config, devices = self.config, self.placement.devices
        first, end = (step * devices * self.placement.accumulation for step in (self.step, config.trainer.max_steps))
        return DataLoader(
            self.batches,
            batch_size=None,
            sampler=range(first + self.global_rank, end, devices),
            num_workers=config.data.workers,
            worker_init_fn=_ignore_stop_signals,
            pin_memory=self.device.type == "cuda",
        )

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        # Dropout then repeats after a resume, with no generator state to save.
        place = self.config.seed, self.step, batch_index % self.placement.accumulation, self.global_rank
        torch.manual_seed(zlib.crc32(str(place).encode()))
        loss = training_loss(self.model, batch, self.placement.compile)
        self._losses.append(loss.detach())
        return loss * (self.placement.accumulation * self.placement.devices)  # Lightning and DDP each take a mean

    def configure_model(self) -> None:
        self.model.train().recompute = self.config.trainer.recompute
        if self.placement.compile:
            self.model.compile_layers()
        if self.placement.sharded:
            sharding.shard(self.model, self.device_mesh)

    def configure_optimizers(self) -> Optimizer:
        self.optimizer = Optimizer(self.model, self.config.optimizer)
        if self.plan.checkpoint:
            self.optimizer.load_named_state(self.plan.checkpoint.optimizer_state)
        return self.optimizer

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        loss = self.trainer.strategy.reduce(torch.stack(self._losses).sum(), reduce_op="sum")
        self._losses.clear()
        self.lr = learning_rate(self.config.optimizer, self.step + 1, self.config.trainer.max_steps)
        self.loss_and_norm = torch.stack([loss, self.optimizer.prepare(self.lr, loss)])


def _ignore_stop_signals(worker: int) -> None:
    """A scheduler signals every process of a job, and the step in progress still needs its batches."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
