defaults:
  - command
  - _self_

checkpoint: ???  # a run folder, a checkpoint file, an export or a hub name
out: ???  # a new or empty folder
precision: fp32  # or bf16
convert: null  # give the model another attention first, as in convert=nsa
attention: {}  # changes, as in attention.select_count=8
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm
