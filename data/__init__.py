"""From documents to batches: sources, the token store and sampling."""
