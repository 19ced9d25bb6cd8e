# @package _global_
# Needles at 1,024 tokens, where NSA does under 0.4 of dense attention's work. docs/selection.md explains the choices.
defaults:
  - override /optimizer: muon

model: {mlp_dim: 192, rope_theta: 1.0e7}
attention:
  sizes:  # an attention reads only those that it has
    tiny:
      compress_block: 16
      compress_stride: 16
      select_block: 16
      select_count: 10
      window: 24
      selector_loss: 0.3
      selector_queries: 128
      index_queries: 128
      block_size: 16
      latent_dim: 64
data:
  seq_len: 1024
  batch_tokens: 2048
  needles: {fraction: 1.0, key_weight: 20.0, tokens_per_fact: 32, curriculum_fraction: 0.55}
optimizer: {schedule: wsd, decay_fraction: 0.3, final_lr_fraction: 0.0}
trainer: {max_steps: 1700, validate_every_n_steps: 850}
checkpoint: {every_n_steps: 425}
needle: {tasks: [single, multi_key], lengths: [1024], samples: 64}
