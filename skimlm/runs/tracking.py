"""wandb. `metrics.jsonl` is the record, so nothing that goes wrong here stops a run."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skimlm.errors import first_line
from skimlm.runs.folder import Row, RunFolder


class Tracker:
    """Logs to the wandb run that belongs to a run folder. Does nothing unless that run has `logger=wandb`."""

    def __init__(self, folder: RunFolder | None) -> None:
        self._run: Any = None
        config = folder.read_config() if folder else {}
        if folder is None or config["logger"]["name"] != "wandb":
            return
        with self._surviving():
            import wandb

            mode: Any = os.environ.get("WANDB_MODE")
            if mode in (None, "online") and not wandb.login(prompt=False, verify=False):
                mode = "offline"
                print(
                    f"wandb has no key, so it logs offline. "
                    f"To upload: wandb login && wandb sync {folder.path}/wandb/offline-*"
                )
            self._run = wandb.init(
                **{key: config["logger"].get(key) for key in ("project", "entity", "tags", "group")},
                id=folder.read_about()["wandb_run_id"],
                name=folder.path.resolve().name,
                dir=folder.path,
                mode=mode,
                resume=None if mode == "offline" else "allow",
                settings=wandb.Settings(console="off", quiet=True),
            )
            self._run.config.update(config, allow_val_change=True)
            # wandb drops steps that go backwards, as they do after a kill, so ours is an axis and not its step.
            self._run.define_metric("*", step_metric="step")

    def log(self, row: Row) -> None:
        if self._run:
            with self._surviving():
                self._run.log({key: value for key, value in row.items() if value is not None})

    def log_table(self, name: str, rows: list[Row], step: int) -> None:
        if self._run and rows:
            with self._surviving():
                import wandb

                self.log({name: wandb.Table(list(rows[0]), [list(row.values()) for row in rows]), "step": step})

    def log_pictures(self, pictures: Mapping[str, Path], step: int) -> None:
        if self._run:
            with self._surviving():
                import wandb

                self.log({name: wandb.Image(str(path)) for name, path in pictures.items()} | {"step": step})

    def __enter__(self) -> "Tracker":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._run:
            with self._surviving():
                self._run.finish(exit_code=0 if kind is None else 1)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            print(f"wandb failed ({first_line(error)}). Going on without it.", file=sys.stderr)
