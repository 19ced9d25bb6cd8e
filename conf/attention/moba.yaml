_target_: skimlm.model.attention.moba.MoBA
select_block: ${.sizes.${block_sizes}.select_block}  # tokens in a block
select_count: ${.sizes.${block_sizes}.select_count}  # blocks that a head reads, its own included

sizes:
  tiny: {select_block: 16, select_count: 8}
  paper: {select_block: 512, select_count: 3}
