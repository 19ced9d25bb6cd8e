# @package _global_
# Needles at 64k tokens with the paper's block sizes, for one GPU. It has not been run on one: see docs/evaluation.md.
defaults:
  - override /optimizer: muon

block_sizes: paper
model: {layers: 3, dim: 256, heads: 4, kv_heads: 2, head_dim: 64, mlp_dim: 384, rope_theta: 1.0e8}
attention:
  sizes:
    paper: {selector_loss: 0.3, selector_queries: 256, index_queries: 256}
data:
  seq_len: 65536
  batch_tokens: 131072
  validation_chars: 400000
  workers: 8  # an early batch holds a thousand short puzzles
  needles:
    fraction: 1.0
    answer_weight: 2000.0  # a full-length puzzle has at most 80 answer tokens in 65,536
    key_weight: 2000.0
    tokens_per_fact: 32
    start_length: 128
    curriculum_fraction: 0.7
optimizer: {schedule: wsd}
trainer: {max_steps: 6000, validate_every_n_steps: 1000, micro_batch_tokens: 131072}
checkpoint: {every_n_steps: 1000}
needle: {tasks: [single, multi_key], lengths: [4096, 16384, 65536], samples: 32}
