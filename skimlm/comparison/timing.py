"""Timing the variants in one process, turn by turn, so that whatever slows the machine slows them all."""

import copy
import time
from collections.abc import Callable

import torch

from skimlm.data.batches import Batch
from skimlm.data.puzzles import stretch
from skimlm.data.rows import TextRows
from skimlm.errors import is_out_of_memory
from skimlm.model.generation import prefill, stream
from skimlm.model.loss import training_loss
from skimlm.model.ops.backend import wants_compiling
from skimlm.model.stepping import WARM_STEPS, more_graphs
from skimlm.runs.loaded_model import LoadedModel
from skimlm.system.hardware import autocast, device_name
from skimlm.system.terminal import progress_bar
from skimlm.training.config import RunConfig
from skimlm.training.optimizer import Optimizer

TRAINING = "training tokens/s"
DECODING = "decoding tokens/s"
FEWEST_ROUNDS = 5
MOST_ROUNDS = 25
DECODE_STEPS = 32


class Contestant:
    """A trained model, as its picks decide its speed. It is on the device only in its turn, so any number fit."""

    def __init__(self, loaded: LoadedModel, text: str) -> None:
        self.config = config = RunConfig.parse(loaded.config or {})
        self.device = loaded.model.device
        self.dtype = loaded.model.head.weight.dtype
        length = config.data.seq_len
        count = min(max(config.trainer.micro_batch_tokens // length, 1), config.data.batch_size)
        tokens = stretch(loaded.tokenizer.encode_batch([text])[0], 0, count * length + 1)
        rows = TextRows(tokens, length, loaded.tokenizer, config.data.mask_documents)
        self.batch = Batch.of(list(rows.every_row()), config.data.mask_documents, count * length).to(self.device)
        self.prompt = tokens[:length].tolist()
        with torch.inference_mode():
            prefill(loaded.model, [self.prompt], cache := loaded.model.new_cache(length))
        self.cache_bytes = cache.nbytes
        self.decoder = loaded.model.cpu()
        self.learner = copy.deepcopy(self.decoder).float().train()
        self.learner.recompute = config.trainer.recompute
        self.compiled = wants_compiling(config.trainer.compile, self.learner.backend, self.device)
        if self.compiled:
            self.learner.compile_layers()
        self.speeds: dict[str, list[float]] = {TRAINING: [], DECODING: []}

    def take_turn(self) -> None:
        try:
            if TRAINING in self.speeds:
                self.speeds[TRAINING].append(self._training_speed())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            del self.speeds[TRAINING]  # it was trained on more devices, or on a larger one
        self.learner.zero_grad()
        self.learner.cpu()
        self.speeds[DECODING].append(self._decoding_speed())
        self.decoder.cpu()

    def _training_speed(self) -> float:
        """Of a whole step on one device: its passes, and an update at a rate of 0."""
        model = self.learner.to(self.device)
        optimizer = Optimizer(model, self.config.optimizer)

        def one_pass() -> None:
            with autocast(self.device, self.dtype):
                loss = training_loss(model, *self.batch, compiled=self.compiled).total
            loss.backward()

        def update() -> None:
            optimizer.update(0, skip=~optimizer.clip().isfinite())

        one_pass()
        update()  # the first makes the optimizer's state
        passes = self.config.data.batch_size / len(self.batch.ids)
        return self.config.step_tokens / (passes * self._seconds(one_pass) + self._seconds(update))

    def _decoding_speed(self) -> float:
        """By the mean of the steps, as a median would hide those that complete a block."""
        model = self.decoder.to(self.device)
        count = WARM_STEPS + DECODE_STEPS + 1
        compiled = self.compiled and wants_compiling("auto", model.backend, self.device)
        steps = stream(model, [self.prompt[:-count] or self.prompt[:1]], count, compile=compiled)
        times = [time.perf_counter() for _ in steps]
        return DECODE_STEPS / (times[-1] - times[WARM_STEPS])

    def _seconds(self, work: Callable[[], None]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait(self.device)
        start = time.perf_counter()
        work()
        wait(self.device)
        return time.perf_counter() - start


def time_in_turns(contestants: list[Contestant], seconds: float) -> str:
    """Each round starts with another contestant. Returns the hardware."""
    deadline = time.monotonic() + seconds
    print("Timing the variants in turns", flush=True)
    with more_graphs(), progress_bar("timing", MOST_ROUNDS) as bar:
        for index in range(MOST_ROUNDS):
            if index >= FEWEST_ROUNDS and time.monotonic() > deadline:
                break
            first = index % len(contestants)
            for contestant in contestants[first:] + contestants[:first]:
                contestant.take_turn()
            bar.update()
    return device_name(contestants[0].device)
