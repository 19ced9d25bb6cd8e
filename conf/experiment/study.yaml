# @package _global_
# The study in docs/study.md: the tiny model on long source files, for a CPU.
defaults:
  - override /optimizer: muon

model: {rope_theta: 1.0e6}  # leaves more of each head free to match by content at any distance
data:
  min_document_chars: 16000
  validation_chars: 200000
  needles: {fraction: 0.25, curriculum_fraction: 0.5}
optimizer: {schedule: wsd, decay_fraction: 0.3, final_lr_fraction: 0.0}
trainer: {max_steps: 1750, validate_every_n_steps: 350}  # one pass over the text
checkpoint: {every_n_steps: 350}
