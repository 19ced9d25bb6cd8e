"""What is on disk: run folders, checkpoints, and loading a model from them or from transformers."""
