# @package _global_
# Whole steps of the 125M preset on one GPU, beside transformers' Llama.
preset: small
shapes: [12/3/64]
attentions: [dense, nsa, sbla]
levels: [step]
phases: [train]
cases:
  - {lengths: [32768]}
  - {lengths: [65536], phases: [decode], with_peers: false}
  - {lengths: [2048], batch: 16, attentions: [dense]}
  - {lengths: [65536], phases: [generate]}
  - {lengths: [16384, 65536], attentions: [nsa]}
goals:  # conf/suite/goals.yaml explains the format
  - {name: NSA decoding at 64k against dense, case: {phase: decode, length: 65536}, against: {attention: dense}, at_least: 3}
  - {name: NSA training at 32k against transformers, case: {length: 32768}, against: {attention: dense}, peers_only: true, at_least: 2}
