"""A trained model made ready for use, with what is known about its training."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from skimlm.data.config import Wording
from skimlm.data.tokenizer import ByteTokenizer, Tokenizer
from skimlm.evaluation.grid import PRETRAINED_GRID, Grid
from skimlm.evaluation.loading import Loading
from skimlm.hardware import pick_device, pick_dtype
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend
from skimlm.origin import Origin
from skimlm.run_folder import RunFolder
from skimlm.settings import attention_name
from skimlm.trained import Trained


@dataclass(frozen=True)
class Subject:
    model: Decoder
    tokenizer: Tokenizer
    attention: dict[str, Any]
    training_length: int
    config: dict[str, Any] | None = None  # of its run, if it has one
    step: int = 0
    folder: RunFolder | None = None
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def load(cls, request: Loading) -> "Subject":
        device = pick_device(request.device)
        resolve_backend(request.backend, device)
        trained = Trained.open(request.checkpoint, request.trust_code)
        model, attention = trained.adapted(request.convert, request.attention, request.backend)
        dtype = pick_dtype(request.precision, device)
        model.to(device, dtype).eval().check_kernels(device, dtype)
        return cls(
            model,
            trained.tokenizer,
            attention,
            trained.length,
            trained.run_config,
            trained.step,
            trained.folder,
            trained.origin,
        )

    @property
    def grid(self) -> dict[str, Any]:
        """The needle grid that suits it, unless the user has another."""
        return Grid.settings_of(self.config) if self.config else PRETRAINED_GRID

    @property
    def was_taught_needles(self) -> bool:
        return bool(self.config and self.config["data"]["needles"]["fraction"])

    @property
    def wording(self) -> Wording:
        """A model of bytes is too small to follow a sentence, whether it was taught or not."""
        return "compact" if self.was_taught_needles or len(self.tokenizer) == ByteTokenizer.vocab_size else "natural"

    @property
    def title(self) -> str:
        return attention_name(self.attention) + (f" at step {self.step:,}" if self.step else "")

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()
