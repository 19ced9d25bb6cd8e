defaults:
  - command
  - _self_

checkpoint: ???  # a run folder, a checkpoint file, an export or a hub name
# Where one of these four is null, the run's own `needle` settings apply.
tasks: null  # any of [single,multi_key,multi_value,multi_query,passkey,variable_tracking]
lengths: null  # of the prompts, in tokens
depths: null  # of the needle: 0 is the prompt's start, and 1 the question
samples: null  # in each cell
haystack: null  # your own text: a file, a folder or a pattern; default: the run's held-out text
wording: null  # compact, as tiny models are taught, or natural; default: by how the model was trained
seed: 0
batch_tokens: 32768  # prompt tokens in one batch
out: null  # default: needle/ in the run folder
convert: null  # give the model another attention first, as in convert=nsa
attention: {}  # changes, as in attention.select_count=8, attention.branches=[compressed,window], or attention.picks=best or random
device: auto  # cuda if there is one, else cpu
precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm
