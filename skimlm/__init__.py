"""Train small language models with dense, NSA or SBLA attention. Importing this loads no torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from skimlm.data.tokenizer import Tokenizer
    from skimlm.model.decoder import Decoder
    from skimlm.settings import Backend

__version__ = "0.1.0"


def load(
    path: str | Path,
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
    from skimlm.trained import Trained

    trained = Trained.open(str(path), trust_code)
    model = trained.adapted(convert, attention or {}, backend)[0]
    model.to(device=device, dtype=dtype).check_kernels(model.device, model.head.weight.dtype)
    return model.eval(), trained.tokenizer
