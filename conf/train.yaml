defaults:
  - command
  - _self_
  - attention: nsa
  - model: tiny
  - data: stdlib
  - optimizer: adamw
  - trainer: single
  - logger: none
  - experiment: null

seed: 0
run_dir: null  # default: a new folder under runs/. Running the same command again continues the run in it
resume: null  # a run folder or a checkpoint file
dry_run: false  # time a few steps on made-up tokens, and say what memory, time and disk the run needs
init_from: null  # start a new run from the weights of a run, an export or a hub model
pattern: []  # an attention for each layer, repeating, as in [nsa,nsa,nsa,dense]; `same` is the chosen one
backend: auto  # reference (PyTorch), fused (Triton), or auto: fused on a GPU
block_sizes: tiny  # or paper: which set of its sizes the attention takes. The model preset chooses
trust_code: false  # run a tokenizer's own code, or import an attention from outside skimlm

model:
  qk_norm: true
  tie_embeddings: true
  rope_theta: 10000.0
  norm_eps: 1.0e-6
  qkv_bias: false
  out_bias: false
  mlp_bias: false
  rope_scaling:
    kind: none  # linear, yarn or llama3
    factor: null  # with init_from, default: data.seq_len over original_length
    original_length: null  # with init_from, default: the length that the model was trained at

data:
  path: null  # data=files: a file, a folder, a pattern, or a list of them. data=hub: a data set's name
  name: null  # the hub data set's config
  split: train
  column: text  # or a nested one, as in doc.text. A column of role/content messages is a chat; `messages` is found by itself
  format: null  # text, json, jsonl, csv, parquet or arrow; default: by each file's suffix
  encoding: utf-8
  quoted: true  # false for CSV and TSV files in which a quotation mark is an ordinary character
  min_document_chars: 0
  validation: null  # a path (files) or a split (hub); default: documents held out of the training text
  validation_chars: 100000
  mix: []  # several weighted sources, as in [{path:a,weight:3},{source:hub,path:b}]
  tokenizer: bytes  # or a transformers tokenizer's hub name or folder
  max_tokens: null  # read no more than this; default: everything for files, and what the run needs for the hub
  seq_len: 1024
  batch_tokens: 4096  # in one optimizer step, over all devices; rounded down to whole sequences
  mask_documents: false  # keep attention within each document
  workers: 0
  needles:  # teach the model to find needles
    fraction: 0.0  # of the sequences
    tasks: [multi_key]  # a task that is listed twice is drawn twice as often
    answer_weight: 20.0  # of an answer's tokens in the loss
    tokens_per_fact: 96  # a multi_key puzzle has up to one fact for this many tokens, from 3 to 16
    key_weight: null  # of a question's key after its first token; default: as any other text
    start_length: 96  # puzzles grow from this many tokens to data.seq_len
    curriculum_fraction: 0.3  # over this share of the steps

optimizer:
  lr: 3.0e-3  # with init_from, default: 1e-4, or 1e-3 with only_new
  only_new: false  # with init_from, train only the parameters that the source lacks
  betas: [0.9, 0.95]  # AdamW's
  momentum: 0.95  # Muon's
  weight_decay: 0.1
  clip_norm: 1.0  # null for no clipping
  schedule: cosine  # or wsd: warm-up, stable, decay
  warmup_fraction: 0.05
  decay_fraction: 0.2  # wsd's
  final_lr_fraction: 0.1

trainer:
  max_steps: 200
  max_minutes: null  # then save and stop, as on SIGTERM
  validate_every_n_steps: 100
  micro_batch_tokens: 32768  # the most in one pass on one device; a larger batch is accumulated
  recompute: false  # activation checkpointing: far less memory, for one more forward pass
  compile: auto  # true or false; auto compiles on the fused path
  callbacks: []  # for Fabric, each a `_target_` and its settings: see docs/training.md
  loggers: []  # the same, as in [{_target_:lightning.fabric.loggers.TensorBoardLogger,root_dir:boards}]
  nodes: 1  # under torchrun or SLURM
  accelerator: auto  # cuda if there is one, else cpu
  precision: auto  # bf16 or fp32; auto is bf16 on a GPU that has it

checkpoint:
  every_n_steps: 100
  keep: 3  # the latest ones. The one with the best validation loss is kept too

needle:  # the run's needle grid, which scripts/needle.py and scripts/compare.py start from
  every_n_steps: null  # also evaluate it during training
  tasks: [single]
  lengths: null  # default: half, once and twice data.seq_len
  depths: [0.0, 0.25, 0.5, 0.75, 1.0]
  samples: 32

logger:
  project: skimlm
  entity: null
  tags: []
  group: null  # a comparison's runs share one, named after its folder
