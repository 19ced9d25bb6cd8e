# @package _global_
# Teaches a trained model a longer context: experiment=extend init_from=runs/mine data.seq_len=32768
model: {rope_scaling: {kind: yarn}}
optimizer: {schedule: wsd}
