"""What a whole run will cost, worked out from a few timed steps."""

import gc
import json
import math
import os
from pathlib import Path
from typing import NamedTuple

from skimlm.data.forecast import forecast_stores, tokens_per_char
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.system.hardware import memory_size
from skimlm.system.terminal import duration, size, table
from skimlm.training import summary
from skimlm.training.config import RunConfig
from skimlm.training.placement import Placement
from skimlm.training.rehearsal import Measured, Rehearsal
from skimlm.training.text import RunText

SECONDS = 3.0  # of timed steps
TOTALS_FILE = "SKIMLM_TOTALS_FILE"  # where a comparison wants the totals of a dry run that it has started


class Totals(NamedTuple):
    seconds: float
    checkpoint_bytes: int


def report_cost(rehearsal: Rehearsal, wanted: Placement, text: RunText) -> None:
    config = rehearsal.config
    measured = rehearsal.first_that_fits(wanted, SECONDS)
    if not rehearsal.fabric.is_global_zero:
        return
    costs, totals = estimate(measured, config, text.tokenizer, text.plan.first_step)
    stores = [("store", line) for line in forecast_stores(config.data, text.plan_stores)]
    print(table([*summary.setup(config, rehearsal.model, measured.placement), *costs, *stores], text_columns=2))
    if changes := measured.placement.settings_changed_from(wanted, config):
        print(f"\nA step does not fit in memory as it is set. Add {changes}: the figures above are for that.")
    print(
        f"\nThis was a dry run of {measured.steps + 1} steps on made-up tokens: no data was read, and no run written. "
        "The time leaves out tokenising, saving and needles."
    )
    if TOTALS_FILE in os.environ:
        Path(os.environ[TOTALS_FILE]).write_text(json.dumps(totals))


def try_a_step(rehearsal: Rehearsal, wanted: Placement) -> None:
    if rehearsal.fabric.is_global_zero:
        print("Trying a step on made-up tokens first, because tokenising will take a while.", flush=True)
    if changes := rehearsal.first_that_fits(wanted, 0).placement.settings_changed_from(wanted, rehearsal.config):
        raise UserError(f"out of memory: a step does not fit as it is set, but it does with {changes}")
    gc.collect()


def estimate(
    measured: Measured, config: RunConfig, tokenizer: Tokenizer, first_step: int
) -> tuple[list[tuple[str, str]], Totals]:
    """Rows for the summary, and the totals."""
    placement = measured.placement
    last = config.trainer.max_steps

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
