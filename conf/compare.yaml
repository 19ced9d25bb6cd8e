defaults:
  - train
  - _self_

# Every run takes the settings of train.py --help, except attention, seed, run_dir and resume. And:
attentions: [dense, window, nsa, sbla]  # each is a variant of that name. The window is the control
variants: {}  # more, each with settings of its own: variants.NAME='attention=nsa attention.select_count=4'
seeds: [0]  # intervals need two, and are wide with fewer than four
match_parameters: false  # narrow the larger models' MLPs until all have the same size
learning_rates: []  # give each variant the best of these, as in [1e-3,3e-3,1e-2]
tuning_seed: 1000  # on which the rates are chosen
jobs: auto  # runs side by side; auto is one for each GPU, or for each core that memory allows
baseline: null  # the variant that the others are set against; default: dense attention, or else the first
far_distance: null  # a repeat is far from this many tokens on; default: a 16th of data.seq_len, 64 or the widest window
runs: null  # train nothing, and compare these finished folders: a list, a pattern, or a folder of them
out: null  # default: a folder under runs/ that is named after the settings, so the same command continues it
