defaults:
  - command
  - _self_

checkpoint: ???  # a run folder, a checkpoint file, an export or a hub name
text: null  # a file, a folder or a pattern; default: the run's held-out text
lengths: null  # of the sequences that it is cut into; default: half and once the training length, or 1024 and 2048
far_distance: null  # a repeat is far from this many tokens on; default: a 16th of the length, and at least 64
max_chars: 1000000  # score no more of the text than this
batch_tokens: 8192  # in one pass
out: null  # default: score/ in the run folder
convert: null  # give the model another attention first, as in convert=nsa
attention: {}  # changes, as in attention.select_count=8, or attention.picks=best or random
device: auto  # cuda if there is one, else cpu
precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm
