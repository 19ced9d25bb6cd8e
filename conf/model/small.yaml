# @package _global_
# 124M parameters with a vocabulary of 49k.
block_sizes: paper
model: {layers: 14, dim: 768, heads: 12, kv_heads: 3, head_dim: 64, mlp_dim: 2048}
