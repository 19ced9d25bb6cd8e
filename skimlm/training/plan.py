"""Deciding where a run lives and what it continues from. Nothing is written until `Plan.claim`."""

import hashlib
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from skimlm.checkpoint import Checkpoint, checkpoint_path, find_checkpoint, newest_checkpoint, run_of, saved_steps
from skimlm.errors import UserError
from skimlm.paths import check_destination, is_writable, lock, unused
from skimlm.run_folder import RUN_FILES, RunFolder
from skimlm.settings import assign, differences, flatten
from skimlm.trained import Trained
from skimlm.training.config import RunConfig

# The weights, the optimizer's state or the order of the data would no longer fit.
FIXED_ON_RESUME = (
    "model.",
    "attention.",
    "seed",
    "data.tokenizer",
    "data.seq_len",
    "data.batch_tokens",
    "optimizer.name",
    "optimizer.only_new",
    "init_from",
)
CHOSEN_FOLDER = "SKIMLM_RUN_DIR"  # tells the other ranks, which Lightning starts with the same arguments


@dataclass
class Plan:
    config: RunConfig
    folder: RunFolder
    checkpoint: Checkpoint | None = None
    parent: RunFolder | None = None  # the run that a new folder branches from
    held: BinaryIO | None = None
    source: Trained | None = None  # of `init_from`

    @property
    def first_step(self) -> int:
        return self.checkpoint.global_step if self.checkpoint else 0

    def claim(self) -> None:
        """Make the folder this process's, and bring its files to the step that training starts from."""
        folder, step = self.folder, self.first_step
        check_destination(folder.path, "run_dir")
        if self.held is None:
            self.held = _lock(folder)
            if folder.config_file.exists():
                raise UserError(f"another process has just started a run in {folder.path}: choose another run_dir")
        for damaged in (checkpoint_path(folder.path, later) for later in saved_steps(folder.path) if later > step):
            damaged.rename(unused(damaged.with_suffix(".damaged")))
        for leftover in [*folder.path.glob(".*.partial"), *folder.path.glob("checkpoints/.*.partial")]:
            leftover.unlink()
        folder.write_config(self.config.plain())
        folder.write_metrics([row for row in (self.parent or folder).read_metrics() if row["step"] <= step])

    def drop_extension(self) -> bool:
        """Bring a finished run's files back to its last checkpoint, if a longer run from there never saved."""
        if not (self.checkpoint and self.held) or self.folder.read_config()["trainer"]["max_steps"] == self.first_step:
            return False
        self.config = RunConfig.parse(self.checkpoint.config)
        self.claim()
        return True

    def close(self) -> None:
        if self.held:
            self.held.close()


def is_first_process() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


def plan_run(config: RunConfig, run_dir: Path | None) -> Plan:
    """A new run, or the continuation of the same one in `run_dir`."""
    return _enter(config, run_dir or _chosen_folder() or _default_folder(config))


def plan_resume(source: Path, overrides: Mapping[str, Any], run_dir: Path | None) -> Plan:
    """Continue in place. From any checkpoint but a run's newest, branch into a new folder and leave the run alone."""
    home, run_dir = run_of(source), run_dir or _chosen_folder()
    in_place = home is not None and (run_dir is None or run_dir.resolve() == home.resolve())
    # The lock comes first, or a process that is still stopping could save after we have read.
    held = _lock(RunFolder(home)) if home and in_place else None
    checkpoint = find_checkpoint(source)
    step, saved = checkpoint.global_step, RunConfig.parse(checkpoint.config)
    if home and in_place:
        folder = RunFolder(home)
        if source.is_dir() or step == max(saved_steps(home), default=step):
            # An earlier resume may have changed settings, and been killed before it saved.
            pending = {key: new for key, (_, new) in differences(checkpoint.config, folder.read_config()).items()}
            config = _apply(checkpoint, _overridden(saved, pending), overrides)
            return Plan(config, folder, checkpoint, held=held)
        if held:
            held.close()
        if run_dir:
            raise UserError(
                f"{home} has checkpoints after step {step}, which would be overwritten: set another run_dir"
            )
    config = _apply(checkpoint, saved, overrides)
    name = home.resolve() if home else Path("runs", config.attention_name)
    plan = _enter(config, run_dir or unused(name.with_name(f"{name.name}-from-{step}")))
    if plan.checkpoint is None:
        plan.checkpoint, plan.parent = checkpoint, RunFolder(home) if home else None
    return plan


def _overridden(config: RunConfig, overrides: Mapping[str, Any]) -> RunConfig:
    settings = config.plain()
    saved = flatten(settings)
    for key, value in overrides.items():
        if key.startswith(FIXED_ON_RESUME) and saved.get(key) != value:
            raise UserError(
                f"{key} cannot change on resume, from {saved.get(key)} to {value}: drop it, or use init_from="
            )
        assign(settings, key, value)
    return RunConfig.parse(settings)


def _apply(checkpoint: Checkpoint, before: RunConfig, overrides: Mapping[str, Any]) -> RunConfig:
    config = _overridden(before, overrides)
    if config.hub_budget and before.data.max_tokens == before.hub_budget and "data.max_tokens" not in overrides:
        # The budget was ours and not the user's, so it grows with the run.
        config = config.with_budget(max(config.hub_budget, checkpoint.config["data"]["max_tokens"] or 0))
    step, last = checkpoint.global_step, config.trainer.max_steps
    if last < step:
        raise UserError(f"trainer.max_steps={last} lies before step {step}: raise it")
    if last == step != checkpoint.config["trainer"]["max_steps"]:
        raise UserError(f"trainer.max_steps={last} leaves no step in which to finish the run: raise it")
    return config


def _enter(config: RunConfig, path: Path) -> Plan:
    folder = RunFolder(path)
    if not folder.config_file.exists():
        check_destination(path, "run_dir", RUN_FILES if is_first_process() else ())
        return Plan(config, folder)
    earlier = RunConfig.parse(folder.read_config()).plain()
    changed = [item for item in differences(earlier, config.plain()).items() if not _is_grid(item[0])]
    if changed and not _failed_at_start(folder):
        key, (old, new) = changed[0]
        raise UserError(f"{path} holds a run with {key}={old}, not {new}: choose another run_dir, or use resume={path}")
    held = _lock(folder)
    return Plan(config, folder, newest_checkpoint(path), held=held)


def _is_grid(key: str) -> bool:
    """How a run is evaluated is no part of what it is."""
    return key.startswith("needle.")


def _failed_at_start(folder: RunFolder) -> bool:
    """Such a run has no result to protect, and cannot be resumed with the settings that would mend it."""
    validated = any(row.get("val/loss") is not None for row in folder.read_metrics())
    return folder.about_file.exists() and not validated and not any((folder.path / "checkpoints").glob("step_*"))


def _lock(folder: RunFolder) -> BinaryIO | None:
    if not is_first_process() or not is_writable(folder.path):  # which `claim` will say, if it is ever written to
        return None
    if (held := lock(folder.path / ".lock", wait=False)) is None:
        raise UserError(f"another process is training in {folder.path}: wait for it, stop it, or set another run_dir")
    return held


def _chosen_folder() -> Path | None:
    return Path(os.environ[CHOSEN_FOLDER]) if CHOSEN_FOLDER in os.environ and not is_first_process() else None


def _default_folder(config: RunConfig) -> Path:
    if job := os.environ.get("SLURM_JOB_ID"):
        # A requeued job keeps its id, and so finds its own run and no other job's.
        digest = hashlib.sha256(config.model_dump_json().encode()).hexdigest()[:6]
        return Path("runs", f"{config.attention_name}-job{job}-{digest}")
    return unused(Path("runs", f"{config.attention_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"))
