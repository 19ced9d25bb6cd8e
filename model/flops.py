"""Counting what a model computes."""

from torch import nn

from skimlm.model.decoder import Decoder
from skimlm.model.ops import Band


def parameter_count(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())


def parameters_in_use(model: Decoder, length: int) -> int:
    return parameter_count(model) - sum(attention.idle_parameters(length) for attention in model.attentions())


def work_against_dense(model: Decoder, length: int) -> float:
    """Query-key pairs, over those of dense attention."""
    return sum(attention.pairs(length) for attention in model.attentions()) / (len(model.layers) * Band().pairs(length))


def training_flops_per_token(model: Decoder, length: int) -> float:
    """Of the matrix products, forward and backward, over one document. Recomputation is not counted."""
    attention = sum(attention.flops(length) for attention in model.attentions()) / length
    mlp = 3 * model.config.dim * model.config.mlp_dim * len(model.layers)
    return 3 * (attention + 2 * (mlp + model.head.weight.numel()))
