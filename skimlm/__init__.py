"""Train small language models with dense or sparse attention. Importing this loads no torch."""

from __future__ import annotations

import os
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from skimlm.data.tokenizer import Tokenizer
    from skimlm.model.decoder import Decoder
    from skimlm.model.layer import AttentionLayer
    from skimlm.runs.folder import RunFolder
    from skimlm.settings import Backend

__version__ = "0.1.0"


def train(*arguments: str, **settings: Any) -> RunFolder:
    """Train as `train.py` does, and return the run, which `load` takes.

    `train("attention=nsa", "trainer.max_steps=50")` is the same as `train(attention="nsa", trainer={"max_steps": 50})`.
    """
    from skimlm.cli.command import as_override
    from skimlm.settings import flatten
    from skimlm.training.api import train_here

    return train_here([*arguments, *(as_override(key, value) for key, value in flatten(settings).items())])


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype | None = None,
    backend: Backend = "auto",
    convert: str | None = None,
    attention: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> tuple[Decoder, Tokenizer]:
    """The model, in eval mode, and the tokenizer of a run folder, a checkpoint file, an export or a hub name.

    `convert="nsa"` gives it another attention. `attention={"select_count": 8}` changes that attention's settings.
    """
    from skimlm.runs.saved_model import SavedModel

    saved = SavedModel.open(os.fspath(path), trust_code)
    model = saved.adapted(convert, attention or {}, backend)[0]
    model.to(device=device, dtype=dtype).check_kernels(model.device, model.head.weight.dtype)
    return model.eval(), saved.tokenizer


def attention_layer(name: str, dim: int, heads: int, *, backend: Backend = "auto", **settings: Any) -> AttentionLayer:
    """One attention, at its paper's sizes, for a model of your own: `attention_layer("nsa", 512, 8, kv_heads=2)(x)`.

    `settings` are those of `attention.*` and `model.*`. Unless they say otherwise, each head has a KV head of its own.
    """
    from skimlm.model.build import build_layer

    return build_layer(name, dim, heads, backend, settings)


def submodule(package: str, name: str) -> ModuleType:
    """Imported at its first use, so that `skimlm.model.ops` works after a bare `import skimlm`."""
    if name.startswith("_") or not find_spec(f"{package}.{name}"):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return import_module(f"{package}.{name}")


def __getattr__(name: str) -> ModuleType:
    return submodule(__name__, name)
