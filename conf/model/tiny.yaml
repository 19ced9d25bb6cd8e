# @package _global_
# 0.4M parameters on bytes, with dense attention.
block_sizes: tiny
model: {layers: 2, dim: 128, heads: 4, kv_heads: 2, head_dim: 32, mlp_dim: 384}
