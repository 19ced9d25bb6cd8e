"""Evaluations and benchmarks."""

from functools import partial

from skimlm import submodule

__getattr__ = partial(submodule, __name__)
