# @package _global_
# Teaches the tiny model to find needles, in minutes on a CPU. docs/evaluation.md explains the choices.
defaults:
  - override /optimizer: muon

model:
  mlp_dim: 192  # retrieval is the attention's work, and a narrow MLP buys more steps
  rope_theta: 1.0e6  # leaves more of each head free to match by content at any distance
attention:
  sizes:  # an attention reads only those that it has
    tiny: {compress_block: 4, compress_stride: 2, block_size: 2, latent_dim: 64, window: 32}
data:
  seq_len: 256
  batch_tokens: 2048
  needles: {fraction: 1.0, curriculum_fraction: 0.4}
optimizer: {schedule: wsd, decay_fraction: 0.3, final_lr_fraction: 0.0}
trainer: {max_steps: 1500, validate_every_n_steps: 300}
checkpoint: {every_n_steps: 300}
needle: {tasks: [single, multi_key], samples: 64}
