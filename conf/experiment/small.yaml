# @package _global_
# About 125M parameters on 2.6B tokens of FineWeb-Edu, at 8k tokens. For one GPU.
defaults:
  - override /model: small
  - override /data: hub
  - override /optimizer: muon

data:
  path: HuggingFaceFW/fineweb-edu
  name: sample-10BT
  tokenizer: HuggingFaceTB/SmolLM2-135M
  validation_chars: 4000000
  seq_len: 8192
  batch_tokens: 262144
optimizer: {lr: 2.0e-3}
trainer: {max_steps: 10000, validate_every_n_steps: 500, micro_batch_tokens: 16384}
checkpoint: {every_n_steps: 500}
