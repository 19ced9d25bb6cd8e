"""AdamW or Muon, and the learning rate as a pure function of the step."""

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from skimlm.model.decoder import Decoder
from skimlm.training import sharding
from skimlm.training.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, total: int) -> float:
    """The rate of update number `step`, from 1 to `total`."""
    warmup = round(config.warmup_fraction * total)
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "cosine":
        left = (1 + math.cos(math.pi * (step - warmup - 1) / max(total - warmup - 1, 1))) / 2
    else:
        decay = round(config.decay_fraction * total)
        left = min((total - step) / decay, 1) if decay else 1
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * left)


class _ProductsInFloat32(TorchFunctionMode):
    """Muon multiplies in bfloat16, which a CPU without AVX-512 does some twenty times more slowly."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.matmul, torch.addmm):
            return func(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


class Optimizer:
    """AdamW, and perhaps Muon for the layers' matrices."""

    def __init__(self, model: Decoder, config: OptimizerConfig) -> None:
        self.config = config
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        linears = [module for module in model.layers.modules() if isinstance(module, nn.Linear)]
        matrices = [linear.weight for linear in linears if linear.weight.requires_grad]
        tables = [p for p in dict.fromkeys([model.embedding.weight, model.head.weight]) if p.requires_grad]
        decayed = set(matrices + tables)
        groups: list[dict[str, Any]] = [
            {"params": tables if config.name == "muon" else tables + matrices},
            {"params": [p for p in self.named.values() if p not in decayed], "weight_decay": 0.0},
        ]
        shared: dict[str, Any] = dict(lr=config.lr, weight_decay=config.weight_decay)
        self.adamw = torch.optim.AdamW(groups, betas=config.betas, fused=True, **shared)
        self.muon = None
        self.lacks_bfloat16 = model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() != "AVX512"
        if config.name == "muon":
            self.muon = torch.optim.Muon(matrices, momentum=config.momentum, adjust_lr_fn="match_rms_adamw", **shared)
            self.muon.state = self.adamw.state
        self.state = self.adamw.state  # of both, by parameter

    def clip(self) -> Tensor:
        """Returns the gradients' norm before clipping."""
        norm = nn.utils.get_total_norm([p.grad for p in self.named.values() if p.grad is not None])
        if self.config.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.named.values(), self.config.clip_norm, norm)
        return sharding.whole(norm)

    def update(self, lr: float, skip: Tensor) -> None:
        """Uses up the gradients."""
        # This is how a gradient scaler makes the fused kernel skip a step without waiting for the device.
        self.adamw.found_inf = skip.float()  # type: ignore[attr-defined]
        for part in filter(None, (self.adamw, self.muon)):
            for group in part.param_groups:
                group["lr"] = lr
            if part is self.adamw or not skip:
                with _ProductsInFloat32() if self.lacks_bfloat16 else nullcontext():
                    part.step()
            part.zero_grad()

    def named_state(self) -> dict[str, dict[str, Tensor]]:
        return {name: dict(self.state[p]) for name, p in self.named.items() if p in self.state}

    def load_named_state(self, state: dict[str, dict[str, Tensor]]) -> None:
        for name, tensors in state.items():
            self.state[self.named[name]] = {
                key: sharding.placed_like(x, self.named[name]) for key, x in tensors.items()
            }
