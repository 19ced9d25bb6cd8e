# @package _global_
# Every speed goal, most important first, on an H100 or H200.
tune: [16/4/64, 64/4/128]
max_minutes: 5.0
attentions: [dense, nsa]
shapes: [16/4/64]
levels: [op]
phases: [train]
cases:
  - {lengths: [8192, 16384, 32768, 65536]}
  - {shapes: [64/4/128], lengths: [8192, 65536]}
  - {attentions: [dense, nsa, sbla], phases: [decode], lengths: [8192, 65536]}
  - {attentions: [nsa], levels: [layer], lengths: [262144]}
  - {inputs: text, lengths: [8192, 16384, 65536]}
  - {inputs: text, shapes: [64/4/128], lengths: [65536]}
  - {attentions: [window, sbla], lengths: [65536]}
  - {attentions: [nsa], lengths: [16381], with_peers: false}
  - {attentions: [nsa], lengths: [65536], documents: 4}
  - {attentions: [nsa], lengths: [16384], shapes: [16/16/64, 16/8/64, 12/4/64, 20/4/64, 14/2/64, 16/2/64], with_peers: false}

# A goal's case is NSA under the settings at the top, but for what `case` says. Its figure is how many times better
# that is than its baseline: the best of the rows that differ as `against` says, or a `budget`.
goals:
  - {name: NSA 16/4/64 at 8k against dense, case: {length: 8192}, against: {attention: dense}, at_least: 1}
  - {name: NSA 16/4/64 at 8k against the fastest peer, case: {length: 8192}, peers_only: true, at_least: 2}
  - {name: NSA 16/4/64 at 16k against dense, case: {length: 16384}, against: {attention: dense}, at_least: 1.5}
  - {name: NSA 16/4/64 at 16k against the fastest peer, case: {length: 16384}, peers_only: true, at_least: 2}
  - {name: NSA 16/4/64 at 64k against dense, case: {length: 65536}, against: {attention: dense}, at_least: 4}
  - {name: NSA 16/4/64 at 64k against the fastest peer, case: {length: 65536}, peers_only: true, at_least: 2}
  - {name: NSA 64/4/128 at 64k against dense, case: {length: 65536, shape: 64/4/128}, against: {attention: dense}, at_least: 5}
  - {name: NSA 64/4/128 at 64k against the fastest peer, case: {length: 65536, shape: 64/4/128}, peers_only: true, at_least: 1}
  - {name: NSA 16/4/64 at 8k on text against dense, case: {length: 8192, inputs: text}, against: {attention: dense}, at_least: 1}
  - {name: NSA 16/4/64 at 8k on text against the fastest peer, case: {length: 8192, inputs: text}, peers_only: true, at_least: 2}
  - {name: NSA 16/4/64 at 16k on text against dense, case: {length: 16384, inputs: text}, against: {attention: dense}, at_least: 1.5}
  - {name: NSA 16/4/64 at 16k on text against the fastest peer, case: {length: 16384, inputs: text}, peers_only: true, at_least: 2}
  - {name: NSA 16/4/64 at 64k on text against dense, case: {length: 65536, inputs: text}, against: {attention: dense}, at_least: 4}
  - {name: NSA 16/4/64 at 64k on text against the fastest peer, case: {length: 65536, inputs: text}, peers_only: true, at_least: 2}
  - {name: NSA 64/4/128 at 64k on text against dense, case: {length: 65536, shape: 64/4/128, inputs: text}, against: {attention: dense}, at_least: 5}
  - {name: NSA 64/4/128 at 64k on text against the fastest peer, case: {length: 65536, shape: 64/4/128, inputs: text}, peers_only: true, at_least: 1}
  # Within 1.5 times the FLOP rate of 16/4/64 at 16k.
  - {name: FLOP rate at 16/16/64, case: {length: 16384, shape: 16/16/64}, <<: &rate {measure: tflops, at_least: 0.6667,
      against: {length: 16384, shape: 16/4/64, documents: 1}}}
  - {name: FLOP rate at 16/8/64, case: {length: 16384, shape: 16/8/64}, <<: *rate}
  - {name: FLOP rate at 12/4/64, case: {length: 16384, shape: 12/4/64}, <<: *rate}
  - {name: FLOP rate at 20/4/64, case: {length: 16384, shape: 20/4/64}, <<: *rate}
  - {name: FLOP rate at 14/2/64, case: {length: 16384, shape: 14/2/64}, <<: *rate}
  - {name: FLOP rate at 16/2/64, case: {length: 16384, shape: 16/2/64}, <<: *rate}
  - {name: FLOP rate at an odd length, case: {length: 16381}, <<: *rate}
  - {name: FLOP rate at 4 documents in 64k, case: {length: 65536, documents: 4}, <<: *rate}
  - {name: SBLA against PyTorch's fastest window, case: {attention: sbla, length: 65536}, against: {attention: window}, peers_only: true, at_least: 0.87}
  - {name: NSA decoding at 64k against dense, case: {phase: decode, length: 65536}, against: {attention: dense}, at_least: 8}
  - {name: SBLA decoding at 64k against 8k, case: {attention: sbla, phase: decode, length: 65536}, against: {length: 8192}, at_least: 0.8}
  # The budget is 12 GB, less the layer's input and its gradient.
  - {name: NSA layer at 256k in 12 GB, case: {level: layer, length: 262144}, measure: peak_bytes, budget: 10.926e9, at_least: 1}
