"""From what was typed to the runs of a comparison, and its report. Mistakes show before torch loads."""

import glob
import hashlib
from pathlib import Path
from typing import Annotated, Any

import hydra
from pydantic import Field

from skimlm.cli.command import as_override
from skimlm.errors import UserError
from skimlm.evaluation.needle.grid import Grid
from skimlm.settings import Seed, Settings
from skimlm.system.paths import check_destination, user_path
from skimlm.system.terminal import duration, size
from skimlm.training.launch import Launch, run_config, typed_settings

TRAINING_ONLY = "attentions=", "seeds=", "match_parameters=", "dry_run="
# These continue a comparison, and do not start another.
LATER_CHANGES = "attentions", "seeds", "dry_run", *(f"needle.{key}" for key in Grid.model_fields)
OUTPUTS = "report.html", "summary.csv", "runs.csv", "needles.csv", "loss*.*", "needle_*.p??", "costs.p??"


class Request(Settings):
    attentions: Annotated[list[str], Field(min_length=1)]
    seeds: Annotated[list[Seed], Field(min_length=1)]
    match_parameters: bool
    runs: str | Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None
    out: str | None


def digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:6]


def destination(typed: str) -> Path:
    """An earlier report is replaced, and nothing else."""
    out = user_path(typed)
    ours = (out / "summary.csv").is_file() and (out / "summary.csv").read_bytes().startswith(b"attention,seeds,")
    check_destination(out, "out=", () if ours else OUTPUTS)
    return out


def find_runs(patterns: str | list[str]) -> list[Path]:
    found: dict[Path, Path] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        named = user_path(pattern)
        matches = [named] if named.exists() else map(Path, sorted(glob.glob(str(named))))
        if not (folders := [file.parent for match in matches for file in sorted(match.rglob("run.json"))]):
            raise UserError(f"runs={pattern} holds no run: name folders that train.py wrote")
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())


def overrides_by_attention(attentions: list[str], arguments: list[str]) -> dict[str, list[str]]:
    """What was typed. A setting of an attention goes to those attentions that have it."""
    typed = {x.partition("=")[0].lstrip("+~"): x for x in arguments}
    for key, instead in {
        "attention": "attentions=[...]",
        "seed": "seeds=[...]",
        "run_dir": "out=",
        "resume": "the same command again",
    }.items():
        if key in typed:
            raise UserError(f"{key} does not apply to a comparison: use {instead}")
    shared = [x for key, x in typed.items() if key not in Request.model_fields and not key.startswith("attention.")]
    special = {key.removeprefix("attention."): x for key, x in typed.items() if key.startswith("attention.")}
    has = {name: hydra.compose("train", [*shared, f"attention={name}"]).attention for name in attentions}
    for key in special:
        if not any(key in settings for settings in has.values()):
            raise UserError(f"attention.{key} is not a setting of {' or '.join(attentions)}: remove it")
    return {
        name: [*shared, f"attention={name}", *(x for key, x in special.items() if key in has[name])] for name in has
    }


def checked_overrides(request: Request, arguments: list[str], trust_code: bool) -> dict[str, list[str]]:
    """What trains each attention, apart from the seed and the folder."""
    overrides = overrides_by_attention(request.attentions, arguments)
    configs = {name: run_config(typed) for name, typed in overrides.items()}

    from skimlm.comparison.series import checked_models, matching_mlp_dims

    widths = matching_mlp_dims(checked_models(configs, trust_code), configs[request.attentions[0]].data.seq_len)
    if request.match_parameters:
        return {name: [*typed, f"model.mlp_dim={widths[name]}"] for name, typed in overrides.items()}
    return overrides


def train_all(
    request: Request, arguments: list[str], experiment: str | None, trust_code: bool
) -> tuple[Path, list[Path]]:
    typed = sorted(x for x in arguments if x.partition("=")[0] not in LATER_CHANGES)
    name = f"compare-{experiment or 'default'}-{digest(typed)}"
    out = destination(request.out or f"runs/{name}")
    folders = []
    overrides = checked_overrides(request, arguments, trust_code)

    from skimlm.comparison.series import train_or_stop

    for seed in dict.fromkeys(request.seeds):
        for attention in overrides:
            folders.append(folder := out / f"{attention}-seed{seed}")
            print(f"\n== {attention}, seed {seed}", flush=True)
            train_or_stop([*overrides[attention], f"seed={seed}", as_override("run_dir", str(folder))])
    return out, folders


def dry_run_all(request: Request, arguments: list[str], trust_code: bool) -> None:
    """The seeds of an attention cost the same, so one stands for all."""
    overrides = checked_overrides(request, arguments, trust_code)
    totals = []
    seeds = len(set(request.seeds))

    from skimlm.comparison.series import dry_run_apart

    for attention in overrides:
        print(f"\n== {attention}", flush=True)
        totals.append(dry_run_apart(overrides[attention]))
    print(
        f"\nAll {seeds * len(totals)} runs, from their start, need about "
        f"{duration(seeds * sum(total.seconds for total in totals))} and up to "
        f"{size(seeds * sum(total.checkpoint_bytes for total in totals))} of checkpoints. They share the store."
    )


def run_comparison(settings: dict[str, Any], arguments: list[str], experiment: str | None) -> None:
    request = Request(**{key: settings.pop(key) for key in Request.model_fields})
    launch = Launch.take_from(settings)
    typed = typed_settings(settings, arguments)
    loading = dict(device=settings["trainer"]["accelerator"], backend=settings["backend"], trust_code=launch.trust_code)
    grid = {key: x for key, x in Grid.settings_of(settings).items() if request.runs is None or f"needle.{key}" in typed}
    typed |= {x.partition("=")[0]: x for x in arguments if x.startswith(TRAINING_ONLY)}
    if request.runs is None and launch.dry_run:
        dry_run_all(request, arguments, launch.trust_code)
        return
    if request.runs is None:
        out, folders = train_all(request, arguments, experiment, launch.trust_code)
    elif unused := [key for key in typed if not key.startswith(("needle.", "trainer.accelerator", "backend"))]:
        raise UserError(f"{unused[0]} would have no effect, because runs= trains nothing: remove it")
    else:
        folders = find_runs(request.runs)
        out = destination(request.out or f"runs/compare-{digest([folder.resolve() for folder in folders])}")

    from skimlm.comparison.report import compare
    from skimlm.comparison.runs import Run

    print(compare([Run.read(folder) for folder in folders], grid, loading, out))
