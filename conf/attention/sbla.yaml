_target_: skimlm.model.attention.sbla.SBLA
block_size: ${.sizes.${block_sizes}.block_size}  # tokens summarised by one latent
latent_dim: ${.sizes.${block_sizes}.latent_dim}
# Earlier keys that a query sees, besides its own. It follows the block size, unless the sizes have one.
window: ${oc.select:.sizes.${block_sizes}.window,${.block_size}}
mode: pure_sbla  # or hybrid, whose near branch sees every earlier key
dropout: 0.0
max_blocks: 1000  # longer inputs are refused

sizes:
  tiny: {block_size: 32, latent_dim: 32}
  paper: {block_size: 512, latent_dim: 64}
