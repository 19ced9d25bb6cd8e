defaults:
  - command
  - _self_
  - suite: null

attentions: [dense, window, nsa, sbla]
levels: [op, layer, step]  # q, k and v to the output; the attention with its projections; a whole model
phases: [forward, backward, train, prefill, decode, generate]  # see docs/speed.md
shapes: null  # query heads/KV heads/head size; default: [16/4/64] on a GPU and [4/1/64] on a CPU
lengths: null  # default: 2k to 64k on a GPU, and 1k to 8k on a CPU
batch: 1
decode_batch: 16
documents: 1  # packed into each row, with random lengths
layers: 2  # of the model at `step`
preset: null  # a model preset, such as small, in place of `shapes` and `layers`
vocab_size: null  # default: 49,152 for the presets from mini up, and else 257
recompute: false
inputs: random  # or text, which makes neighbouring tokens pick alike
checkpoint: null  # take the shape, the weights and the text from this run instead
block_sizes: paper  # or tiny
with_peers: true
peers: []  # more of them, as module.function: see docs/speed.md
cases: []  # several sweeps, each a set of changes to the settings from `attentions` to `inputs`
goals: []  # figures to judge the rows by, as in conf/suite/goals.yaml
tune: []  # time the default tiles, find and save this card's fastest for these shapes, and time those
compile: auto  # the training step, ours and transformers', and our decoding step; auto compiles on the fused path
seconds: 0.2  # spent timing each row
max_minutes: null  # then the cases that are left are listed as not run
device: auto  # cuda if there is one, else cpu
precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
trust_code: false  # import the attention of a `checkpoint` from outside skimlm
out: null  # default: a new folder under benchmarks/
