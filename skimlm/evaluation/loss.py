"""The loss of a batch, and of held-out text."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.data.batches import Batch
from skimlm.model.decoder import Decoder


def token_losses(model: Decoder, batch: Batch) -> Tensor:
    """Nats for each target, `[B, T]`."""
    logits = model(batch.ids, boundaries=batch.boundaries)
    return F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="none").view_as(batch.ids)


@torch.no_grad()
def validation_sums(model: Decoder, batches: Iterable[Batch], seq_len: int, separator_id: int) -> Tensor:
    """By position, `[3, seq_len]`: targets, their nats, and the nats of those that are text. Ranks can add theirs."""
    sums = torch.zeros(3, seq_len, dtype=torch.float64, device=model.device)
    for batch in batches:
        batch = batch.to(model.device)
        nats = token_losses(model, batch) * batch.weights
        sums += torch.stack([batch.weights, nats, nats * (batch.targets != separator_id)]).double().sum(1)
    return sums


def validation_metrics(sums: Tensor, texts: Iterable[str]) -> dict[str, float]:
    """Bytes are counted in the text itself, because tokens that split a character would miscount them."""
    targets, nats, text_nats = sums.sum(1).tolist()
    text_bytes = sum(len(text.encode()) for text in texts)
    return {"val/loss": nats / targets, "val/bits_per_byte": text_nats / math.log(2) / text_bytes}


@torch.no_grad()
def mean_gates(model: Decoder, batch: Batch) -> dict[str, float]:
    batch = batch.to(model.device)
    _, insights = model.inspect(batch.ids, boundaries=batch.boundaries)
    return {
        f"gates/layer_{layer}/{branch}": gate.float().mean().item()
        for layer, insight in insights.items()
        for branch, gate in insight.gates.items()
    }
