"""How a step's batch is spread over nodes, devices and passes."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import hydra
import torch
from hydra.errors import InstantiationException
from lightning.fabric import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from skimlm.errors import UserError, first_line
from skimlm.model.ops.backend import resolve_backend, wants_compiling
from skimlm.system.hardware import pick_device, pick_dtype
from skimlm.training import ranks, sharding
from skimlm.training.config import RunConfig, TrainerConfig


def cluster() -> ClusterEnvironment:
    """Left to itself under SLURM, Lightning would save and requeue in a way of its own."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


def is_launched_for_us() -> bool:
    """Whether torchrun or srun has started the ranks."""
    return not isinstance(cluster(), LightningEnvironment)


def _built(settings: dict[str, Any], key: str) -> Any:
    if "_target_" not in settings:
        raise UserError(f"each entry of {key} needs a _target_, which names its class")
    try:
        return hydra.utils.instantiate(settings, _convert_="all")
    except InstantiationException as error:
        raise UserError(
            f"{key}: {settings['_target_']} cannot be built ({first_line(error.__cause__ or error)})"
        ) from error


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    nodes: int
    devices: int  # over all the nodes
    micro_batch: int
    accumulation: int
    sharded: bool
    compile: bool
    recompute: bool

    @classmethod
    def of(cls, config: RunConfig) -> "Placement":
        trainer = config.trainer
        data = config.data
        device = pick_device(config.trainer.accelerator)
        resolve_backend(config.backend, device)
        available = torch.cuda.device_count() if device.type == "cuda" else None
        started = cluster().world_size() if is_launched_for_us() else None
        if trainer.nodes > 1 and started is None:
            raise UserError(f"trainer.nodes={trainer.nodes} needs torchrun or srun to start the processes")
        per_node = ((started or 0) // trainer.nodes or available or 1) if trainer.devices == "auto" else trainer.devices
        if available and per_node > available:
            raise UserError(f"trainer.devices={per_node}, but torch sees {available} GPUs: lower it")
        devices = per_node * trainer.nodes
        if started not in (None, devices):
            raise UserError(
                f"{started} processes were started, but the run has {devices} devices: "
                "set trainer=ddp and trainer.nodes"
            )
        if data.batch_size % devices:
            raise UserError(
                f"a batch of {data.batch_size} sequences cannot be shared among {devices} devices: "
                f"change trainer.devices, or make data.batch_tokens a multiple of {devices * data.seq_len}"
            )
        each = data.batch_size // devices
        most = max(trainer.micro_batch_tokens // data.seq_len, 1)
        micro_batch = max(size for size in range(1, min(each, most) + 1) if each % size == 0)
        return cls(
            device=device,
            dtype=pick_dtype(trainer.precision, device),
            nodes=trainer.nodes,
            devices=devices,
            micro_batch=micro_batch,
            accumulation=each // micro_batch,
            sharded=trainer.shard and devices > 1,
            compile=False,
            recompute=trainer.recompute,
        )

    def launch(self, trainer: TrainerConfig) -> Fabric:
        """Start this node's other ranks, unless torchrun or srun has, and join them all."""
        strategy: Strategy | str = "auto"
        if self.sharded:
            strategy = ModelParallelStrategy(sharding.shard, data_parallel_size=self.devices, tensor_parallel_size=1)
        elif self.devices > 1:
            strategy = DDPStrategy(gradient_as_bucket_view=True)
        for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        # Fabric's mixed precision would round the loss's weights too, so autocast is left to us.
        fabric = Fabric(
            accelerator=self.device.type,
            devices=self.devices // self.nodes,
            num_nodes=self.nodes,
            strategy=strategy,
            plugins=[cluster()],
            callbacks=[_built(settings, "trainer.callbacks") for settings in trainer.callbacks],
            loggers=[_built(settings, "trainer.loggers") for settings in trainer.loggers],
        )
        fabric.launch()
        ranks.host_group()
        return fabric

    def on(self, device: torch.device, config: RunConfig) -> "Placement":
        """For one rank, once the kernels' self-check has decided its back end."""
        return replace(self, device=device, compile=wants_compiling(config.trainer.compile, config.backend, device))

    def leaner(self) -> Iterator["Placement"]:
        """Ways to take the same step in less and less memory. Recomputing comes last, because it adds work."""
        sequences = self.micro_batch * self.accumulation
        for size in range(self.micro_batch - 1, 0, -1):
            if sequences % size == 0:
                yield replace(self, micro_batch=size, accumulation=sequences // size)
        if not self.recompute:
            yield replace(self, micro_batch=1, accumulation=sequences, recompute=True)

    def settings_changed_from(self, other: "Placement", config: RunConfig) -> str:
        """As they are typed."""
        changes = []
        if self.micro_batch != other.micro_batch:
            changes.append(f"trainer.micro_batch_tokens={self.micro_batch * config.data.seq_len}")
        if self.recompute != other.recompute:
            changes.append("trainer.recompute=true")
        return " ".join(changes)
