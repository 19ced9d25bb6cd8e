"""The settings of every command that loads a model."""

from typing import Any

from skimlm.settings import Accelerator, Backend, Precision, Settings


class LoadSettings(Settings):
    checkpoint: str
    convert: str | None = None
    attention: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    device: Accelerator = "auto"
    precision: Precision = "auto"
    backend: Backend = "auto"
    trust_code: bool = False
