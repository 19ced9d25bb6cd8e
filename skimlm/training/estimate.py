"""What a whole run will cost, worked out from a few timed steps."""

import json
import math
import os
from pathlib import Path
from typing import NamedTuple

from skimlm.data.forecast import tokens_per_char
from skimlm.data.tokenizer import Tokenizer
from skimlm.hardware import memory_size
from skimlm.terminal import duration, size
from skimlm.training.config import RunConfig
from skimlm.training.rehearsal import Measured

TOTALS_FILE = "SKIMLM_TOTALS_FILE"  # where a comparison wants the totals of a dry run that it has started


class Totals(NamedTuple):
    seconds: float
    checkpoint_bytes: int

    def hand_over(self) -> None:
        if TOTALS_FILE in os.environ:
            Path(os.environ[TOTALS_FILE]).write_text(json.dumps(self))


def estimate(
    measured: Measured, config: RunConfig, tokenizer: Tokenizer, first_step: int
) -> tuple[list[tuple[str, str]], Totals]:
    """Rows for the summary, and the totals."""
    placement, last = measured.placement, config.trainer.max_steps

    def times_due(every: int) -> int:
        return math.ceil(last / every) - first_step // every

    held_out = sum(source.validation_chars for source in config.data.sources()) * tokens_per_char(tokenizer)
    batches = math.ceil(held_out / (placement.devices * placement.micro_batch * config.data.seq_len))
    validating = times_due(config.trainer.validate_every_n_steps) * batches * measured.validation_batch_seconds
    compiling = max(measured.warm_up_seconds - measured.step_seconds / placement.accumulation, 0)
    seconds = (last - first_step) * measured.step_seconds + validating + compiling
    # Beside the latest ones lie the best one, and a new one before the oldest goes.
    kept = min(times_due(config.checkpoint.every_n_steps), config.checkpoint.keep + 2)
    totals = Totals(seconds, kept * measured.checkpoint_bytes)

    holder = "tensors on the GPU" if placement.device.type == "cuda" else "the whole process"
    rows = [
        ("memory", f"{size(measured.peak_bytes)} at the peak for {holder}, of {size(memory_size(placement.device))}"),
        ("speed", f"{config.step_tokens / measured.step_seconds:,.0f} tokens per second"),
        (
            "time",
            f"about {duration(seconds)}: {last - first_step:,} steps of {measured.step_seconds:.3g} s, "
            f"{duration(validating)} to validate and {duration(compiling)} to warm up",
        ),
        ("saving", f"up to {size(totals.checkpoint_bytes)}: {kept} checkpoints of {size(measured.checkpoint_bytes)}"),
    ]
    return rows, totals
