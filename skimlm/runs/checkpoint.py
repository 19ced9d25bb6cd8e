"""The checkpoint file: plain containers and tensors, so that it loads with `weights_only=True`."""

import pickle
import zipfile
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skimlm.errors import UserError, first_line, is_out_of_memory
from skimlm.model.origin import Origin
from skimlm.system.paths import replacing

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
            from skimlm.runs.migration import upgrade_checkpoint

            content = upgrade_checkpoint(content)
        content.setdefault("optimizer_state", {})  # people drop it before they share a checkpoint
        if missing := [field.name for field in fields(cls) if field.name not in content]:
            raise UserError(f"{path} has lost its {missing[0]}: only the optimizer's state may be left out")
        return cls(**{field.name: content[field.name] for field in fields(cls)})


def _load(path: Path) -> Any:
    # torch cannot map a file whose name is not UTF-8, and such a name is not printable.
    return torch.load(path, map_location="cpu", weights_only=True, mmap=str(path).isprintable())


def ended_a_run(path: Path) -> bool:
    """Whether its step was the run's last at the time. Only the file's index is read."""
    try:
        content = _load(path)
        return content["global_step"] == content["config"]["trainer"]["max_steps"]
    except Exception:
        return True  # when in doubt, it is kept
