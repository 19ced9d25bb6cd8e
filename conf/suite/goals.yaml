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
