devices: auto  # every GPU of a node, or a number
shard: false
