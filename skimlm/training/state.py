"""Everything that a run in progress consists of."""

from dataclasses import dataclass

from skimlm.data.batches import TrainingBatches
from skimlm.data.mixture import Mixture
from skimlm.data.tokenizer import Tokenizer
from skimlm.origin import Origin
from skimlm.run_folder import RunFolder
from skimlm.training.config import RunConfig
from skimlm.training.learner import Learner


@dataclass
class RunState:
    config: RunConfig
    folder: RunFolder
    learner: Learner
    tokenizer: Tokenizer
    mixture: Mixture
    data_rules: int
    origin: Origin
    batches: TrainingBatches
    step: int  # optimizer steps finished. It is the only position that a checkpoint holds

    @property
    def is_first_rank(self) -> bool:
        return self.learner.fabric.is_global_zero
