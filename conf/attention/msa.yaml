_target_: skimlm.model.attention.msa.MSA
select_block: ${.sizes.${block_sizes}.select_block}  # tokens in a block
select_count: ${.sizes.${block_sizes}.select_count}  # blocks that a group reads, its own included
index_dim: ${.sizes.${block_sizes}.index_dim}  # the size of the indexer's heads. The paper has 128, for far larger groups
index_loss: 0.1  # the weight of the loss that teaches the indexer
index_queries: ${.sizes.${block_sizes}.index_queries}  # of each sequence, on which that loss is taken

sizes:
  tiny: {select_block: 16, select_count: 8, index_dim: 16, index_queries: 64}
  paper: {select_block: 128, select_count: 16, index_dim: 32, index_queries: 128}
