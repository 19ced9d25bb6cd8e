"""One file for each attention. `base.Attention` is the contract."""
