"""Deciding where a run lives and what it continues from. Nothing is written until `Plan.claim`."""

import hashlib
import os
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

from skimlm.errors import UserError
from skimlm.runs.checkpoint import Checkpoint
from skimlm.runs.folder import RunFolder, find_checkpoint
from skimlm.runs.migration import LATER_SETTINGS, keeping_no_selector_loss
from skimlm.runs.saved_model import SavedModel
from skimlm.settings import assign, differences
from skimlm.system import run_files
from skimlm.system.paths import check_destination, is_writable, unused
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
WATCHING = "needle.", "logger.group"  # how a run is evaluated or filed is no part of what it is
CHOSEN_FOLDER = "SKIMLM_RUN_DIR"  # tells the other ranks, which Lightning starts with the same arguments


@dataclass
class Plan:
    config: RunConfig
    folder: RunFolder
    checkpoint: Checkpoint | None = None
    parent: RunFolder | None = None  # the run that a new folder branches from
    held: BinaryIO | None = None
    source: SavedModel | None = None  # of `init_from`

    @property
    def first_step(self) -> int:
        return self.checkpoint.global_step if self.checkpoint else 0

    def claim(self) -> None:
        """Make the folder this process's, and bring its files to the step that training starts from."""
        check_destination(self.folder.path, "run_dir")
        if self.held is None:
            self.held = self.folder.lock()
            if self.folder.config_file.exists():
                raise UserError(f"another process has just started a run in {self.folder.path}: choose another run_dir")
        self.folder.start_at(self.first_step, self.config.plain(), (self.parent or self.folder).read_metrics())

    def drop_extension(self) -> bool:
        """Bring a finished run's files back to its last checkpoint, if a longer run from there never saved."""
        if not (self.checkpoint and self.held) or self.folder.read_config()["trainer"]["max_steps"] == self.first_step:
            return False
        self.config = RunConfig.parse(self.checkpoint.config)
        self.claim()
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.held:
            self.held.close()


def is_first_process() -> bool:
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))


def plan_run(config: RunConfig, run_dir: Path | None) -> Plan:
    """A new run, or the continuation of the same one in `run_dir`."""
    return _enter(config, run_dir or _chosen_folder() or _default_folder(config))


def plan_resume(source: Path, overrides: Mapping[str, Any], run_dir: Path | None, trust_code: bool) -> Plan:
    """Continue in place. From any checkpoint but a run's newest, branch into a new folder and leave the run alone."""
    home = RunFolder.around(source)
    run_dir = run_dir or _chosen_folder()
    in_place = home is not None and (run_dir is None or run_dir.resolve() == home.path.resolve())
    # The lock comes first, or a process that is still stopping could save after we have read.
    held = _lock(home) if home and in_place else None
    checkpoint = find_checkpoint(source)
    step = checkpoint.global_step
    saved = RunConfig.parse(checkpoint.config)
    if home and in_place and (source.is_dir() or step == max(home.saved_steps(), default=step)):
        # An earlier resume may have changed settings, and been killed before it saved.
        pending = differences(saved.plain(), RunConfig.parse(home.read_config()).plain())
        saved = _overridden(saved, {key: new for key, (_, new) in pending.items()})
        return Plan(_continued(checkpoint, saved, overrides, trust_code), home, checkpoint, held=held)
    if held:
        held.close()
    if in_place and run_dir:
        raise UserError(f"{run_dir} has checkpoints after step {step}, which would be overwritten: set another run_dir")
    config = _continued(checkpoint, saved, overrides, trust_code)
    name = home.path.resolve() if home else Path("runs", config.attention_name)
    plan = _enter(config, run_dir or unused(name.with_name(f"{name.name}-from-{step}")))
    if plan.checkpoint is None:
        plan.checkpoint = checkpoint
        plan.parent = home
    return plan


def _overridden(config: RunConfig, overrides: Mapping[str, Any]) -> RunConfig:
    settings = config.plain()
    for key, value in overrides.items():
        assign(settings, key, value)
    settings["attention"] = keeping_no_selector_loss(config.attention, settings["attention"])
    for key, (old, new) in differences(config.plain(), settings).items():
        if key.startswith(FIXED_ON_RESUME):
            raise UserError(f"{key} cannot change on resume, from {old} to {new}: drop it, or use init_from=")
    return RunConfig.parse(settings)


def _continued(checkpoint: Checkpoint, before: RunConfig, overrides: Mapping[str, Any], trust_code: bool) -> RunConfig:
    for key in ("callbacks", "loggers"):
        if getattr(before.trainer, key) and f"trainer.{key}" not in overrides and not trust_code:
            raise UserError(f"this run has trainer.{key}, which run code: pass trust_code=true, or trainer.{key}=[]")
    config = _overridden(before, overrides)
    if config.hub_budget and before.data.max_tokens == before.hub_budget and "data.max_tokens" not in overrides:
        # The budget was ours and not the user's, so it grows with the run.
        config = config.with_budget(max(config.hub_budget, checkpoint.config["data"]["max_tokens"] or 0))
    step = checkpoint.global_step
    last = config.trainer.max_steps
    if last < step:
        raise UserError(f"trainer.max_steps={last} lies before step {step}: raise it")
    if last == step != checkpoint.config["trainer"]["max_steps"]:
        raise UserError(f"trainer.max_steps={last} leaves no step in which to finish the run: raise it")
    return config


def _enter(config: RunConfig, path: Path) -> Plan:
    folder = RunFolder(path)
    if not folder.config_file.exists():
        check_destination(path, "run_dir", run_files.RESULTS if is_first_process() else ())
        return Plan(config, folder)
    earlier = RunConfig.parse(folder.read_config()).plain()
    if not folder.failed_at_start():
        attention = keeping_no_selector_loss(earlier["attention"], config.attention)
        config = config.model_copy(update={"attention": attention})
    changed = [x for x in differences(earlier, config.plain()).items() if not x[0].startswith(WATCHING)]
    if changed and not folder.failed_at_start():
        key, (old, new) = changed[0]
        raise UserError(f"{path} holds a run with {key}={old}, not {new}: choose another run_dir, or use resume={path}")
    held = _lock(folder)
    return Plan(config, folder, folder.newest_checkpoint(), held=held)


def _lock(folder: RunFolder) -> BinaryIO | None:
    """If the folder is read-only, `claim` will say so."""
    return folder.lock() if is_first_process() and is_writable(folder.path) else None


def _chosen_folder() -> Path | None:
    return Path(os.environ[CHOSEN_FOLDER]) if CHOSEN_FOLDER in os.environ and not is_first_process() else None


def _default_folder(config: RunConfig) -> Path:
    if job := os.environ.get("SLURM_JOB_ID"):
        # A requeued job keeps its id, and so finds its own run and no other job's.
        def folder(left_out: Any) -> Path:
            digest = hashlib.sha256(config.model_dump_json(exclude=left_out).encode()).hexdigest()[:6]
            return Path("runs", f"{config.attention_name}-job{job}-{digest}")

        return released if (released := folder(LATER_SETTINGS)).exists() else folder(None)
    return unused(Path("runs", f"{config.attention_name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"))
