"""Everything that a run in progress consists of."""

from collections.abc import Mapping
from dataclasses import dataclass

from skimlm.data.mixture import Mixture
from skimlm.model.origin import Origin
from skimlm.runs.checkpoint import Checkpoint
from skimlm.runs.folder import RunFolder
from skimlm.training import sharding
from skimlm.training.config import RunConfig
from skimlm.training.learner import Learner


@dataclass
class RunState:
    config: RunConfig
    folder: RunFolder
    learner: Learner
    mixture: Mixture
    data_rules: int
    origin: Origin
    step: int  # optimizer steps finished. It is the only position that a checkpoint holds

    @property
    def is_first_rank(self) -> bool:
        return self.learner.fabric.is_global_zero

    def save(self, validation_losses: Mapping[int, float]) -> bool:
        """Every rank must call this, to give its shards. Saves nothing and returns false if a weight is not finite."""
        model = self.learner.model
        weights = sharding.gathered(model.state_dict(keep_vars=True), self.is_first_rank)
        states = self.learner.optimizer.named_state()
        optimizer = {name: sharding.gathered(state, self.is_first_rank) for name, state in states.items()}
        finite = all(x.isfinite().all() for x in weights.values())
        if self.is_first_rank and finite:
            checkpoint = Checkpoint(
                global_step=self.step,
                state_dict=weights,
                optimizer_state=optimizer,
                config=self.config.plain(),
                tokenizer=self.mixture.tokenizer.files,
                data_fingerprint=self.mixture.fingerprint,
                wandb_run_id=self.folder.read_about()["wandb_run_id"],
                frozen=[name for name, p in model.named_parameters() if not p.requires_grad],
                origin=self.origin,
                data_rules=self.data_rules,
                earlier_budgets=self.mixture.earlier_budgets,
            )
            self.folder.save(checkpoint, self.config.checkpoint.keep, validation_losses)
        return finite
