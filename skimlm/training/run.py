"""Training from a plan, start to finish."""

import json
import logging
import secrets
import time
import warnings
from contextlib import closing

import lightning as L
import torch

from skimlm.checkpoint import checkpoint_path
from skimlm.data.mixture import Mixture
from skimlm.errors import UserError
from skimlm.hardware import provenance
from skimlm.model.ops.backend import resolve_backend
from skimlm.model.work import parameters_in_use, training_flops_per_token
from skimlm.paths import write_text
from skimlm.settings import differences
from skimlm.terminal import command_line
from skimlm.tracking import Tracker
from skimlm.training import checks, summary
from skimlm.training.module import LanguageModel
from skimlm.training.placement import Placement, cluster
from skimlm.training.plan import Plan, is_first_process
from skimlm.training.start import initial_model
from skimlm.training.stopping import StopRequest
from skimlm.training.supervisor import Supervisor


def train(plan: Plan, trust_code: bool = False) -> None:
    """Raises `SystemExit` if a signal or the time limit stops the run."""
    started, config, first = time.monotonic(), plan.config, is_first_process()
    with closing(plan):
        if plan.first_step == config.trainer.max_steps:
            outcome = "its unsaved extension was dropped" if first and plan.drop_extension() else "nothing was changed"
            more = command_line("train", resume=plan.folder.path, **{"trainer.max_steps": 2 * plan.first_step})
            print(f"This run has finished its {plan.first_step:,} steps, so {outcome}. To go on: {more}")
            return
        module, note = _assemble(plan, trust_code)
        if first:
            plan.claim()
            _describe_run(module)
            print(summary.opening(module), *note, sep="\n", flush=True)
        with Tracker(plan.folder if first else None) as tracker:
            with (
                StopRequest(config.trainer.max_minutes, started) as stop,
                closing(Supervisor(module, tracker, stop)) as supervisor,
            ):
                _fit(module, supervisor)
            if first and stop.exit_code:
                print(f"Stopped by {stop.reason}, and saved at step {module.step:,}. To go on:")
                print(f"  {command_line('train', resume=plan.folder.path)}")
            elif first:
                print(summary.closing(module, tracker, trust_code))
        if stop.exit_code and first:  # if another rank failed, Lightning would kill this one while it saves
            raise SystemExit(stop.exit_code)


def _assemble(plan: Plan, trust_code: bool) -> tuple[LanguageModel, list[str]]:
    """Everything that can refuse a setting, with the slow work of tokenising last."""
    config, checkpoint, placement = plan.config, plan.checkpoint, Placement.of(plan.config)
    resolve_backend(config.backend, placement.device)
    model, tokenizer, note = initial_model(plan, trust_code)
    model.check_length(config.data.seq_len)
    mixture = Mixture(config.data, tokenizer)
    if checkpoint and checkpoint.data_fingerprint != mixture.fingerprint:
        changed = [key for key in differences(checkpoint.config, config.plain()) if key.startswith("data.")]
        cause = f"{', '.join(changed)} would change the data" if changed else f"{', '.join(mixture.names)} has changed"
        raise UserError(f"{cause} since step {checkpoint.global_step}: resume on the same text, or start a new run")
    module = LanguageModel(plan, model, tokenizer, mixture, placement)
    if config.needle.every_n_steps:
        checks.needle_search(module)
    return module, note


def _describe_run(module: LanguageModel) -> None:
    folder, checkpoint = module.plan.folder, module.plan.checkpoint
    continues = checkpoint is not None and checkpoint_path(folder.path, checkpoint.global_step).exists()
    earlier_id = checkpoint.wandb_run_id if checkpoint and continues else folder.read_about().get("wandb_run_id")
    about = {
        "wandb_run_id": earlier_id or secrets.token_hex(6),
        "parameters": parameters_in_use(module.model, module.config.data.seq_len),
        "flops_per_token": training_flops_per_token(module.model, module.config.data.seq_len),
        "data_fingerprint": module.mixture.fingerprint,
        "devices": module.placement.devices,
        **provenance(module.placement.device),
    }
    write_text(folder.about_file, json.dumps(about, indent=2))
    write_text(folder.validation_file, module.mixture.validation_excerpt)


def _fit(module: LanguageModel, supervisor: Supervisor) -> None:
    placement = module.placement
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    with warnings.catch_warnings():
        # Slicing a memory map needs no workers, and a signal's handling and the devices are chosen on purpose.
        warnings.filterwarnings("ignore", ".*(does not have many workers|GPU available but not used|LeafSpec)")
        L.Trainer(
            accelerator=placement.device.type,
            devices=placement.devices // placement.nodes,
            num_nodes=placement.nodes,
            strategy=placement.strategy(),
            precision="bf16-mixed" if placement.dtype == torch.bfloat16 else "32-true",
            accumulate_grad_batches=placement.accumulation,
            max_epochs=1,
            use_distributed_sampler=False,
            plugins=[cluster()],
            callbacks=[supervisor],
            default_root_dir=module.plan.folder.path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module)
