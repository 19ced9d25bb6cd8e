# @package _global_
# The default run's model on one core of a CPU. Set OMP_NUM_THREADS=1.
preset: tiny
shapes: [4/2/32]
block_sizes: tiny
attentions: [dense, window, nsa, sbla, moba, msa]
inputs: text
levels: [step]
phases: [train]
seconds: 2.0
cases:
  - {lengths: [1024], batch: 4}
  - {lengths: [32768], phases: [prefill]}

goals:  # conf/suite/goals.yaml explains the format
  - {name: NSA training at 1k against dense, case: {length: 1024}, against: {attention: dense}, at_least: 1}
  - {name: NSA prefill at 32k against dense, case: {phase: prefill, length: 32768}, against: {attention: dense}, at_least: 1.5}
