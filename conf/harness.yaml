defaults:
  - command
  - _self_

checkpoint: ???  # a run folder, a checkpoint file, an export or a hub name
tasks: ???  # lm-eval's, as in [hellaswag,arc_easy]
include_path: null  # a folder of your own tasks
num_fewshot: null
limit: null  # examples of each task
batch_size: 8
max_length: null  # lm-eval cuts longer inputs from the left; default: the training length
out: null  # a JSON file for the results; default: a new one under harness/ in the run folder
convert: null  # give the model another attention first, as in convert=nsa
attention: {}  # changes, as in attention.select_count=8
device: auto  # cuda if there is one, else cpu
precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm
