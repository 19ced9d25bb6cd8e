"""A row of metrics for every step: to `metrics.jsonl`, wandb, the user's loggers and the progress bar."""

import math
import re
import sys
import time
from statistics import fmean

import torch
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.flops import training_flops_per_token
from skimlm.model.loss import Losses
from skimlm.runs.folder import Row
from skimlm.runs.tracking import Tracker
from skimlm.system.hardware import device_name, peak_flops, peak_memory
from skimlm.system.terminal import progress_bar
from skimlm.training.optimizer import learning_rate
from skimlm.training.state import RunState

GPU_ROWS_AT_A_TIME = 10  # reading a loss waits for the device
MAX_NONFINITE_STEPS = 10


def _held_mass(row: Row) -> str | None:
    """The mean over the layers that choose blocks."""
    picked, best, random = (
        [x for key, x in row.items() if re.fullmatch(rf"selection/layer_\d+/{name}", key)]
        for name in ("picked", "best", "random")
    )
    if not picked:
        return None
    return (
        f"  the picked blocks hold {fmean(picked):.2f} of dense attention's mass; "
        f"the best would hold {fmean(best):.2f}, and random ones {fmean(random):.2f}"
    )


class Metrics:
    """Every rank keeps one, so that all stop together if the loss diverges. Only the first writes."""

    def __init__(self, run: RunState, tracker: Tracker) -> None:
        config = run.config
        placement = run.learner.placement
        self.run = run
        self.tracker = tracker
        self.device = placement.device
        self.writes = run.is_first_rank
        self.nonfinite_steps = 0
        self._pending: list[tuple[int, Tensor]] = []
        self._step_flops = training_flops_per_token(run.learner.model, config.data.seq_len) * config.step_tokens
        peak = peak_flops(device_name(self.device), placement.dtype)
        self._peak_flops = peak and peak * placement.devices
        earlier = run.folder.read_metrics() if self.writes else []
        self._seconds: float = earlier[-1]["seconds"] if earlier else 0.0
        self.validation_losses = run.folder.validation_losses() if self.writes else {}
        self._bar = progress_bar(
            "training",
            config.trainer.max_steps,
            initial=run.step,
            unit="step",
            bar_format=None,
            leave=True,
            delay=0,
            disable=not self.writes,
        )
        self.restart_clock()

    def restart_clock(self) -> None:
        """Speed counts training alone, without validation and saving."""
        self._since = time.perf_counter()

    def note_step(self, losses: Losses, norm: Tensor) -> bool:
        """Returns whether it is time to `collect`."""
        self._pending.append((self.run.step, torch.stack([norm, *(x for x in losses if x is not None)])))
        return self.device.type != "cuda" or len(self._pending) >= GPU_ROWS_AT_A_TIME

    def collect(self) -> list[Row]:
        values = torch.stack([x for _, x in self._pending]).tolist()
        config = self.run.config
        tokens = config.step_tokens
        seconds = (time.perf_counter() - self._since) / len(values)
        rows = []
        for (step, _), (norm, loss, *added) in zip(self._pending, values, strict=True):
            self._seconds += seconds
            self.nonfinite_steps = 0 if math.isfinite(loss + norm + sum(added)) else self.nonfinite_steps + 1
            if self.nonfinite_steps:
                self.say(f"step {step}: the loss is {loss:.4g} and the gradient norm {norm:.4g}, so it was skipped")
            rows.append({
                "step": step,
                "train/loss": loss,
                **({"train/attention_loss": added[0]} if added else {}),
                "lr": learning_rate(config.optimizer, step, config.trainer.max_steps),
                "grad_norm": norm,
                "tokens": step * tokens,
                "seconds": self._seconds,
                "tokens_per_second": tokens / seconds,
                "mfu": self._peak_flops and self._step_flops / seconds / self._peak_flops,
                "peak_memory_bytes": peak_memory(self.device),
            })  # fmt: skip
        self._pending.clear()
        return rows

    def write(self, rows: list[Row]) -> None:
        last = rows[-1]
        if self.writes:
            self.run.folder.append_metrics(rows)
            for row in rows:
                self.tracker.log(row)
                self.run.learner.fabric.log_dict({key: x for key, x in row.items() if x is not None}, row["step"])
            self._bar.set_postfix_str(
                f"loss {last['train/loss']:.3f}, {last['tokens_per_second']:,.0f} tokens/s", False
            )
            self._bar.update(len(rows))
        if "val/loss" in last:
            if math.isfinite(last["val/loss"]):
                self.validation_losses[last["step"]] = last["val/loss"]
            by_source = ", ".join(f"{x:.4f}" for key, x in last.items() if re.fullmatch(r"val/source_\d+/loss", key))
            bits = f", {last['val/bits_per_byte']:.3f} bits per byte" if last["val/bits_per_byte"] else ""
            by_source = by_source and f"; by source {by_source}"
            self.say(f"step {last['step']}: validation loss {last['val/loss']:.4f}{bits}{by_source}")
            if held := _held_mass(last):
                self.say(held)
        if self.nonfinite_steps >= MAX_NONFINITE_STEPS:
            raise self.diverged()

    def diverged(self) -> UserError:
        since = self.run.step - max(self.nonfinite_steps - 1, 0)
        return UserError(f"training diverged: it has not been finite since step {since}; lower optimizer.lr")

    def say(self, message: str) -> None:
        if self.writes:
            self._bar.write(message)
            sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()
        for logger in self.run.learner.fabric.loggers:
            logger.finalize("finished")
