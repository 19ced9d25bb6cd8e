"""A few real steps on made-up tokens, which show whether a run fits in memory and how fast it goes."""

import copy
import gc
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from lightning.fabric import Fabric

from skimlm.data.batches import Batch
from skimlm.data.rows import Row
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError, is_out_of_memory
from skimlm.evaluation.loss import token_losses
from skimlm.model.decoder import Decoder
from skimlm.system.hardware import peak_memory, refusing_excess_memory, reset_peak_memory
from skimlm.training import ranks
from skimlm.training.config import RunConfig
from skimlm.training.learner import Learner
from skimlm.training.loop import train_step
from skimlm.training.placement import Placement

MOST_STEPS = 20
SECONDS_TO_FAIL_TOGETHER = 120


@dataclass(frozen=True)
class Measured:
    placement: Placement
    steps: int  # that were timed
    peak_bytes: int
    warm_up_seconds: float  # of the first pass, which compiles
    step_seconds: float
    validation_batch_seconds: float
    checkpoint_bytes: int


@dataclass(frozen=True)
class Rehearsal:
    fabric: Fabric
    config: RunConfig
    model: Decoder  # only copies of it are trained
    tokenizer: Tokenizer

    def first_that_fits(self, wanted: Placement, seconds: float) -> Measured:
        """Times steps for `seconds`, under `wanted` or else the fastest placement that needs less memory."""
        for placement in (wanted, *wanted.leaner()):
            try:
                with refusing_excess_memory(placement.device, placement.devices // placement.nodes):
                    return self._measure(placement, seconds)
            except Exception as error:
                # The ranks hold the same shapes. If only some ran out, the others wait for them in the step.
                if not is_out_of_memory(error) or not ranks.all_arrive(SECONDS_TO_FAIL_TOGETHER):
                    raise
            torch.compiler.reset()  # or the shapes that failed would count against the limit on recompiling
        raise UserError(
            "a step does not fit in memory, even with one sequence in a pass and trainer.recompute=true: "
            "lower data.seq_len, choose a smaller model, or shard it over more GPUs with trainer=fsdp"
        )

    def _measure(self, placement: Placement, seconds: float) -> Measured:
        config = self.config
        device = placement.device
        gc.collect()  # an attempt that failed leaves its tensors in cycles
        reset_peak_memory(device)
        learner = Learner(self.fabric, placement, config, copy.deepcopy(self.model))
        steps = config.trainer.max_steps
        batches = learner.batches(self._sample, config.data.mask_documents, self.tokenizer)

        def clock() -> float:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            return time.perf_counter()

        def timed_step(step: int, passes: int) -> float:
            """A step's passes are alike, so those that are left out count as long as the first."""
            start = clock()
            marks = []

            def marked() -> Iterator[Batch]:
                while True:
                    batch = batches[step * placement.devices * placement.accumulation]
                    marks.append(clock())
                    yield batch

            train_step(learner, marked(), step, passes)
            return clock() - start + (placement.accumulation - passes) * (marks[-1] - marks[0])

        # Steps from the run's end, where needle lessons have their full length.
        warm_up_seconds = timed_step(steps, passes=1)
        start = clock()
        times = list[float]()
        while not times or (len(times) < MOST_STEPS and ranks.highest(clock() - start) < seconds):
            times.append(timed_step(steps + 1 + len(times), passes=min(placement.accumulation, 2)))
        batch = batches[0].to(device)
        start = clock()
        with learner.evaluating():
            token_losses(learner.model, batch)
        validation_seconds = clock() - start

        moments = [x for state in learner.optimizer.named_state().values() for x in state.values()]
        tensor_bytes = sum(x.numel() * x.element_size() for x in (*learner.model.parameters(), *moments))
        return Measured(
            placement=placement,
            steps=len(times),
            peak_bytes=int(ranks.highest(peak_memory(device))),
            warm_up_seconds=warm_up_seconds,
            step_seconds=median(times),
            validation_batch_seconds=validation_seconds,
            checkpoint_bytes=tensor_bytes + sum(map(len, self.tokenizer.files.values())),
        )

    def _sample(self, seed: int, index: int) -> Row:
        """One long document, which is the most work."""
        length = self.config.data.seq_len
        tokens = np.random.default_rng([seed, index]).integers(len(self.tokenizer), size=length + 1)
        return Row(tokens, np.ones(length), np.zeros(length, bool))
