# Hydra writes no folder and no log of its own: a command checks its settings before it writes anything.
defaults:
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run: {dir: .}
  sweep: {dir: runs, subdir: .}
  job: {chdir: false}
