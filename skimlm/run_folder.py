"""The files of a run. The folder stands alone, so it can be moved to another machine and used there."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from skimlm.errors import UserError, first_line
from skimlm.paths import write_text

Row = dict[str, Any]

RUN_FILES = "checkpoints", "metrics.jsonl", "run.json", "validation.txt", "loss.png", "needle"
_ALL_RUN_FILES = {*RUN_FILES, "config.yaml", "loss_by_position.json", "harness", "wandb"}


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def about_file(self) -> Path:
        """The wandb run id, parameter counts, the commit, library versions and hardware."""
        return self.path / "run.json"

    @property
    def validation_file(self) -> Path:
        return self.path / "validation.txt"

    @property
    def positions_file(self) -> Path:
        """The latest validation loss at each position in the context."""
        return self.path / "loss_by_position.json"

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{self.config_file} is not YAML ({first_line(error)}): mend it") from None
        if not isinstance(config, dict) or "trainer" not in config:
            raise UserError(f"{self.config_file} is not a run's config: restore it, or name another folder")
        return config

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.config_file, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    def read_about(self) -> dict[str, Any]:
        return read_json(self.about_file) if self.about_file.exists() else {}

    def read_validation(self) -> str:
        return self.validation_file.read_bytes().decode()  # as text, a carriage return would become a line feed

    def read_metrics(self) -> list[Row]:
        """A last line that a kill cut short is dropped."""
        text = self.metrics_file.read_text() if self.metrics_file.exists() else ""
        lines = enumerate(text.split("\n")[:-1], 1)
        return [_parsed(line, f"{self.metrics_file}, line {number},") for number, line in lines if line.strip()]

    def write_metrics(self, rows: Iterable[Row]) -> None:
        write_text(self.metrics_file, "".join(map(_json_line, rows)))

    def append_metrics(self, rows: Iterable[Row]) -> None:
        with self.metrics_file.open("a") as file:
            file.write("".join(map(_json_line, rows)))


def is_run_output(file: Path, top: Path) -> bool:
    """Whether a run wrote this file, in `top` or a folder below it. A user's own files may lie beside a run's."""
    return any(
        place.name in _ALL_RUN_FILES
        and all((place.parent / name).is_file() for name in ("config.yaml", "metrics.jsonl"))
        for place in (file, *file.parents)
        if place != top and place.is_relative_to(top)
    )


def read_json(path: Path) -> Any:
    return _parsed(path.read_bytes(), path)


def _parsed(text: str | bytes, place: object) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{place} is not JSON ({first_line(error)}): mend or remove it") from None


def _json_line(row: Row) -> str:
    """JSON has no NaN, so a number that is not finite becomes null."""
    return json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}) + "\n"
