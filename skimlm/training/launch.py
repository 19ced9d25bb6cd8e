"""From what was typed to a run, for the command and for `skimlm.train`. Mistakes show before torch loads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import hydra

from skimlm.cli.command import resolved
from skimlm.errors import UserError
from skimlm.settings import Settings, differences, flatten
from skimlm.system.paths import user_path
from skimlm.training.config import RunConfig

if TYPE_CHECKING:
    from skimlm.training.plan import Plan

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


def run_config(overrides: list[str]) -> RunConfig:
    return RunConfig.parse(_composed(overrides)[1])


def plan_of(overrides: list[str]) -> "Plan":
    """What train.py would do with these."""
    return make_plan(*_composed(overrides), overrides)


def _composed(overrides: list[str]) -> tuple[Launch, dict[str, Any]]:
    settings = resolved(hydra.compose("train", overrides))
    return Launch.take_from(settings), settings


def typed_settings(settings: Mapping[str, Any], overrides: list[str]) -> dict[str, Any]:
    """The settings that the overrides set, themselves or through a group, under their dotted names."""
    typed = [override.partition("=")[0].lstrip("+~") for override in overrides]
    groups = tuple(prefix for key in typed for prefix in GROUP_KEYS.get(key, []))
    changed = differences(resolved(hydra.compose("train")), settings)
    return {k: v for k, v in flatten(settings).items() if k in typed or k in changed or k.startswith(groups)}


def make_plan(launch: Launch, settings: dict[str, Any], overrides: list[str]) -> "Plan":
    run_dir = user_path(launch.run_dir) if launch.run_dir else None
    if launch.resume and settings["init_from"]:
        raise UserError("resume continues a run, and init_from starts a new one: use one of them")
    config = None if launch.resume or settings["init_from"] else RunConfig.parse(settings)

    from skimlm.runs.saved_model import SavedModel
    from skimlm.training.plan import plan_resume, plan_run
    from skimlm.training.start import inherit

    if config:
        return plan_run(config, run_dir)
    typed = typed_settings(settings, overrides)
    if launch.resume:
        return plan_resume(user_path(launch.resume), typed, run_dir, launch.trust_code)
    source = SavedModel.open(str(settings["init_from"]), launch.trust_code)
    # The source chooses the block sizes, unless the user does: the later override wins.
    attention = resolved(hydra.compose("train", [f"block_sizes={source.block_sizes}", *overrides]))["attention"]
    plan = plan_run(RunConfig.parse(inherit(settings | {"attention": attention}, typed, source)), run_dir)
    plan.source = source
    return plan
