"""The Lightning module: one optimizer step from the batch of that step.

Lightning always starts at its step 0 and runs the steps that are left. Ours is the only position that is saved, so
a resume does not depend on Lightning's counters, which go stale when the devices or the accumulation change.
"""

import signal
import zlib
from dataclasses import dataclass
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from skimlm.data.batches import Batch, TrainingBatches
from skimlm.data.mixture import Mixture
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.evaluation.loss import token_losses
from skimlm.hardware import pick_device, pick_dtype
from skimlm.model.decoder import Decoder
from skimlm.training.config import RunConfig
from skimlm.training.optimizer import Optimizer, learning_rate
from skimlm.training.plan import Plan
from skimlm.training.stopping import STOP_SIGNALS


@dataclass(frozen=True)
class Placement:
    """How a step's batch is spread over devices and passes."""

    device: torch.device
    dtype: torch.dtype
    devices: int
    micro_batch: int
    accumulation: int

    @classmethod
    def of(cls, config: RunConfig) -> "Placement":
        trainer, data, device = config.trainer, config.data, pick_device(config.trainer.accelerator)
        available = torch.cuda.device_count() if device.type == "cuda" else None
        devices = (available or 1) if trainer.devices == "auto" else trainer.devices
        if available and devices > available:
            raise UserError(f"trainer.devices={devices}, but torch sees {available} GPUs: lower it")
        if data.batch_size % devices:
            raise UserError(
                f"a batch of {data.batch_size} sequences cannot be shared among trainer.devices={devices}: "
                f"make data.batch_tokens a multiple of {devices * data.seq_len}"
            )
        each, most = data.batch_size // devices, max(trainer.micro_batch_tokens // data.seq_len, 1)
        micro_batch = max(size for size in range(1, min(each, most) + 1) if each % size == 0)
        return cls(device, pick_dtype(trainer.precision, device), devices, micro_batch, each // micro_batch)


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
        loss = (token_losses(self.model, batch) * batch.weights).sum()
        self._losses.append(loss.detach())
        return loss * (self.placement.accumulation * self.placement.devices)  # Lightning and DDP each take a mean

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
