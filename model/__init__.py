"""The decoder, its attentions and their ops."""

from functools import partial

from skimlm import submodule

__getattr__ = partial(submodule, __name__)
