devices: auto  # every GPU, or a number
