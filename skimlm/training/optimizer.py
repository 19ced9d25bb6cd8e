"""AdamW or Muon, and the learning rate as a pure function of the step."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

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


class Optimizer(torch.optim.Optimizer):
    """AdamW, and perhaps Muon for the layers' matrices, as the one optimizer that Lightning wants."""

    def __init__(self, model: Decoder, config: OptimizerConfig) -> None:
        self.config = config
        self.named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.finite = torch.tensor(True)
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
        if config.name == "muon":
            self.muon = torch.optim.Muon(matrices, momentum=config.momentum, adjust_lr_fn="match_rms_adamw", **shared)
        parts = [self.adamw, *([self.muon] if self.muon else [])]
        super().__init__([group for part in parts for group in part.param_groups], {})
        for part in parts:
            part.state = self.state

    def prepare(self, lr: float, loss: Tensor) -> Tensor:
        """Set the rate and clip the gradients. Returns their norm before clipping."""
        for group in self.param_groups:
            group["lr"] = lr
        norm = nn.utils.get_total_norm([p.grad for p in self.named.values() if p.grad is not None])
        if self.config.clip_norm is not None:
            nn.utils.clip_grads_with_norm_(self.named.values(), self.config.clip_norm, norm)
        norm = sharding.whole(norm)
        self.finite = (norm + loss).isfinite()
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Changes nothing if the loss or a gradient is not finite."""
        loss = closure() if closure else None
        # This is how a gradient scaler makes the fused kernel skip a step without waiting for the device.
        self.adamw.found_inf = (~self.finite).float()  # type: ignore[attr-defined]
        self.adamw.step()
        if self.muon and self.finite:
            self.muon.step()
        return loss

    def named_state(self) -> dict[str, dict[str, Tensor]]:
        return {name: dict(self.state[p]) for name, p in self.named.items() if p in self.state}

    def load_named_state(self, state: dict[str, dict[str, Tensor]]) -> None:
        for name, tensors in state.items():
            self.state[self.named[name]] = {
                key: sharding.placed_like(x, self.named[name]) for key, x in tensors.items()
            }
