_target_: skimlm.model.attention.dense.Dense
