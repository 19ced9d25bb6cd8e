"""Hydra configs, and ways to read one without Hydra."""

from importlib.resources import files
from typing import Any, cast

from omegaconf import OmegaConf

from skimlm.errors import UserError


def choices(group: str) -> list[str]:
    return sorted(file.name[:-5] for file in (files(__name__) / group).iterdir() if file.name.endswith(".yaml"))


def attention_settings(name: str, block_sizes: str) -> dict[str, Any]:
    config = OmegaConf.create({"block_sizes": block_sizes, "attention": _read("attention", name)})
    settings = cast(dict[str, Any], OmegaConf.to_container(config.attention, resolve=True))
    return {key: value for key, value in settings.items() if key != "sizes"}


def preset_shape(name: str) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(_read("model", name).model))


def _read(group: str, name: str) -> Any:
    if name not in choices(group):
        raise UserError(f"there is no {group} named {name}: use {', '.join(choices(group))}")
    return OmegaConf.create((files(__name__) / group / f"{name}.yaml").read_text())
