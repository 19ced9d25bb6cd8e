"""From what was typed to the runs of a comparison, and its report. Mistakes show before torch loads."""

from pathlib import Path
from typing import Any

from skimlm.cli.command import as_override
from skimlm.comparison.request import Request, destination, digest, find_runs
from skimlm.comparison.variants import EXAMPLE, Variant, key_of, variants_of
from skimlm.errors import UserError
from skimlm.evaluation.needle.grid import Grid
from skimlm.training.launch import Launch, run_config, typed_settings

REPORT_ONLY = "baseline", "far_distance", "runs", "out"
TRAINING_ONLY = {*Request.model_fields, "dry_run"} - {*REPORT_ONLY}
# These continue a comparison, and do not start another.
LATER_CHANGES = {*TRAINING_ONLY, *REPORT_ONLY, *(f"needle.{key}" for key in Grid.model_fields)} - {"match_parameters"}


def run_comparison(settings: dict[str, Any], arguments: list[str], experiment: str | None) -> None:
    if settings.pop("variants"):
        raise UserError(f"variants takes one setting for each, as in {EXAMPLE}")
    named = {key.partition(".")[2]: settings.pop(key) for key in list(settings) if key.startswith("variants.")}
    request = Request(variants=named, **{key: settings.pop(key) for key in Request.model_fields if key != "variants"})
    launch = Launch.take_from(settings)
    typed = typed_settings(settings, arguments)
    loading = dict(device=settings["trainer"]["accelerator"], backend=settings["backend"], trust_code=launch.trust_code)
    grid = {key: x for key, x in Grid.settings_of(settings).items() if request.runs is None or f"needle.{key}" in typed}
    if request.runs is not None:
        given = [
            *typed,
            *(key for key in map(key_of, arguments) if key in TRAINING_ONLY),
            *(["variants"] * bool(named)),
        ]
        if unused := [key for key in given if not key.startswith(("needle.", "trainer.accelerator", "backend"))]:
            raise UserError(f"{unused[0]} would have no effect, because runs= trains nothing: remove it")
        _report_on(request, find_runs(request.runs), grid, loading)
        return

    name = f"compare-{experiment or 'default'}-{digest(sorted(x for x in arguments if key_of(x) not in LATER_CHANGES))}"
    out = Path() if launch.dry_run else destination(request.out or f"runs/{name}")
    if settings["logger"]["name"] == "wandb" and not settings["logger"]["group"]:
        arguments = [*arguments, as_override("logger.group", out.resolve().name)]
    _train_and_report(request, _variants(request, arguments), launch, grid, loading, out)


def _variants(request: Request, arguments: list[str]) -> list[Variant]:
    variants = variants_of(request.attentions, request.variants, arguments, Request.model_fields)
    if request.learning_rates and "optimizer.lr" in map(key_of, arguments):
        raise UserError("optimizer.lr would have no effect, because learning_rates chooses the rate: remove one")
    request.check_baseline([variant.name for variant in variants])
    for variant in variants:
        run_config(variant.overrides)
    return variants


def _train_and_report(
    request: Request, variants: list[Variant], launch: Launch, grid: dict[str, Any], loading: dict[str, Any], out: Path
) -> None:
    from skimlm.comparison.report import compare
    from skimlm.comparison.runs import Entry, Run
    from skimlm.comparison.series import Series

    series = Series.of(request, variants, out, launch.trust_code)
    if launch.dry_run:
        print(series.dry_run())
        return
    jobs = series.train()
    entries = [Entry(x.name, [Run.read(job.folder) for job in jobs if job.variant == x.name]) for x in variants]
    print(compare(entries, series.search, request, grid, loading, out))


def _report_on(request: Request, folders: list[Path], grid: dict[str, Any], loading: dict[str, Any]) -> None:
    out = destination(request.out or f"runs/compare-{digest([folder.resolve() for folder in folders])}")

    from skimlm.comparison.rates import RateSearch
    from skimlm.comparison.report import compare
    from skimlm.comparison.runs import Run, group

    entries = group([Run.read(folder) for folder in folders])
    request.check_baseline([entry.name for entry in entries])
    print(compare(entries, RateSearch(), request, grid, loading, out))
