# @package _global_
# The study in docs/study.md: the tiny model on long source files, for a CPU.
defaults:
  - override /optimizer: muon

model: {mlp_dim: 256, rope_theta: 1.0e6}  # a high theta leaves more of each head free to match by content
attention:
  sizes:  # each attention then does under 0.4 of dense attention's work. It reads only the sizes that it has
    tiny:
      compress_block: 16
      compress_stride: 16
      select_block: 16
      select_count: 10
      window: 24
      selector_loss: 0.3
      selector_queries: 128
      index_dim: 12
      index_queries: 128
      block_size: 16
      latent_dim: 64
data:
  min_document_chars: 16000
  validation_chars: 200000
  batch_tokens: 2048
  needles: {fraction: 0.35, answer_weight: 10.0, key_weight: 10.0, tokens_per_fact: 32, curriculum_fraction: 0.45}
optimizer: {lr: 8.0e-3, schedule: wsd, decay_fraction: 0.3, final_lr_fraction: 0.0}
trainer: {max_steps: 2600, validate_every_n_steps: 650}
checkpoint: {every_n_steps: 650}
needle: {tasks: [single, multi_key], lengths: [1024]}
