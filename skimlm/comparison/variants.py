"""The variants that a comparison was asked for: each a name, and what train.py would be given for it."""

import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import hydra

from skimlm.cli.command import as_override, for_hydra
from skimlm.conf import choices
from skimlm.errors import UserError
from skimlm.training.launch import PATHS

INSTEAD = {
    "attention": "attentions=[...]",
    "seed": "seeds=[...]",
    "run_dir": "out=",
    "resume": "the same command again",
}
EXAMPLE = "variants.paper='attention=nsa attention.selector_loss=0'"


@dataclass(frozen=True)
class Variant:
    name: str
    overrides: list[str]
    has_own_rate: bool = False

    def changed(self, override: str) -> "Variant":
        return replace(self, overrides=[*self.overrides, override])

    def job(self, seed: int, folder: Path) -> "Job":
        return Job(self.name, [*self.overrides, f"seed={seed}", as_override("run_dir", str(folder))], folder)


@dataclass(frozen=True)
class Job:
    """One run to train."""

    variant: str
    overrides: list[str]
    folder: Path


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def variants_of(
    attentions: list[str], named: Mapping[str, str], arguments: list[str], not_for_runs: Collection[str]
) -> list[Variant]:
    """`arguments` apply to all, but a setting of an attention only to those that have it. A variant's own win."""
    typed = {key_of(x): x for x in arguments if key_of(x) not in not_for_runs}
    for key in typed.keys() & INSTEAD:
        raise UserError(f"{key} does not apply to a comparison: use {INSTEAD[key]}")
    shared = [x for key, x in typed.items() if not key.startswith("attention.")]
    special = [x for key, x in typed.items() if key.startswith("attention.")]
    unused = set(special)
    variants = []
    for name, text in (dict.fromkeys(attentions, "") | dict(named)).items():
        own = _own_settings(name, text, not_for_runs)
        has = hydra.compose("train", [*shared, *own]).attention
        fitting = [x for x in special if key_of(x).split(".")[1] in has]
        unused -= set(fitting)
        variants.append(Variant(name, [*shared, *fitting, *own], "optimizer.lr" in map(key_of, own)))
    if not variants:
        raise UserError(f"there is nothing to compare: add attentions=[dense,window,nsa], or {EXAMPLE}")
    for override in sorted(unused):
        raise UserError(f"{key_of(override)} is not a setting of {' or '.join(x.name for x in variants)}: remove it")
    if len({variant.name.casefold() for variant in variants}) < len(variants):
        raise UserError("two variants' names differ only in case, and would share a folder on some disks: rename one")
    return variants


def _own_settings(name: str, text: str, not_for_runs: Collection[str]) -> list[str]:
    if not re.fullmatch(r"\w[\w.+-]{0,63}", name):
        raise UserError(f"{name!r} cannot name a variant: use up to 64 letters, digits and _.+-, as in {EXAMPLE}")
    try:
        own = shlex.split(text)
    except ValueError as error:
        raise UserError(f"variants.{name} cannot be read ({error}): write it as in {EXAMPLE}") from None
    for override in own:
        key = key_of(override)
        if "=" not in override:
            raise UserError(f"variants.{name} has {override!r}, which is not key=value: write it as in {EXAMPLE}")
        if key in (*not_for_runs, "seed", "run_dir", "resume", "dry_run") or key.startswith("needle."):
            raise UserError(f"variants.{name} cannot set {key}, which is the same for the whole comparison")
    if "attention" not in map(key_of, own):
        if text and name not in choices("attention"):
            raise UserError(f"variants.{name} names no attention: add one, as in {EXAMPLE}")
        own.insert(0, f"attention={name}")
    return for_hydra("train", own, PATHS)
