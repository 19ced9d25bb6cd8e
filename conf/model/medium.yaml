# @package _global_
# 366M parameters with a vocabulary of 49k.
block_sizes: paper
model: {layers: 28, dim: 1024, heads: 16, kv_heads: 4, head_dim: 64, mlp_dim: 2816}
