"""A trained model made ready for use, with what is known about its training."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from skimlm.checkpoint import find_checkpoint, run_of
from skimlm.data.config import Wording
from skimlm.data.tokenizer import Tokenizer
from skimlm.evaluation.loading import Loading
from skimlm.hardware import pick_device, pick_dtype
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend
from skimlm.run_folder import RunFolder


@dataclass(frozen=True)
class Subject:
    model: Decoder
    tokenizer: Tokenizer
    config: dict[str, Any]
    step: int
    folder: RunFolder | None

    @classmethod
    def load(cls, request: Loading) -> "Subject":
        path, device = Path(request.checkpoint).expanduser(), pick_device(request.device)
        resolve_backend(request.backend, device)
        checkpoint, home = find_checkpoint(path), run_of(path)
        model, tokenizer = checkpoint.restore(request.backend, request.trust_code, request.attention)
        model.to(device, pick_dtype(request.precision, device)).eval()
        config = checkpoint.config | {"attention": checkpoint.config["attention"] | request.attention}
        return cls(model, tokenizer, config, checkpoint.global_step, RunFolder(home) if home else None)

    @property
    def training_length(self) -> int:
        return self.config["data"]["seq_len"]

    @property
    def was_taught_needles(self) -> bool:
        return self.config["data"]["needles"]["fraction"] > 0

    @property
    def wording(self) -> Wording:
        """A model of bytes is too small to follow a sentence, whether it was taught or not."""
        return "compact" if self.was_taught_needles or not self.tokenizer.files else "natural"

    @property
    def title(self) -> str:
        kinds = dict.fromkeys(type(attention).__name__.lower() for attention in self.model.attentions())
        return f"{' and '.join(kinds)} at step {self.step:,}"

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()
