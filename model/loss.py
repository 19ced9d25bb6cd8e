"""The training loss. It never holds all the logits at once."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.model.decoder import Decoder

CHUNK_LOGITS = 1 << 27  # the most that exist at once


class Losses(NamedTuple):
    text: Tensor  # the weighted sum of the targets' losses
    attention: Tensor | None  # what the attentions add, if anything

    @property
    def total(self) -> Tensor:
        return self.text if self.attention is None else self.text + self.attention


def chunk_rows(head: Tensor) -> int:
    # On a CPU, smaller chunks stay in the cache.
    return max(CHUNK_LOGITS // len(head) // (1 if head.is_cuda else 8), 1)


def training_loss(
    model: Decoder, ids: Tensor, targets: Tensor, weights: Tensor, boundaries: Tensor | None, compiled: bool = False
) -> Losses:
    hidden, attention_loss = model.training_pass(ids, weights, boundaries=boundaries)
    hidden = hidden.flatten(0, 1)
    targets = targets.flatten()
    weights = weights.flatten()
    rows = chunk_rows(model.head.weight)
    if compiled and len(hidden) > rows:
        # A shorter last chunk would compile a second graph, so all get one size, filled up with rows of no weight.
        count = math.ceil(len(hidden) / rows)
        rows = 8 * math.ceil(len(hidden) / (8 * count))  # tensor cores want a multiple of 8
        spare = -len(hidden) % rows
        hidden = F.pad(hidden, (0, 0, 0, spare))
        targets = F.pad(targets, (0, spare))
        weights = F.pad(weights, (0, spare))
    step = _compiled_chunk() if compiled else _chunk
    return Losses(_HeadLoss.apply(hidden, model.head.weight, targets, weights, rows, step), attention_loss)


def _chunk(x: Tensor, head: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    log_p = (x @ head.T).float().log_softmax(-1)
    is_target = torch.arange(len(head), device=x.device) == targets[:, None]
    dlogits = (((log_p * math.log2(math.e)).exp2() - is_target.float()) * weights[:, None]).to(x.dtype)
    return -(log_p.gather(1, targets[:, None])[:, 0] * weights).sum(), dlogits @ head, dlogits.T @ x


@functools.cache
def _compiled_chunk() -> Any:
    return torch.compile(_chunk, dynamic=False)


class _HeadLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so none are kept and none are computed twice.

    `F.linear_cross_entropy` does much the same, but torch 2.11 lacks it.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, weights: Tensor, rows: int, step: Any
    ) -> Tensor:
        loss = weights.new_zeros(())
        dhidden = torch.empty_like(hidden)
        dhead = torch.zeros_like(head)
        cast = head.detach().to(hidden.dtype)
        for x, y, w, dx in zip(*(t.split(rows) for t in (hidden.detach(), targets, weights, dhidden)), strict=True):
            part, dx[:], dhead_part = step(x, cast, y, w)
            loss = loss + part
            dhead = dhead.add_(dhead_part)
        ctx.save_for_backward(dhidden, dhead)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dhead = ctx.saved_tensors
        return dhidden * dloss, dhead * dloss, None, None, None, None
