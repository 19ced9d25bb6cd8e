"""Hydra configs, ours and the user's, and ways to read one without Hydra."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from skimlm.errors import UserError

USER_FOLDER = "SKIMLM_CONFIG_DIR"  # what --config-dir named. As a variable it reaches the processes that we start


def folders() -> list[Path]:
    """Ours comes first, as it does for Hydra."""
    theirs = os.environ.get(USER_FOLDER)
    if theirs and not Path(theirs).is_dir():
        raise UserError(f"the config folder {theirs} does not exist: check --config-dir or {USER_FOLDER}")
    return [Path(__file__).parent, *([Path(theirs).absolute()] if theirs else [])]


def choices(group: str) -> list[str]:
    return sorted({file.stem for folder in folders() for file in (folder / group).glob("*.yaml")})


def text_of(name: str) -> str:
    files = (folder / f"{name}.yaml" for folder in folders())
    return next(file for file in files if file.exists()).read_text("utf-8-sig")


def attention_settings(name: str, block_sizes: str, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    config = OmegaConf.create({"block_sizes": block_sizes, "attention": _read("attention", name)})
    config.attention.update(changes or {})
    settings = cast(dict[str, Any], OmegaConf.to_container(config.attention, resolve=True))
    return {key: value for key, value in settings.items() if key != "sizes"}


def preset_shape(name: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(_read("model", name).model))


def _read(group: str, name: str) -> Any:
    if name not in choices(group):
        raise UserError(f"there is no {group} named {name}: use {', '.join(choices(group))}")
    own: Any = OmegaConf.create(text_of(f"{group}/{name}"))
    order = [*own.pop("defaults", []), "_self_"]  # a user's file may start from another of its group
    return OmegaConf.merge(*(own if part == "_self_" else _read(group, part) for part in dict.fromkeys(order)))
