"""A trained model made ready for use, with what is known about its training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skimlm.checkpoint import find_checkpoint, run_of
from skimlm.data.tokenizer import Tokenizer
from skimlm.hardware import pick_device, pick_dtype
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend
from skimlm.run_folder import RunFolder
from skimlm.settings import Backend


@dataclass(frozen=True)
class Subject:
    model: Decoder
    tokenizer: Tokenizer
    config: dict[str, Any]
    step: int
    folder: RunFolder | None


def load_subject(name: str, device_name: str, precision: str, backend: Backend, trust_code: bool) -> Subject:
    path, device = Path(name).expanduser(), pick_device(device_name)
    resolve_backend(backend, device)
    checkpoint, home = find_checkpoint(path), run_of(path)
    model, tokenizer = checkpoint.restore(backend, trust_code)
    model.to(device, pick_dtype(precision, device)).eval()
    return Subject(model, tokenizer, checkpoint.config, checkpoint.global_step, RunFolder(home) if home else None)
