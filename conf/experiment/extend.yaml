# @package _global_
# Teaches a trained model a longer context: experiment=extend init_from=runs/mine data.seq_len=32768
init_from: ???
model: {rope_scaling: {kind: yarn}}
data: {seq_len: "???"}
optimizer: {schedule: wsd}
