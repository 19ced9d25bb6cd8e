"""The loss of a batch, and of held-out text."""

import functools
import math
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.data.batches import Batch
from skimlm.model.decoder import Decoder

CHUNK_LOGITS = 1 << 27  # the most that exist at once


def _chunk_rows(head: Tensor) -> int:
    # On a CPU, smaller chunks stay in the cache.
    return max(CHUNK_LOGITS // len(head) // (1 if head.is_cuda else 8), 1)


@torch.no_grad()
def token_losses(model: Decoder, batch: Batch) -> Tensor:
    """Nats for each target, `[B, T]`."""
    hidden = model.hidden_states(batch.ids, boundaries=batch.boundaries)
    rows = _chunk_rows(model.head.weight)
    chunks = zip(hidden.flatten(0, 1).split(rows), batch.targets.flatten().split(rows), strict=True)
    return torch.cat([F.cross_entropy(model.head(x).float(), y, reduction="none") for x, y in chunks]).view_as(
        batch.ids
    )


def training_loss(model: Decoder, batch: Batch, compiled: bool = False) -> Tensor:
    """The weighted sum of `token_losses`."""
    hidden = model.hidden_states(batch.ids, boundaries=batch.boundaries).flatten(0, 1)
    targets, weights, rows = batch.targets.flatten(), batch.weights.flatten(), _chunk_rows(model.head.weight)
    if compiled and len(hidden) > rows:
        # A shorter last chunk would compile a second graph, so all get one size, filled up with rows of no weight.
        count = math.ceil(len(hidden) / rows)
        rows = 8 * math.ceil(len(hidden) / (8 * count))  # tensor cores want a multiple of 8
        spare = -len(hidden) % rows
        hidden = F.pad(hidden, (0, 0, 0, spare))
        targets = F.pad(targets, (0, spare))
        weights = F.pad(weights, (0, spare))
    return _HeadLoss.apply(hidden, model.head.weight, targets, weights, rows, _compiled_chunk() if compiled else _chunk)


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
            loss, dhead = loss + part, dhead.add_(dhead_part)
        ctx.save_for_backward(dhidden, dhead)
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dhead = ctx.saved_tensors
        return dhidden * dloss, dhead * dloss, None, None, None, None


@torch.no_grad()
def validation_sums(model: Decoder, batches: Iterable[Batch], seq_len: int, framing_ids: Collection[int]) -> Tensor:
    """By position, `[3, seq_len]`: targets, their nats, and the nats of those that are text. Ranks can add theirs."""
    sums = torch.zeros(3, seq_len, dtype=torch.float64, device=model.device)
    framing = torch.tensor(list(framing_ids), device=model.device)
    for batch in batches:
        batch = batch.to(model.device)
        nats = token_losses(model, batch) * batch.weights
        sums += torch.stack([batch.weights, nats, nats * ~torch.isin(batch.targets, framing)]).double().sum(1)
    return sums


def validation_metrics(sums: Tensor, text_bytes: float | None, prefix: str = "val") -> dict[str, float | None]:
    targets, nats, text_nats = sums.sum(1).tolist()
    bits_per_byte = text_nats / math.log(2) / text_bytes if text_bytes else None
    return {f"{prefix}/loss": nats / targets, f"{prefix}/bits_per_byte": bits_per_byte}


@torch.no_grad()
def mean_gates(model: Decoder, batch: Batch) -> dict[str, float]:
    batch = batch.to(model.device)
    _, insights = model.inspect(batch.ids, boundaries=batch.boundaries)
    return {
        f"gates/layer_{layer}/{branch}": gate.float().mean().item()
        for layer, insight in insights.items()
        for branch, gate in insight.gates.items()
    }
