"""Decoding through the cache."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.cache import Cache
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import wants_compiling
from skimlm.model.stepping import Stepper
from skimlm.settings import Seed, Settings, Switch

# A prefill goes in chunks, to bound its memory. They are long, as only the first gets PyTorch's fastest dense kernel.
CHUNK_ACTIVATIONS = 1 << 26  # of one projection in the MLP
SHORTEST_CHUNK = 8192
STEPS_WORTH_COMPILING = 1024


class Sampling(Settings):
    """The default is greedy."""

    temperature: NonNegativeFloat = 0.0
    top_k: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: Seed = 0

    def pick(self, logits: Tensor, generator: torch.Generator) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1)
        logits = (logits.double() - logits.amax(-1, keepdim=True)) / self.temperature
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            best = logits.topk(self.top_k)
            logits = torch.full_like(logits, -math.inf).scatter(-1, best.indices, best.values)
        probabilities = logits.softmax(-1)
        if self.top_p < 1:
            ranked, order = probabilities.sort(descending=True)
            probabilities = probabilities.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < self.top_p))
        return torch.multinomial(probabilities, 1, generator=generator)[:, 0]


def prefill(model: Decoder, prompts: Sequence[Sequence[int]], cache: Cache) -> Tensor:
    """Feed prompts of any lengths into the cache, and return the logits that follow each, `[B, vocabulary]`."""
    if not prompts or not all(len(prompt) for prompt in prompts):
        raise UserError("there must be at least one prompt, and each needs at least one token")
    length = max(map(len, prompts))
    padding = [length - len(prompt) for prompt in prompts]
    ids = torch.tensor(
        [[0] * n + list(prompt) for n, prompt in zip(padding, prompts, strict=True)], device=model.device
    )
    boundaries = (torch.arange(length) == torch.tensor(padding)[:, None]).to(model.device)
    chunk = max(CHUNK_ACTIVATIONS // (len(prompts) * model.config.mlp_dim), SHORTEST_CHUNK)
    for begin in range(0, length, chunk):
        span = slice(begin, begin + chunk)
        hidden = model.hidden_states(
            ids[:, span], boundaries=boundaries[:, span] if any(padding) else None, cache=cache
        )
    return model.head(hidden[:, -1])


def compiles(setting: Switch, model: Decoder, steps: int) -> bool:
    """Compiling takes seconds, which a short reply would never win back."""
    return wants_compiling(setting, model.backend, model.device) and (setting is True or steps >= STEPS_WORTH_COMPILING)


@torch.inference_mode()
def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    stop_id: int | Collection[int] | None = None,
    compile: Switch = "auto",
) -> Iterator[list[int | None]]:
    """Yield the next token of every prompt, or None for those that have reached `stop_id`, or one of several."""
    stops = {stop_id} if isinstance(stop_id, int) else set(stop_id or ())
    sampling = sampling or Sampling()
    length = max(map(len, prompts), default=0) + max_new_tokens
    model.check_length(length - 1)
    generator = torch.Generator(model.device).manual_seed(sampling.seed)
    stepper = Stepper(model, length, compiles(compile, model, max_new_tokens))
    logits = prefill(model, prompts, stepper.cache)
    stopped = [False] * len(prompts)
    for step in range(max_new_tokens):
        picked = sampling.pick(logits, generator)
        tokens = picked.tolist()
        stopped = [done or token in stops for done, token in zip(stopped, tokens, strict=True)]
        if all(stopped):
            return
        yield [None if done else token for done, token in zip(stopped, tokens, strict=True)]
        if step + 1 < max_new_tokens:
            logits = stepper(picked[:, None])[:, 0]


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    stop_id: int | Collection[int] | None = None,
    compile: Switch = "auto",
) -> list[list[int]]:
    """The new tokens of each prompt, without `stop_id`."""
    steps = list(stream(model, prompts, max_new_tokens, sampling, stop_id, compile))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
