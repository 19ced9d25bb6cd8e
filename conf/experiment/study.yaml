# @package _global_
# The study in docs/study.md: the tiny model on long source files, for a CPU.
defaults:
  - override /optimizer: muon

data:
  min_document_chars: 16000
  validation_chars: 200000
  needles: {fraction: 0.25, curriculum_fraction: 0.5}  # they also teach it early to copy from far back
optimizer: {schedule: wsd, decay_fraction: 0.3, final_lr_fraction: 0.0}
trainer: {max_steps: 1200, validate_every_n_steps: 240}
checkpoint: {every_n_steps: 240}
