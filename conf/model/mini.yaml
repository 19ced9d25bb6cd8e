# @package _global_
# 31M parameters with a vocabulary of 49k.
block_sizes: paper
model: {layers: 8, dim: 384, heads: 6, kv_heads: 2, head_dim: 64, mlp_dim: 1024}
