"""The decoder, its attentions and their ops."""
