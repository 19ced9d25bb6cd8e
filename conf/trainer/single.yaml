devices: 1
shard: false
