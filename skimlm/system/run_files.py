"""The names of a run's files. `runs/` writes them, and `data/` must know them so as never to read one as text."""

from pathlib import Path

RESULTS = "checkpoints", "metrics.jsonl", "run.json", "validation.txt", "loss.png", "needle"
_ALL = {*RESULTS, "config.yaml", "loss_by_position.json", "harness", "wandb"}


def is_run_output(file: Path, top: Path) -> bool:
    """Whether a run wrote this file, in `top` or a folder below it. A user's own files may lie beside a run's."""
    return any(
        place.name in _ALL and all((place.parent / name).is_file() for name in ("config.yaml", "metrics.jsonl"))
        for place in (file, *file.parents)
        if place != top and place.is_relative_to(top)
    )
