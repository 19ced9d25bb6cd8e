"""Turning a run in progress into a checkpoint."""

import os

from skimlm.checkpoint import Checkpoint, checkpoint_path, ended_a_run, saved_steps
from skimlm.training import sharding
from skimlm.training.metrics import Metrics
from skimlm.training.state import RunState


def save(run: RunState, metrics: Metrics) -> None:
    """Every rank must call this, to give its share of sharded tensors. The first one writes."""
    model, folder, writes = run.learner.model, run.folder, run.is_first_rank
    weights = sharding.gathered(model.state_dict(keep_vars=True), writes)
    optimizer = {name: sharding.gathered(x, writes) for name, x in run.learner.optimizer.named_state().items()}
    if not writes:
        return
    if not all(x.isfinite().all() for x in weights.values()):
        raise metrics.diverged()
    with folder.metrics_file.open() as log:  # after a power cut, the log must still reach the checkpoint
        os.fsync(log.fileno())
    Checkpoint(
        global_step=run.step,
        state_dict=weights,
        optimizer_state=optimizer,
        config=run.config.plain(),
        tokenizer=run.tokenizer.files,
        data_fingerprint=run.mixture.fingerprint,
        wandb_run_id=folder.read_about()["wandb_run_id"],
        frozen=[name for name, p in model.named_parameters() if not p.requires_grad],
        origin=run.origin,
        data_rules=run.data_rules,
        earlier_budgets=run.mixture.earlier_budgets,
    ).save(checkpoint_path(folder.path, run.step))

    steps, losses = saved_steps(folder.path), metrics.validation_losses
    best = min((step for step in steps if step in losses), key=losses.__getitem__, default=None)
    for step in steps[: -run.config.checkpoint.keep]:
        if step != best and not ended_a_run(checkpoint_path(folder.path, step)):
            checkpoint_path(folder.path, step).unlink()
