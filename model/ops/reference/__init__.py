"""The PyTorch path of the ops. It runs on any device, and is what the kernels are checked against."""

from skimlm.model.ops.reference.attention import band_attention, block_attention, far_blocks, nsa_attention
from skimlm.model.ops.reference.selection import best_blocks

__all__ = ["band_attention", "best_blocks", "block_attention", "far_blocks", "nsa_attention"]
