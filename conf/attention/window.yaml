_target_: skimlm.model.attention.window.Window
window: ${.sizes.${block_sizes}.window}  # keys that a query sees, its own included

sizes:
  tiny: {window: 32}
  paper: {window: 512}
