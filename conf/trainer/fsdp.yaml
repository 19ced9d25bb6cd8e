devices: auto  # every GPU of a node, or a number
shard: true  # FSDP2: each device holds a share of the weights, gradients and optimizer state
