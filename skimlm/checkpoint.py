"""The checkpoint file: plain containers and tensors, so that it loads with `weights_only=True`."""

import pickle
import re
import sys
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skimlm.errors import UserError, first_line, is_out_of_memory
from skimlm.origin import Origin
from skimlm.paths import replacing

FORMAT_VERSION = 2
DATA_RULES = 2  # how text is read and held out. A run keeps those that it began with


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Checkpoint:
    global_step: int
    state_dict: dict[str, Tensor]
    optimizer_state: dict[str, dict[str, Tensor]]  # by parameter name, so it fits any number of devices; may be empty
    config: dict[str, Any]
    tokenizer: dict[str, bytes]
    data_fingerprint: str
    wandb_run_id: str
    frozen: list[str]  # parameters that the run does not train
    origin: Origin
    data_rules: int
    earlier_budgets: list[tuple[int, int]]  # each a step, and the `data.max_tokens` that held until then

    def save(self, path: Path) -> None:
        try:
            with replacing(path) as file:
                torch.save({"format_version": FORMAT_VERSION, **vars(self)}, file)
        except (OSError, RuntimeError) as error:  # torch hides a failed write behind an error of its own
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise UserError(
                f"{path} could not be written ({first_line(cause)}): the earlier checkpoints are whole, "
                "so free some space and resume"
            ) from error

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with zipfile.ZipFile(path) as archive:  # torch writes checksums, but never checks them
                if archive.testzip() is not None:
                    raise zipfile.BadZipFile("its checksum is wrong")
            content = _load(path)
        except pickle.UnpicklingError as error:
            raise UserError(f"{path} holds more than tensors and plain data, so skimlm did not write it") from error
        except PermissionError:
            raise
        except Exception as error:  # damage to the archive's index can surface as almost anything
            if is_out_of_memory(error):  # or a healthy checkpoint would be passed over for an older one
                raise
            raise DamagedCheckpoint(f"{path} is damaged or is no checkpoint ({first_line(error)})") from error
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int):
            raise UserError(f"{path} is not a skimlm checkpoint: name a run folder or a file in its checkpoints/")
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, and this skimlm reads {FORMAT_VERSION}: upgrade it")
        if version == 1:
            from skimlm.migration import upgrade_checkpoint

            content = upgrade_checkpoint(content)
        content.setdefault("optimizer_state", {})  # people drop it before they share a checkpoint
        if missing := [field.name for field in fields(cls) if field.name not in content]:
            raise UserError(f"{path} has lost its {missing[0]}: only the optimizer's state may be left out")
        return cls(**{field.name: content[field.name] for field in fields(cls)})


def _load(path: Path) -> Any:
    # torch cannot map a file whose name is not UTF-8, and such a name is not printable.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=str(path).isprintable())


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step_{step:06d}.ckpt"


def saved_steps(run: Path) -> list[int]:
    names = (re.fullmatch(r"step_(\d+)\.ckpt", path.name) for path in (run / "checkpoints").glob("*"))
    return sorted(int(name[1]) for name in names if name)


def ended_a_run(path: Path) -> bool:
    """Whether its step was the run's last at the time. Only the file's index is read."""
    try:
        content = _load(path)
        return content["global_step"] == content["config"]["trainer"]["max_steps"]
    except Exception:
        return True  # when in doubt, it is kept


def newest_checkpoint(run: Path) -> Checkpoint | None:
    """The newest one that is whole, or None if the run never saved."""
    steps = saved_steps(run)
    for step in reversed(steps):
        try:
            return Checkpoint.read(checkpoint_path(run, step))
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise DamagedCheckpoint(f"{error}, and there is no earlier one: restore it from a copy") from error
            print(f"{error}: using the one before it", file=sys.stderr)
    return None


def run_of(path: Path) -> Path | None:
    """The run folder that `path` is, or lies in."""
    return next(
        (
            folder
            for folder in (path, *path.absolute().parents[:2])
            if (folder / "checkpoints").is_dir() and (folder / "config.yaml").is_file()
        ),
        None,
    )


def find_checkpoint(path: Path) -> Checkpoint:
    """`path` is a checkpoint file or a run folder."""
    if path.is_file():
        return Checkpoint.read(path)
    if not path.exists():
        raise UserError(f"{path} does not exist: name a run folder or a checkpoint file")
    if (checkpoint := newest_checkpoint(path.parent if path.name == "checkpoints" else path)) is None:
        raise UserError(f"{path} holds no checkpoint: name a run that has saved one, or run its first command again")
    return checkpoint
