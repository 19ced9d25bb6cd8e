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
    attention: dict[str, Any] | None = None,
    trust_code: bool = False,
) -> tuple[Decoder, Tokenizer]:
    """The model, in eval mode, and the tokenizer of a run folder or a checkpoint file.

    `attention` changes settings that need no new weights, as in `attention={"select_count": 8}`.
    """
    from skimlm.checkpoint import find_checkpoint

    model, tokenizer = find_checkpoint(Path(path).expanduser()).restore(backend, trust_code, attention)
    return model.to(device=device, dtype=dtype).eval(), tokenizer
