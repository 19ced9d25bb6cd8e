"""Comparing finished runs, in one report."""
