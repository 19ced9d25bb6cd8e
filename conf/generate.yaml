defaults:
  - command
  - _self_

checkpoint: ???  # a run folder, a checkpoint file, an export or a hub name
prompt: ""  # taken as typed
prompts: "[]"  # several, as a JSON or YAML list: prompts='["def ","class "]'
chat: false  # take each prompt as a user's message, through the tokenizer's chat template, and print only the reply
batch_tokens: 65536  # the most in one batch of prompts, with their padding and new tokens
max_new_tokens: 256
temperature: 0.8  # 0 is greedy
top_k: null
top_p: 1.0
seed: 0
convert: null  # give the model another attention first, as in convert=nsa
attention: {}  # changes, as in attention.select_count=8
device: auto  # cuda if there is one, else cpu
precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
compile: auto  # the decoding step, on the fused path; auto compiles on a GPU for 1,024 steps or more
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm
