# @package _global_
# The goals for one core of a CPU, with the paper's block sizes. Set OMP_NUM_THREADS=1.
attentions: [dense, window, nsa, sbla, moba, msa]
shapes: [8/2/64]
levels: [op]
phases: [train]
seconds: 1.0
cases:
  - {lengths: [1024, 4096, 16384], with_peers: false}
  - {preset: mini, vocab_size: 257, levels: [step], phases: [decode], decode_batch: 1, lengths: [1024, 24576]}

goals:  # conf/suite/goals.yaml explains the format
  - {name: NSA op at 4k against dense, case: {length: 4096}, against: {attention: dense}, at_least: 1.2}
  - {name: NSA op at 16k against dense, case: {length: 16384}, against: {attention: dense}, at_least: 3}
  - {name: dense decoding at 24k against transformers, peers_only: true, at_least: 1.5,
     case: {<<: &mini {shape: 6/2/64, level: step, phase: decode}, attention: dense, length: 24576}}
  - {name: NSA decoding at 24k against transformers, peers_only: true, at_least: 4,
     case: {<<: *mini, length: 24576}, against: {attention: dense}}
  - {name: NSA decoding at 1k against dense, case: {<<: *mini, length: 1024}, against: {attention: dense}, at_least: 0.65}
