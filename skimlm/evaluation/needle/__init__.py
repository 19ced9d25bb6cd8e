"""Needles in a haystack: the grid of cells, scoring it, and its tables and pictures."""
