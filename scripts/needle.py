"""Score a model on needles in a haystack, over a grid of lengths and depths.

python scripts/needle.py checkpoint=runs/mine
python scripts/needle.py checkpoint=runs/mine tasks=[single,multi_key] lengths=[256,1024] samples=64
python scripts/needle.py checkpoint=runs/mine attention.branches=[compressed,window]
"""

import sys
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import PositiveInt

from skimlm.cli.command import run_command
from skimlm.data.config import Wording
from skimlm.evaluation.needle.grid import PRETRAINED_GRID, Grid
from skimlm.runs.load_settings import LoadSettings
from skimlm.settings import Seed
from skimlm.system.paths import check_destination, user_path


class Request(LoadSettings):
    haystack: str | None
    wording: Wording | None
    seed: Seed
    batch_tokens: PositiveInt
    out: str | None


def needle_command(settings: dict[str, Any]) -> None:
    grid = {key: value for key in Grid.model_fields if (value := settings.pop(key)) is not None}
    request = Request(**settings)
    Grid(**PRETRAINED_GRID | grid)  # a mistake then shows before torch loads

    from skimlm.data.sources import builtin_prose, read_text
    from skimlm.evaluation.needle.report import PICTURES, describe, evaluate
    from skimlm.evaluation.needle.scoring import NeedleTest, usual_grid, was_taught_needles
    from skimlm.model.ops.backend import describe_backend
    from skimlm.runs.loaded_model import LoadedModel

    loaded = LoadedModel.load(request)
    folder = loaded.folder
    if request.haystack:
        haystack = read_text(request.haystack, "haystack")
    elif folder and folder.validation_file.exists():
        haystack = folder.read_validation()
    else:
        haystack = builtin_prose()
        print(
            "The model comes without held-out text, so the haystack is Python's manual. haystack=FILE names your own."
        )
    test = NeedleTest(
        loaded, Grid(**usual_grid(loaded) | grid), haystack, request.wording, request.seed, request.batch_tokens
    )
    name = request.variant_name(folder is not None)
    out = user_path(request.out) if request.out else (folder.path if folder else Path("runs")) / "needle" / name
    check_destination(out, "out=", () if (out / "cells").is_dir() else ["results.*", *PICTURES])

    print(f"{loaded.title}; back end {describe_backend(loaded.model.backend, loaded.model.device)}")
    if len(test.haystack) < test.lengths[-1]:
        print(f"The haystack has {len(test.haystack):,} tokens, so it repeats in longer prompts.")
    cells, pictures = evaluate(test, out, None if name else folder)
    print(describe(cells))
    if loaded.config and not was_taught_needles(loaded) and not any(cell.accuracy for cell in cells):
        print("A small model trained on plain text scores 0 whatever its attention. experiment=needle teaches it.")
    print(f"Wrote {out / 'results.json'}, {', '.join(picture.name for picture in pictures)}")


def main() -> None:
    run_command("needle", __doc__, needle_command, ("checkpoint", "haystack", "out"), any_attention=True)


if __name__ == "__main__":
    main()
