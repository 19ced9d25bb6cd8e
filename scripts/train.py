"""Train a model.

python train.py attention=nsa
python train.py data=files data.path='corpus/*.jsonl' run_dir=runs/mine trainer.max_steps=2000
python train.py resume=runs/mine
python train.py experiment=small dry_run=true
"""

import sys
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from skimlm.errors import UserError
from skimlm.paths import user_path
from skimlm.scripts.command import resolved, run_command
from skimlm.settings import Settings, differences, flatten
from skimlm.training.config import RunConfig

PATHS = ("run_dir", "resume", "init_from", "data.path", "data.validation", "data.tokenizer", "data.column")
# Choosing a group sets these, even where the choice is the default.
GROUP_KEYS = {
    "attention": ["attention._target_"],
    "block_sizes": ["attention."],
    "model": ["model."],
    "data": ["data.source"],
    "trainer": ["trainer.devices", "trainer.shard"],
    "optimizer": ["optimizer.name"],
    "logger": ["logger.name"],
}


class Launch(Settings):
    """What belongs to this command and not to the run, so it is never saved."""

    run_dir: str | None
    resume: str | None
    trust_code: bool
    dry_run: bool

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> "Launch":
        return cls(**{key: settings.pop(key) for key in cls.model_fields})


def typed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that the command line set, itself or through a group, under their dotted names."""
    typed = [override.partition("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task]
    groups = tuple(prefix for key in typed for prefix in GROUP_KEYS.get(key, []))
    changed = differences(resolved(hydra.compose("train")), settings)
    return {k: v for k, v in flatten(settings).items() if k in typed or k in changed or k.startswith(groups)}


def train_command(settings: dict[str, Any]) -> None:
    launch = Launch.take_from(settings)
    run_dir = user_path(launch.run_dir) if launch.run_dir else None
    if HydraConfig.get().mode == RunMode.MULTIRUN and settings["trainer"]["devices"] != 1:
        raise UserError("every rank would start the whole sweep again: use one device, or a command for each run")
    if launch.resume and settings["init_from"]:
        raise UserError("resume continues a run, and init_from starts a new one: use one of them")
    if not (launch.resume or settings["init_from"]):
        RunConfig.parse(settings)  # a mistake then shows before torch loads

    from skimlm.trained import Trained
    from skimlm.training.plan import plan_resume, plan_run
    from skimlm.training.start import inherit

    if launch.resume:
        plan = plan_resume(user_path(launch.resume), typed_settings(settings), run_dir)
    elif settings["init_from"]:
        source = Trained.open(str(settings["init_from"]), launch.trust_code)
        overrides = list(HydraConfig.get().overrides.task)
        # The source chooses the block sizes, unless the user does: the later override wins.
        attention = resolved(hydra.compose("train", [f"block_sizes={source.block_sizes}", *overrides]))["attention"]
        inherited = inherit(settings | {"attention": attention}, typed_settings(settings), source)
        plan = plan_run(RunConfig.parse(inherited), run_dir)
        plan.source = source
    else:
        plan = plan_run(RunConfig.parse(settings), run_dir)

    from skimlm.training.run import train

    train(plan, launch.trust_code, launch.dry_run)


def main() -> None:
    run_command("train", __doc__, train_command, PATHS)


if __name__ == "__main__":
    main()
