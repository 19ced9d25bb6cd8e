"""Losses on text."""

import math
from collections.abc import Collection, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.data.batches import Batch
from skimlm.errors import UserError
from skimlm.model.decoder import Decoder
from skimlm.model.loss import chunk_rows


@torch.no_grad()
def token_losses(model: Decoder, batch: Batch | Tensor | Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    """Nats for each target of a batch, `[B, T]`. Of plain ids, `[T]` or `[B, T]`, all but the first are targets."""
    if not isinstance(batch, Batch):
        ids = torch.as_tensor(batch, device=model.device).long()
        if ids.ndim not in (1, 2) or ids.shape[-1] < 2:
            raise UserError(f"ids must be [T] or [B, T], with two tokens or more, not {tuple(ids.shape)}")
        rows = torch.atleast_2d(ids)
        losses = token_losses(model, Batch(rows[:, :-1], rows[:, 1:], torch.ones_like(rows[:, 1:]), None))
        return losses if ids.ndim == 2 else losses[0]
    hidden = model.hidden_states(batch.ids, boundaries=batch.boundaries).flatten(0, 1)
    size = chunk_rows(model.head.weight)
    chunks = zip(hidden.split(size), batch.targets.flatten().split(size), strict=True)
    losses = torch.cat([F.cross_entropy(model.head(x).float(), y, reduction="none") for x, y in chunks])
    return losses.view(batch.ids.shape)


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
def attention_metrics(model: Decoder, batch: Batch) -> dict[str, float]:
    """For each layer, its mean gates, and how much of dense attention's mass its picks hold."""
    batch = batch.to(model.device)
    _, insights = model.inspect(batch.ids, boundaries=batch.boundaries)
    found: dict[str, float] = {}
    for layer, insight in insights.items():
        found |= {f"gates/layer_{layer}/{branch}": gate.float().mean().item() for branch, gate in insight.gates.items()}
        for name, mass in insight.selection.mass.items() if insight.selection else ():
            if not math.isnan(mean := mass[batch.weights > 0].nanmean().item()):  # else no query had a choice
                found[f"selection/layer_{layer}/{name}"] = mean
    return found
