"""The settings of every command that loads a model."""

import re
from pathlib import Path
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

    def variant_name(self, in_run_folder: bool, *more: str | None) -> str:
        """For a folder of results. It is empty for a run's own model as it was trained."""
        parts = [None if in_run_folder else Path(self.checkpoint).name, self.convert, self.attention, *more]
        return re.sub(r"[^\w.]+", "-", " ".join(map(str, filter(None, parts)))).strip("-")
