defaults:
  - train
  - _self_

# Every run takes the settings of train.py --help, except attention, seed, run_dir and resume. And:
attentions: [dense, window, nsa, sbla]
seeds: [0]
match_parameters: false  # narrow the larger models' MLPs until all have the same size
runs: null  # train nothing, and compare these finished folders: a list, a pattern, or a folder of them
out: null  # default: a folder under runs/ that is named after the settings, so the same command continues it
