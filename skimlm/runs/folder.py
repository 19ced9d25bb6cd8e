"""A run's folder and its checkpoints. The folder stands alone, so it can be moved to another machine and used there."""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import yaml

from skimlm.errors import UserError, first_line
from skimlm.runs.checkpoint import Checkpoint, DamagedCheckpoint, ended_a_run
from skimlm.system.paths import lock, unused, write_text
from skimlm.system.plots import picture, short_number

Row = dict[str, Any]  # of metrics, by their names


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def around(cls, path: Path) -> Self | None:
        """The run folder that `path` is, or lies in."""
        for folder in (path, *path.absolute().parents[:2]):
            if (folder / "checkpoints").is_dir() and (folder / "config.yaml").is_file():
                return cls(folder)
        return None

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def about_file(self) -> Path:
        """The wandb run id, parameter counts, the code and its commit, library versions and hardware."""
        return self.path / "run.json"

    @property
    def validation_file(self) -> Path:
        return self.path / "validation.txt"

    @property
    def positions_file(self) -> Path:
        """The latest validation loss at each position in the context."""
        return self.path / "loss_by_position.json"

    @property
    def loss_picture(self) -> Path:
        return self.path / "loss.png"

    def lock(self) -> BinaryIO:
        """Held until the file is closed, or the process ends."""
        if (held := lock(self.path / ".lock", wait=False)) is None:
            raise UserError(f"another process is training in {self.path}: wait for it, stop it, or set another run_dir")
        return held

    def start_at(self, step: int, config: Mapping[str, Any], rows: Iterable[Row]) -> None:
        """Bring the files to the step that training starts from. Any later checkpoint was found to be damaged."""
        for damaged in (self.checkpoint_file(later) for later in self.saved_steps() if later > step):
            damaged.rename(unused(damaged.with_suffix(".damaged")))
        for leftover in [*self.path.glob(".*.partial"), *self.path.glob("checkpoints/.*.partial")]:
            leftover.unlink()
        write_text(self.config_file, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))
        write_text(self.metrics_file, "".join(_json_line(row) for row in rows if row["step"] <= step))

    def failed_at_start(self) -> bool:
        """Such a run has no result to protect."""
        return (
            self.about_file.exists() and not self.validation_losses() and not any(self.path.glob("checkpoints/step_*"))
        )

    def diverged(self) -> bool:
        """Whether its last step was not finite."""
        last = next(reversed(self.read_metrics()), {})
        return any(last.get(key, 0) is None for key in ("train/loss", "train/attention_loss", "grad_norm", "val/loss"))

    def read_config(self) -> dict[str, Any]:
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except yaml.YAMLError as error:
            raise UserError(f"{self.config_file} is not YAML ({first_line(error)}): mend it") from None
        if not isinstance(config, dict) or "trainer" not in config:
            raise UserError(f"{self.config_file} is not a run's config: restore it, or name another folder")
        return config

    def read_about(self) -> dict[str, Any]:
        return read_json(self.about_file) if self.about_file.exists() else {}

    def read_validation(self) -> str:
        return self.validation_file.read_bytes().decode()  # as text, a carriage return would become a line feed

    def read_metrics(self) -> list[Row]:
        """A last line that a kill cut short is dropped."""
        text = self.metrics_file.read_text() if self.metrics_file.exists() else ""
        lines = enumerate(text.split("\n")[:-1], 1)
        return [_parsed(line, f"{self.metrics_file}, line {number},") for number, line in lines if line.strip()]

    def append_metrics(self, rows: Iterable[Row]) -> None:
        with self.metrics_file.open("a") as file:
            file.write("".join(map(_json_line, rows)))

    def validation_losses(self) -> dict[int, float]:
        return {row["step"]: row["val/loss"] for row in self.read_metrics() if row.get("val/loss") is not None}

    def plot_loss(self, title: str) -> None:
        rows = self.read_metrics()
        styles = ("train/loss", "training", {"linewidth": 0.8}), ("val/loss", "validation", {"marker": "o"})
        with picture(self.loss_picture) as ((axes,),):
            for key, label, style in styles:
                known = [row for row in rows if row.get(key) is not None]
                axes.plot([row["tokens"] for row in known], [row[key] for row in known], label=label, **style)
            axes.set(title=title, xlabel="tokens", ylabel="loss (nats per token)")
            axes.xaxis.set_major_formatter(short_number)
            axes.grid(alpha=0.25)
            axes.legend()

    def checkpoint_file(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}.ckpt"

    def saved_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)\.ckpt", path.name) for path in self.path.glob("checkpoints/*"))
        return sorted(int(name[1]) for name in names if name)

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest one that is whole, or None if the run never saved."""
        steps = self.saved_steps()
        for step in reversed(steps):
            try:
                return Checkpoint.read(self.checkpoint_file(step))
            except DamagedCheckpoint as error:
                if step == steps[0]:
                    raise DamagedCheckpoint(f"{error}, and there is no earlier one: restore it from a copy") from error
                print(f"{error}: using the one before it", file=sys.stderr)
        return None

    def save(self, checkpoint: Checkpoint, keep: int, validation_losses: Mapping[int, float]) -> None:
        """Then deletes all but the latest `keep`, the best, and those at which the run had finished."""
        with self.metrics_file.open() as log:  # after a power cut, the log must still reach the checkpoint
            os.fsync(log.fileno())
        checkpoint.save(self.checkpoint_file(checkpoint.global_step))
        steps = self.saved_steps()
        best = min(
            (step for step in steps if step in validation_losses), key=validation_losses.__getitem__, default=None
        )
        for step in steps[:-keep]:
            if step != best and not ended_a_run(self.checkpoint_file(step)):
                self.checkpoint_file(step).unlink()


def find_checkpoint(path: Path) -> Checkpoint:
    """`path` is a checkpoint file or a run folder."""
    if path.is_file():
        return Checkpoint.read(path)
    if not path.exists():
        raise UserError(f"{path} does not exist: name a run folder or a checkpoint file")
    if (checkpoint := RunFolder(path.parent if path.name == "checkpoints" else path).newest_checkpoint()) is None:
        raise UserError(f"{path} holds no checkpoint: name a run that has saved one, or run its first command again")
    return checkpoint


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
