"""Train small language models with dense, NSA or SBLA attention. Importing this loads no torch."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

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
    trust_code: bool = False,
) -> tuple[Decoder, Tokenizer]:
    """The model, in eval mode, and the tokenizer of a run folder or a checkpoint file."""
    from skimlm.checkpoint import find_checkpoint

    model, tokenizer = find_checkpoint(Path(path).expanduser()).restore(backend, trust_code)
    return model.to(device=device, dtype=dtype).eval(), tokenizer
