"""Training from a plan, start to finish."""

import gc
import json
import os
import secrets
import time
from contextlib import closing

from skimlm.checkpoint import checkpoint_path
from skimlm.data.batches import TrainingBatches
from skimlm.data.forecast import forecast_stores, tokens_to_store
from skimlm.errors import UserError
from skimlm.hardware import provenance, reset_peak_memory
from skimlm.model.work import parameters_in_use, training_flops_per_token
from skimlm.paths import write_text
from skimlm.terminal import command_line, table
from skimlm.tracking import Tracker
from skimlm.training import ranks, summary, validation
from skimlm.training.estimate import estimate
from skimlm.training.learner import Learner
from skimlm.training.loop import fit
from skimlm.training.metrics import Metrics
from skimlm.training.placement import Placement
from skimlm.training.plan import CHOSEN_FOLDER, Plan, is_first_process
from skimlm.training.rehearsal import Rehearsal
from skimlm.training.start import inherited_origin, initial_model
from skimlm.training.state import RunState
from skimlm.training.stopping import StopRequest
from skimlm.training.text import RunText, data_rules, tokenizer_under

DRY_RUN_SECONDS = 3.0  # of timed steps
LONG_TOKENISING = 1 << 25  # tokens. Before more than these are stored, a step is tried


def train(plan: Plan, trust_code: bool = False, dry_run: bool = False) -> None:
    """Raises `SystemExit` if a signal or the time limit stops the run."""
    started, config, first = time.monotonic(), plan.config, is_first_process()
    with closing(plan):
        if plan.first_step == config.trainer.max_steps:
            dropped = first and not dry_run and plan.drop_extension()
            outcome = "its unsaved extension was dropped" if dropped else "nothing was changed"
            more = command_line("train", resume=plan.folder.path, **{"trainer.max_steps": 2 * plan.first_step})
            print(f"This run has finished its {plan.first_step:,} steps, so {outcome}. To go on: {more}")
            return

        # Whatever can refuse a setting comes first, and the slow work of tokenising last.
        placement = Placement.of(config)
        rules, origin = data_rules(plan), inherited_origin(plan)
        model, tokenizer, notes = initial_model(plan, trust_code)
        tokenizer = tokenizer_under(rules, tokenizer)
        text = RunText(plan, tokenizer, rules)
        model.check_length(config.data.seq_len)
        tokenises_long = not dry_run and tokens_to_store(config.data, text.plan_stores()) > LONG_TOKENISING
        os.environ[CHOSEN_FOLDER] = str(plan.folder.path)
        fabric = placement.launch()
        with ranks.failing_together():
            if ranks.highest(plan.first_step) != plan.first_step:
                raise UserError("the ranks read different checkpoints, as the run was still saving: start it again")
            model.check_kernels(fabric.device, placement.dtype)
        placement = placement.on(fabric.device, config)
        rehearsal = Rehearsal(fabric, config, model, tokenizer)
        if dry_run:
            _report_cost(rehearsal, placement, text)
            return
        if ranks.highest(tokenises_long):
            _try_a_step(rehearsal, placement)
        with ranks.failing_together():  # one rank of each node tokenises, and the others then find its store
            mixture = text.open() if fabric.local_rank == 0 else None
        mixture = mixture or text.open()

        batches = TrainingBatches(
            mixture.sample,
            mixture.packed,
            config.data,
            tokenizer,
            config.seed,
            config.trainer.max_steps,
            placement.micro_batch,
        )
        reset_peak_memory(fabric.device)
        learner = Learner(fabric, placement, config, model)
        if plan.checkpoint:
            learner.optimizer.load_named_state(plan.checkpoint.optimizer_state)
        run = RunState(config, plan.folder, learner, tokenizer, mixture, rules, origin, batches, plan.first_step)
        data_lines = mixture.describe(config.run_tokens)
        if config.needle.every_n_steps:
            validation.needle_search(run)
        if first:
            plan.claim()
            _describe_run(run, plan)
            print(summary.opening(run, plan, data_lines), *notes, sep="\n", flush=True)
        _train_and_close(run, started, trust_code)


def _report_cost(rehearsal: Rehearsal, wanted: Placement, text: RunText) -> None:
    plan, measured = text.plan, rehearsal.first_that_fits(wanted, DRY_RUN_SECONDS)
    if not rehearsal.fabric.is_global_zero:
        return
    costs, totals = estimate(measured, plan.config, rehearsal.tokenizer, plan.first_step)
    stores = [("store", line) for line in forecast_stores(plan.config.data, text.plan_stores)]
    print(table([*summary.setup(plan.config, rehearsal.model, measured.placement), *costs, *stores], text_columns=2))
    if changes := measured.placement.settings_changed_from(wanted, plan.config):
        print(f"\nA step does not fit in memory as it is set. Add {changes}: the figures above are for that.")
    print(
        f"\nThis was a dry run of {measured.steps + 1} steps on made-up tokens: no data was read, and no run written. "
        "The time leaves out tokenising, saving and needles."
    )
    totals.hand_over()


def _try_a_step(rehearsal: Rehearsal, wanted: Placement) -> None:
    if rehearsal.fabric.is_global_zero:
        print("Trying a step on made-up tokens first, because tokenising will take a while.", flush=True)
    if changes := rehearsal.first_that_fits(wanted, 0).placement.settings_changed_from(wanted, rehearsal.config):
        raise UserError(f"out of memory: a step does not fit as it is set, but it does with {changes}")
    gc.collect()


def _describe_run(run: RunState, plan: Plan) -> None:
    folder, checkpoint, model = run.folder, plan.checkpoint, run.learner.model
    continues = checkpoint is not None and checkpoint_path(folder.path, checkpoint.global_step).exists()
    earlier_id = checkpoint.wandb_run_id if checkpoint and continues else folder.read_about().get("wandb_run_id")
    about = {
        "wandb_run_id": earlier_id or secrets.token_hex(6),
        "parameters": parameters_in_use(model, run.config.data.seq_len),
        "flops_per_token": training_flops_per_token(model, run.config.data.seq_len),
        "data_fingerprint": run.mixture.fingerprint,
        "devices": run.learner.placement.devices,
        **provenance(run.learner.placement.device),
    }
    write_text(folder.about_file, json.dumps(about, indent=2))
    write_text(folder.validation_file, run.mixture.validation_excerpt)


def _train_and_close(run: RunState, started: float, trust_code: bool) -> None:
    with Tracker(run.folder if run.is_first_rank else None) as tracker:
        with StopRequest(run.config.trainer.max_minutes, started) as stop, closing(Metrics(run, tracker)) as metrics:
            fit(run, metrics, stop)
        if not run.is_first_rank:  # if it exited with an error, Lightning would kill the first while that saves
            return
        if not stop.exit_code:
            print(summary.closing(run, tracker, trust_code))
            return
        print(f"Stopped by {stop.reason}, and saved at step {run.step:,}. To go on:")
        print(f"  {command_line('train', resume=run.folder.path)}")
    raise SystemExit(stop.exit_code)
