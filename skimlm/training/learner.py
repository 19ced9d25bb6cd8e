"""A model and its optimizer, set up on this rank's device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from lightning.fabric import Fabric
from torch import nn

from skimlm.data.batches import Batch, TrainingBatches
from skimlm.data.rows import Row
from skimlm.data.tokenizer import Tokenizer
from skimlm.model.decoder import Decoder
from skimlm.model.loss import Losses, training_loss
from skimlm.system.hardware import autocast
from skimlm.training import sharding
from skimlm.training.config import RunConfig
from skimlm.training.optimizer import Optimizer
from skimlm.training.placement import Placement


class Loss(nn.Module):
    """DDP only sees a pass that goes through `forward`, and the decoder's own would make all the logits."""

    def __init__(self, model: Decoder, placement: Placement) -> None:
        super().__init__()
        self.model = model
        self.placement = placement

    def forward(self, batch: Batch) -> Losses:
        with autocast(self.placement.device, self.placement.dtype):
            return training_loss(self.model, *batch, compiled=self.placement.compile)


class Learner:
    def __init__(self, fabric: Fabric, placement: Placement, config: RunConfig, model: Decoder) -> None:
        self.fabric = fabric
        self.placement = placement
        self.config = config
        self.model = model.train()
        model.recompute = placement.recompute
        if placement.compile:
            model.compile_layers()
        self.loss = fabric.setup_module(Loss(model, placement), move_to_device=not placement.sharded)
        self.optimizer = Optimizer(model, config.optimizer)

    def batches(self, sample: Callable[[int, int], Row], packed: bool, tokenizer: Tokenizer) -> TrainingBatches:
        config = self.config
        return TrainingBatches(
            sample, packed, config.data, tokenizer, config.seed, config.trainer.max_steps, self.placement.micro_batch
        )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        # Evaluation has shapes of its own, and is too short to repay compiling them.
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            autocast(self.placement.device, self.placement.dtype),
        ):
            yield
        self.model.train()
        sharding.release(self.model)
