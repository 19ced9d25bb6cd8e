defaults:
  - train
  - _self_

# Those of train.py. Only these matter, and `trainer.max_steps` where it sets the hub's token budget.
