"""Train a model.

python train.py attention=nsa
python train.py data=files data.path='corpus/*.jsonl' run_dir=runs/mine trainer.max_steps=2000
python train.py resume=runs/mine
"""

import sys
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import hydra
from hydra.core.hydra_config import HydraConfig

from skimlm.scripts.command import resolved, run_command
from skimlm.settings import Settings, differences, flatten
from skimlm.training.config import RunConfig

PATHS = ("run_dir", "resume", "data.path", "data.validation", "data.tokenizer", "data.column")
# Choosing a group sets these, even where the choice is the default.
GROUP_KEYS = {"attention": "attention._target_", "model": "model.", "data": "data.source", "trainer": "trainer.devices"}
GROUP_KEYS |= {"optimizer": "optimizer.name", "logger": "logger.name", "block_sizes": "attention."}


class Launch(Settings):
    """What belongs to this command and not to the run, so it is never saved."""

    run_dir: str | None
    resume: str | None
    trust_code: bool

    @classmethod
    def take_from(cls, settings: dict[str, Any]) -> "Launch":
        return cls(**{key: settings.pop(key) for key in cls.model_fields})


def typed_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that the command line set, itself or through a group, under their dotted names."""
    typed = [override.partition("=")[0].lstrip("+~") for override in HydraConfig.get().overrides.task]
    groups = tuple(GROUP_KEYS[key] for key in typed if key in GROUP_KEYS)
    changed = differences(resolved(hydra.compose("train")), settings)
    return {k: v for k, v in flatten(settings).items() if k in typed or k in changed or k.startswith(groups)}


def train_command(settings: dict[str, Any]) -> None:
    launch = Launch.take_from(settings)
    run_dir = Path(launch.run_dir).expanduser() if launch.run_dir else None
    config = None if launch.resume else RunConfig.parse(settings)

    from skimlm.training.plan import plan_resume, plan_run

    plan = (
        plan_run(config, run_dir)
        if config
        else plan_resume(Path(str(launch.resume)).expanduser(), typed_settings(settings), run_dir)
    )

    from skimlm.training.run import train

    train(plan, launch.trust_code)


def main() -> None:
    run_command("train", __doc__, train_command, PATHS)


if __name__ == "__main__":
    main()
