# @package _global_
# Teaches the tiny model to find needles, in minutes on a CPU. It does not succeed on every seed.
defaults:
  - override /optimizer: muon

model:
  mlp_dim: 192  # retrieval is the attention's work, and a narrow MLP buys more steps
  rope_theta: 1.0e6  # leaves more of each head free to match by content at any distance
data:
  seq_len: 256
  batch_tokens: 2048
  needles: {fraction: 1.0}
optimizer: {schedule: wsd, decay_fraction: 0.35, final_lr_fraction: 0.0}
trainer: {max_steps: 2600, validate_every_n_steps: 520}
checkpoint: {every_n_steps: 520}
needle: {tasks: [single, multi_key], samples: 64}
