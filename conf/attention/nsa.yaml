_target_: skimlm.model.attention.nsa.NSA
compress_block: ${.sizes.${block_sizes}.compress_block}  # tokens summarised by one compressed key
compress_stride: ${.sizes.${block_sizes}.compress_stride}  # distance between their starts
select_block: ${.sizes.${block_sizes}.select_block}  # tokens in a selectable block
select_count: ${.sizes.${block_sizes}.select_count}  # blocks that a query reads, the three forced ones included
window: ${.sizes.${block_sizes}.window}  # keys in the window, the query's own included
compressor: mlp  # or pool
shared_kv: false  # one K and V projection for all three branches
branches: [compressed, selected, window]  # the gate of any other is held at 0
# The weight of a loss that teaches the selection. It is our addition, and 0 trains as the paper does.
selector_loss: ${oc.select:.sizes.${block_sizes}.selector_loss,0.1}
selector_queries: ${.sizes.${block_sizes}.selector_queries}  # of each sequence, on which that loss is taken

sizes:
  tiny: {compress_block: 8, compress_stride: 4, select_block: 16, select_count: 8, window: 32, selector_queries: 64}
  paper: {compress_block: 32, compress_stride: 16, select_block: 64, select_count: 16, window: 512, selector_queries: 128}
