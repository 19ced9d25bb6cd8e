# @package _global_
# 1.1B parameters with a vocabulary of 49k.
block_sizes: paper
model: {layers: 22, dim: 2048, heads: 32, kv_heads: 4, head_dim: 64, mlp_dim: 5632}
