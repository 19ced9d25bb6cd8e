"""What happens between two optimizer steps, in order: validate, log, save, perhaps stop."""

import math
import os
from typing import Any

import lightning as L
from torch import Tensor

from skimlm.checkpoint import Checkpoint, checkpoint_path, saved_steps
from skimlm.tracking import Tracker
from skimlm.training import checks, sharding
from skimlm.training.metrics import Metrics
from skimlm.training.module import LanguageModel
from skimlm.training.stopping import StopRequest


class Supervisor(L.Callback):
    def __init__(self, module: LanguageModel, tracker: Tracker, stop: StopRequest) -> None:
        self.module, self.tracker, self.stop = module, tracker, stop
        self.metrics: Metrics | None = None

    def on_train_start(self, *_: Any) -> None:
        self.stop.listen()  # Lightning has just put in a handler of its own, which saves nothing and exits with 0
        if self.stop.signalled:
            raise SystemExit(self.stop.signalled)
        self.metrics = Metrics(self.module, self.tracker)

    def on_train_batch_end(self, trainer: L.Trainer, _: Any, outputs: Any, batch: Any, batch_index: int) -> None:
        module, config, metrics = self.module, self.module.config, self.metrics
        if (batch_index + 1) % module.placement.accumulation or metrics is None:
            return
        last = module.step == config.trainer.max_steps
        trainer.should_stop = stopping = not last and self.stop.agree()
        # A validation that is due still runs, or the log would differ from an unbroken run's.
        validating = last or module.step % config.trainer.validate_every_n_steps == 0
        every = config.needle.every_n_steps
        searching = every is not None and (last or module.step % every == 0)
        saving = module.step % config.checkpoint.every_n_steps == 0
        if not (metrics.note_step() or validating or searching or saving or stopping):
            return
        rows = metrics.collect()
        if validating:
            rows[-1] |= checks.validate(module)
        if searching:
            rows[-1] |= checks.find_needles(module, self.tracker)
        metrics.write(rows)
        healthy = not metrics.nonfinite_steps and math.isfinite(rows[-1].get("val/loss", 0))
        if last and not math.isfinite(rows[-1]["val/loss"]):
            raise metrics.diverged()
        if last or stopping or (saving and healthy):
            weights = sharding.gathered(module.model.state_dict(keep_vars=True), trainer.is_global_zero)
            optimizer = {
                name: sharding.gathered(x, trainer.is_global_zero) for name, x in module.optimizer.named_state().items()
            }
            if not all(x.isfinite().all() for x in weights.values()):
                raise metrics.diverged()
            if trainer.is_global_zero:
                self._save(weights, optimizer, metrics.validation_losses)
        metrics.restart_clock()

    def close(self) -> None:
        if self.metrics:
            self.metrics.close()

    def _save(
        self, weights: dict[str, Tensor], optimizer: dict[str, dict[str, Tensor]], losses: dict[int, float]
    ) -> None:
        module, folder = self.module, self.module.plan.folder
        with folder.metrics_file.open() as log:  # after a power cut, the log must still reach the checkpoint
            os.fsync(log.fileno())
        Checkpoint(
            global_step=module.step,
            state_dict=weights,
            optimizer_state=optimizer,
            config=module.config.plain(),
            tokenizer=module.tokenizer.files,
            data_fingerprint=module.mixture.fingerprint,
            wandb_run_id=folder.read_about()["wandb_run_id"],
            frozen=[name for name, p in module.model.named_parameters() if not p.requires_grad],
        ).save(checkpoint_path(folder.path, module.step))

        steps = saved_steps(folder.path)
        best = min((step for step in steps if step in losses), key=losses.__getitem__, default=None)
        for step in steps[: -module.config.checkpoint.keep]:
            if step != best:
                checkpoint_path(folder.path, step).unlink()
