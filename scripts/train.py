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

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.training.launch import PATHS, Launch, make_plan


def train_command(settings: dict[str, Any]) -> None:
    if HydraConfig.get().mode == RunMode.MULTIRUN and settings["trainer"]["devices"] != 1:
        raise UserError("every rank would start the whole sweep again: use one device, or a command for each run")
    launch = Launch.take_from(settings)
    with make_plan(launch, settings, list(HydraConfig.get().overrides.task)) as plan:
        from skimlm.training.run import train

        if code := train(plan, launch.trust_code, launch.dry_run):
            sys.exit(code)


def main() -> None:
    run_command("train", __doc__, train_command, PATHS)


if __name__ == "__main__":
    main()
