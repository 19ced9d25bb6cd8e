# @package _global_
# Teaches the tiny model to find needles, in a few minutes on two CPU cores.
defaults:
  - override /optimizer: muon

data:
  seq_len: 256
  batch_tokens: 2048
  needles: {fraction: 1.0}
trainer: {max_steps: 2000, validate_every_n_steps: 250}
checkpoint: {every_n_steps: 250}
needle: {tasks: [single, multi_key], samples: 64}
