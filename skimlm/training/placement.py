"""How a step's batch is spread over nodes, devices and passes."""

import os
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy

from skimlm.errors import UserError
from skimlm.hardware import pick_device, pick_dtype
from skimlm.model.ops.backend import wants_compiling
from skimlm.training.config import RunConfig


def cluster() -> ClusterEnvironment:
    """Left to itself under SLURM, Lightning would save and requeue in a way of its own."""
    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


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

    @classmethod
    def of(cls, config: RunConfig) -> "Placement":
        trainer = config.trainer
        data = config.data
        device = pick_device(config.trainer.accelerator)
        available = torch.cuda.device_count() if device.type == "cuda" else None
        launcher = cluster()
        started = None if isinstance(launcher, LightningEnvironment) else launcher.world_size()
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
        dtype = pick_dtype(trainer.precision, device)
        compiled = wants_compiling(trainer.compile, config.backend, device)
        return cls(
            device,
            dtype,
            trainer.nodes,
            devices,
            micro_batch,
            each // micro_batch,
            trainer.shard and devices > 1,
            compiled,
        )

    def strategy(self) -> Strategy | str:
        if self.sharded:
            return ModelParallelStrategy(data_parallel_size=self.devices, tensor_parallel_size=1)
        return DDPStrategy(gradient_as_bucket_view=True) if self.devices > 1 else "auto"
