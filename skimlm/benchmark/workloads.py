"""A model and its inputs, and the work to time for each level and phase."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from skimlm.benchmark.calls import Call, Recorder
from skimlm.benchmark.config import Phase
from skimlm.data.batches import Batch
from skimlm.evaluation.loss import token_losses
from skimlm.model.cache import Buffers
from skimlm.model.decoder import Decoder
from skimlm.model.generation import generate, prefill
from skimlm.model.loss import training_loss
from skimlm.model.ops.backend import wants_compiling
from skimlm.model.stepping import Stepper
from skimlm.system.hardware import autocast

Work = Callable[[], Any]

NEW_TOKENS = 128  # that `generate` adds to each prompt
DECODE_STEPS = 16  # of a whole model in one run, so that those which complete a block count
DECODE_RUNS = 8  # few, as each lengthens the context


def training_step(loss: Callable[[], Tensor], model: torch.nn.Module) -> Work:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def train() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def decoding(step: Callable[[Tensor], Any], token: Tensor) -> Work:
    @torch.inference_mode()
    def decode() -> None:
        for _ in range(DECODE_STEPS):
            step(token)

    return decode


def differentiated(forward: Callable[[], list[Tensor]], inputs: list[Tensor], phase: Phase) -> Work:
    """`train` is forward and backward together."""
    if phase not in ("backward", "train"):
        return torch.no_grad()(forward)

    def differentiable() -> list[Tensor]:
        return [out for out in forward() if out.requires_grad]  # picks are not

    outs = differentiable()
    douts = [torch.randn_like(out) for out in outs]
    if phase == "backward":
        return lambda: torch.autograd.grad(outs, inputs, douts, retain_graph=True, allow_unused=True)
    return lambda: torch.autograd.grad(differentiable(), inputs, douts, allow_unused=True)


def op_work(calls: list[Call], phase: Phase) -> Work:
    return differentiated(lambda: [call() for call in calls], [x for call in calls for x in call.tensors], phase)


@dataclass
class Workload:
    """Training phases keep float32 weights under autocast, as a run does. Decoding uses the model as it is cast."""

    model: Decoder
    ids: Tensor
    boundaries: Tensor | None
    dtype: torch.dtype
    decode_batch: int
    compiled: bool
    noise: bool  # give the layer random inputs, not the model's own hidden states

    def calls(self, phase: Phase) -> list[Call]:
        forward = self._layer_pass(phase)[0]
        with torch.no_grad(), Recorder(with_gradients=phase != "decode") as recorder:
            forward()
        return recorder.calls

    def layer(self, phase: Phase) -> Work:
        forward, inputs = self._layer_pass(phase)
        return differentiated(lambda: [forward()], inputs, phase)

    def step(self, phase: Phase) -> Work:
        model = self.model
        prompts = self.ids.tolist()
        if phase == "prefill":
            return torch.no_grad()(lambda: prefill(model, prompts, model.new_cache()))
        if phase == "generate":
            return lambda: generate(model, prompts, NEW_TOKENS, compile=self._compiles_steps)
        if phase == "decode":
            return decoding(self.stepper, self.ids[:1, -1:].repeat(self.decode_batch, 1))
        batch = Batch(
            self.ids,
            self.ids.roll(-1, 1),
            torch.full_like(self.ids, 1 / self.ids.numel(), dtype=torch.float32),
            self.boundaries,
        )
        compiled = self.compiled and phase == "train"
        if compiled:
            model = copy.deepcopy(model)  # the other phases run as users' evaluations do, uncompiled
            torch.compiler.reset()  # each length compiles anew, and past a limit torch would run it uncompiled
            model.compile_layers()
        if phase == "forward":
            return autocast(model.device, self.dtype)(lambda: token_losses(model, batch))
        loss = autocast(model.device, self.dtype)(lambda: training_loss(model, *batch, compiled).total)
        return (
            training_step(loss, model)
            if phase == "train"
            else differentiated(lambda: [loss()], list(model.parameters()), phase)
        )

    @cached_property
    def stepper(self) -> Stepper:
        """Its cache is filled. The spare room is for the steps that are timed."""
        stepper = Stepper(self.model, self.ids.shape[1] + 2 * DECODE_RUNS * DECODE_STEPS, self._compiles_steps)
        with torch.no_grad():
            prefill(self.model, self.ids[:1, :-1].tolist(), stepper.cache)
        stepper.cache.reorder(self.ids.new_zeros(self.decode_batch))
        return stepper

    @property
    def _compiles_steps(self) -> bool:
        return self.compiled and wants_compiling("auto", self.model.backend, self.model.device)

    def _layer_pass(self, phase: Phase) -> tuple[Callable[[], Tensor], list[Tensor]]:
        """The middle layer's attention on its input, and what it has gradients for."""
        model = self.model
        index = len(self.model.layers) // 2
        attention = list(model.attentions())[index]
        x = self._attention_input(index, phase)
        filled = self.stepper.cache if phase == "decode" else None  # now, so that its prefill is not part of the pass
        boundaries = None if phase in ("prefill", "decode") else self.boundaries

        @autocast(model.device, self.dtype)
        def forward() -> Tensor:
            cache = model.new_cache() if phase == "prefill" else filled
            context = model.context(x[..., 0], boundaries, cache)
            return attention(x, context, cache.layers[index] if cache else Buffers())

        return forward, [x, *attention.parameters()]

    def _attention_input(self, index: int, phase: Phase) -> Tensor:
        model = self.model
        ids = self.ids[:1, -1:].repeat(self.decode_batch, 1) if phase == "decode" else self.ids
        seen = [torch.randn(*ids.shape, model.config.dim, device=ids.device, dtype=self.dtype)]
        if not self.noise:
            attention = list(model.attentions())[index]
            with (
                attention.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
                torch.no_grad(),
                autocast(ids.device, self.dtype),
            ):
                model.hidden_states(ids)
        return seen[-1].requires_grad_()
