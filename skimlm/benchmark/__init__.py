"""Timing the attentions as ops, layers and whole steps, beside their peers."""
