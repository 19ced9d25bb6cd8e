# @package _global_
# Whole steps of the 125M preset on one GPU, beside transformers' Llama.
preset: small
attentions: [dense, nsa, sbla]
levels: [step]
phases: [train]
cases:
  - {lengths: [32768]}
  - {lengths: [2048], batch: 16, attentions: [dense]}
  - {lengths: [65536], phases: [generate]}
  - {lengths: [16384, 65536], attentions: [nsa]}
