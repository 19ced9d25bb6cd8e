"""Score a model with EleutherAI's lm-evaluation-harness. It needs `pip install ".[harness]"`.

python scripts/harness.py checkpoint=runs/mine tasks=[hellaswag]
"""

import json
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import Field, NonNegativeInt, PositiveInt

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.runs.load_settings import LoadSettings
from skimlm.system.paths import check_destination, unused, user_path, write_text


class Request(LoadSettings):
    tasks: Annotated[list[str], Field(min_length=1)]
    include_path: str | None
    num_fewshot: NonNegativeInt | None
    limit: PositiveInt | None
    batch_size: PositiveInt
    max_length: PositiveInt | None
    out: str | None


def harness_command(settings: dict[str, Any]) -> None:
    request = Request(**settings)
    if not find_spec("lm_eval"):
        raise UserError('lm-eval is not installed: run pip install ".[harness]" in the checkout')
    if request.out and user_path(request.out).exists():
        raise UserError(f"{request.out} exists, and nothing is overwritten: name a new JSON file with out=")

    from skimlm.runs.loaded_model import LoadedModel

    loaded = LoadedModel.load(request)  # before lm-eval, which is slow to load
    home = loaded.folder.path if loaded.folder else Path("runs")
    out = user_path(request.out or unused(home / "harness" / "-".join(request.tasks)[:100]) / "results.json")
    check_destination(out.parent, "out=")

    from lm_eval.utils import make_table

    from skimlm.hf.harness import score

    results = score(
        loaded,
        tasks=request.tasks,
        include_path=request.include_path and str(user_path(request.include_path)),
        batch_size=request.batch_size,
        max_length=request.max_length or loaded.training_length,
        num_fewshot=request.num_fewshot,
        limit=request.limit,
    )
    write_text(out, json.dumps(results, indent=1, default=str))
    print(f"{make_table(results)}\nWrote {out}")


def main() -> None:
    run_command("harness", __doc__, harness_command, ("checkpoint", "include_path", "out"), any_attention=True)


if __name__ == "__main__":
    main()
