"""A trained model made ready for use, with what is known about its training."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

import torch

from skimlm.data.tokenizer import Tokenizer
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend
from skimlm.model.origin import Origin
from skimlm.runs.code import code_digests
from skimlm.runs.folder import RunFolder
from skimlm.runs.load_settings import LoadSettings
from skimlm.runs.saved_model import SavedModel
from skimlm.settings import attention_name
from skimlm.system.hardware import pick_device, pick_dtype


@dataclass(frozen=True)
class LoadedModel:
    model: Decoder
    tokenizer: Tokenizer
    attention: dict[str, Any]
    training_length: int
    config: dict[str, Any] | None = None  # of its run, if it has one
    step: int = 0
    folder: RunFolder | None = None
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def load(cls, request: LoadSettings) -> "LoadedModel":
        device = pick_device(request.device)
        resolve_backend(request.backend, device)
        saved = SavedModel.open(request.checkpoint, request.trust_code)
        model, attention = saved.adapted(request.convert, request.attention, request.backend)
        dtype = pick_dtype(request.precision, device)
        model.to(device, dtype).eval().check_kernels(device, dtype)
        return cls(
            model,
            saved.tokenizer,
            attention,
            saved.length,
            saved.run_config,
            saved.step,
            saved.folder,
            saved.origin,
        )

    @property
    def title(self) -> str:
        return attention_name(self.attention) + (f" at step {self.step:,}" if self.step else "")

    def identity(self, setup: object) -> str:
        """Names a result that is kept: by the weights, the code that runs them, and the rest of its setup."""
        digest = hashlib.sha256(json.dumps([code_digests(self.model), setup], sort_keys=True).encode())
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]
