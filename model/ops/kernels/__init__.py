"""The Triton path. Nothing outside this package imports Triton."""
