"""Training from a plan, start to finish."""

import json
import os
import secrets
import time
from contextlib import closing

from skimlm.data.forecast import tokens_to_store
from skimlm.errors import UserError
from skimlm.model.flops import parameters_in_use, training_flops_per_token
from skimlm.runs.code import changed_modules, code_digests
from skimlm.runs.tracking import Tracker
from skimlm.system.hardware import provenance, reset_peak_memory
from skimlm.system.paths import write_text
from skimlm.training import dry_run, ranks, summary, validation
from skimlm.training.learner import Learner
from skimlm.training.loop import fit
from skimlm.training.metrics import Metrics
from skimlm.training.placement import Placement
from skimlm.training.plan import CHOSEN_FOLDER, Plan, is_first_process
from skimlm.training.rehearsal import Rehearsal
from skimlm.training.start import inherited_origin, initial_model
from skimlm.training.state import RunState
from skimlm.training.stopping import StopRequest
from skimlm.training.text import RunText, data_rules

LONG_TOKENISING = 1 << 25  # tokens. Before more than these are stored, a step is tried


def train(plan: Plan, trust_code: bool = False, only_dry_run: bool = False) -> int:
    """Returns the exit code, which is not 0 if a signal or the time limit stopped the run."""
    started = time.monotonic()
    config = plan.config
    if plan.first_step == config.trainer.max_steps:
        dropped = is_first_process() and not only_dry_run and plan.drop_extension()
        outcome = "its unsaved extension was dropped" if dropped else "nothing was changed"
        longer = {"trainer.max_steps": 2 * plan.first_step}
        more = summary.next_command("train", trust_code, resume=plan.folder.path, **longer)
        print(f"This run has finished its {plan.first_step:,} steps, so {outcome}. To go on: {more}")
        return 0

    # Whatever can refuse a setting comes first, and the slow work of tokenising last.
    placement = Placement.of(config)
    rules = data_rules(plan)
    origin = inherited_origin(plan)
    model, tokenizer, notes = initial_model(plan, trust_code)
    model.check_length(config.data.seq_len)
    text = RunText.of(plan, tokenizer, rules)
    tokenises_long = not only_dry_run and tokens_to_store(config.data, text.plan_stores()) > LONG_TOKENISING

    os.environ[CHOSEN_FOLDER] = str(plan.folder.path)
    fabric = placement.launch(config.trainer)
    del os.environ[CHOSEN_FOLDER]  # or a later run in this process would take it for its own
    with ranks.failing_together():
        if ranks.highest(plan.first_step) != plan.first_step:
            raise UserError("the ranks read different checkpoints, as the run was still saving: start it again")
        model.check_kernels(fabric.device, placement.dtype)
    placement = placement.on(fabric.device, config)
    rehearsal = Rehearsal(fabric, config, model, text.tokenizer)
    if only_dry_run:
        dry_run.report_cost(rehearsal, placement, text)
        return 0
    if ranks.highest(tokenises_long):
        dry_run.try_a_step(rehearsal, placement)
    with ranks.failing_together():  # one rank of each node tokenises, and the others then find its store
        mixture = text.open() if fabric.local_rank == 0 else None

    reset_peak_memory(fabric.device)
    learner = Learner(fabric, placement, config, model)
    if plan.checkpoint:
        learner.optimizer.load_named_state(plan.checkpoint.optimizer_state)
    run = RunState(config, plan.folder, learner, mixture or text.open(), rules, origin, plan.first_step)
    batches = learner.batches(run.mixture.sample, run.mixture.packed, text.tokenizer)
    opening = summary.opening(run, plan)
    if config.needle.every_n_steps:
        validation.needle_test(run)
    if run.is_first_rank:
        plan.claim()
        _describe_run(run, plan)
        print(opening, *notes, sep="\n", flush=True)

    with Tracker(run.folder if run.is_first_rank else None) as tracker:
        with StopRequest(config.trainer.max_minutes, started) as stop, closing(Metrics(run, tracker)) as metrics:
            fit(run, batches, metrics, stop)
        if not run.is_first_rank:
            return 0  # or Lightning would kill the first rank while that saves
        if stop.exit_code:
            print(f"Stopped by {stop.reason}, and saved at step {run.step:,}. To go on:")
            print(f"  {summary.next_command('train', trust_code or config.trainer.runs_code, resume=run.folder.path)}")
        else:
            print(summary.closing(run, tracker, trust_code))
    return stop.exit_code


def _describe_run(run: RunState, plan: Plan) -> None:
    checkpoint = plan.checkpoint
    continues = checkpoint is not None and checkpoint.global_step in run.folder.saved_steps()
    earlier_id = checkpoint.wandb_run_id if checkpoint and continues else run.folder.read_about().get("wandb_run_id")
    code = code_digests(run.learner.model)
    earlier_code = (plan.parent or run.folder).read_about().get("code", {}) if checkpoint else code
    about = {
        "wandb_run_id": earlier_id or secrets.token_hex(6),
        "parameters": parameters_in_use(run.learner.model, run.config.data.seq_len),
        "flops_per_token": training_flops_per_token(run.learner.model, run.config.data.seq_len),
        "data_fingerprint": run.mixture.fingerprint,
        "corpus_tokens": sum(len(store.train) for store in run.mixture.stores),
        "code": earlier_code | dict.fromkeys(changed_modules(earlier_code, code), "changed during the run"),
        "devices": run.learner.placement.devices,
        **provenance(run.learner.placement.device),
    }
    write_text(run.folder.about_file, json.dumps(about, indent=2))
    write_text(run.folder.validation_file, run.mixture.validation_excerpt)
