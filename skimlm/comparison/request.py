"""The settings of a comparison, and where its runs and its report lie."""

import glob
import hashlib
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from skimlm.errors import UserError
from skimlm.settings import Seed, Settings
from skimlm.system.paths import check_destination, user_path

RATE_SEARCH = "rate-search"  # the folder of the runs that choose learning rates
TABLES = "summary differences far_context speed methods rates runs loss loss_by_position needles".split()
PICTURES = "differences rates loss loss_by_position costs needle_*".split()
RESULTS = [
    *(f"{name}.{kind}" for name in TABLES for kind in ("csv", "tex")),
    *(f"{name}.{kind}" for name in PICTURES for kind in ("png", "pdf")),
]


class Request(Settings):
    attentions: list[str]
    variants: dict[str, str]
    seeds: Annotated[list[Seed], Field(min_length=1)]
    match_parameters: bool
    learning_rates: list[PositiveFloat]
    tuning_seed: Seed
    jobs: PositiveInt | Literal["auto"]
    baseline: str | None
    far_distance: PositiveInt | None
    runs: str | Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)] | None
    out: str | None

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        if len(set(self.learning_rates)) == 1:
            raise UserError("learning_rates needs two rates or more to choose from: set a single one with optimizer.lr")
        if self.learning_rates and self.tuning_seed in self.seeds:
            raise UserError(
                f"tuning_seed={self.tuning_seed} is among the seeds, and a rate would be judged where it was chosen: "
                "change one of them"
            )
        return self

    def check_baseline(self, names: list[str]) -> None:
        if self.baseline not in (None, *names):
            raise UserError(f"baseline={self.baseline} is not a variant here: use {', '.join(map(repr, names))}")


def digest(value: object) -> str:
    return hashlib.sha256(str(value).encode()).hexdigest()[:6]


def destination(typed: str) -> Path:
    """An earlier report is replaced, and nothing else."""
    out = user_path(typed)
    ours = (out / "summary.csv").is_file() and (out / "summary.csv").read_bytes().startswith(b"attention,seeds,")
    check_destination(out, "out=", () if ours else ["report.html", *RESULTS])
    return out


def find_runs(patterns: str | list[str]) -> list[Path]:
    """Runs that chose a rate would flatter it, so they count only if they are named."""
    found: dict[Path, Path] = {}
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        named = user_path(pattern)
        matches = [named] if named.exists() else map(Path, sorted(glob.glob(str(named))))
        folders = [file.parent for match in matches for file in sorted(match.rglob("run.json"))]
        if not (folders := [x for x in folders if x.parent.name != RATE_SEARCH or RATE_SEARCH in named.parts]):
            raise UserError(f"runs={pattern} holds no run: name folders that train.py wrote")
        found |= {folder.resolve(): folder for folder in folders}
    return list(found.values())
