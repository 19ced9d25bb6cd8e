"""FSDP2, and the few places where a sharded tensor must look like a whole one. Plain tensors pass through."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from skimlm.model.decoder import Decoder


def shard(loss: Any, mesh: Any) -> Any:
    """Shards the decoder that a `Loss` holds, in place."""
    model = loss.model
    for layer in model.layers:
        fully_shard(layer, mesh=mesh["data_parallel"])
    # The embedding and the head share the root's group, so they stay tied, and stay whole until the loss is taken.
    fully_shard(model, mesh=mesh["data_parallel"], reshard_after_forward=False)
    register_fsdp_forward_method(model, "hidden_states")
    register_fsdp_forward_method(model, "training_pass")
    return loss


def release(model: Decoder) -> None:
    """After a pass with no backward, which would otherwise do this."""
    if isinstance(model, FSDPModule):
        model.reshard()


def whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x


def gathered(tensors: Mapping[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Whole, on the CPU, and tied where they were. Every rank must call this, and only one need `keep` them."""
    copies: dict[int, Tensor] = {}
    for x in {id(x): x for x in tensors.values()}.values():
        full = whole(x.detach())
        if keep:
            copies[id(x)] = full.cpu()
    return {name: copies[id(x)] for name, x in tensors.items()} if keep else {}


def placed_like(x: Tensor, parameter: Tensor) -> Tensor:
    x = x.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor) and x.ndim:
        return distribute_tensor(x, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return x
