"""Decoding through the cache."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.cache import Cache
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend
from skimlm.settings import Seed, Settings

PREFILL_CHUNK = 8192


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
    for begin in range(0, length, PREFILL_CHUNK):
        span = slice(begin, begin + PREFILL_CHUNK)
        hidden = model.hidden_states(
            ids[:, span], boundaries=boundaries[:, span] if any(padding) else None, cache=cache
        )
    return model.head(hidden[:, -1])


def _graphed_step(model: Decoder, cache: Cache) -> Callable[[Tensor], Tensor]:
    """A step is hundreds of small launches, so it is captured once and replayed. The first is real, and compiles."""
    graph = torch.cuda.CUDAGraph()
    ids = torch.empty(0)
    logits = torch.empty(0)

    def step(tokens: Tensor) -> Tensor:
        nonlocal ids, logits
        if ids.numel():
            ids.copy_(tokens)
            graph.replay()
            return logits
        first = model(tokens, cache=cache)
        if resolve_backend(model.backend, model.device) != "fused":  # the kernels have just failed their self-check
            return first
        ids = tokens.clone()
        cache.length -= 1  # capturing moves nothing on the device, so it must not count against the capacity
        # The default stream for captures stays on the first device that the process used.
        with torch.cuda.device(model.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(model.device)):
            logits = model(ids, cache=cache)
        return first

    return step


@torch.inference_mode()
def stream(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    stop_id: int | Collection[int] | None = None,
) -> Iterator[list[int | None]]:
    """Yield the next token of every prompt, or None for those that have reached `stop_id`, or one of several."""
    stops = {stop_id} if isinstance(stop_id, int) else set(stop_id or ())
    sampling = sampling or Sampling()
    length = max(map(len, prompts), default=0) + max_new_tokens
    model.check_length(length - 1)
    graphed = model.device.type == "cuda" and resolve_backend(model.backend, model.device) == "fused"
    generator = torch.Generator(model.device).manual_seed(sampling.seed)
    cache = model.new_cache(length if graphed else None)
    advance = _graphed_step(model, cache) if graphed else partial(model, cache=cache)
    logits = prefill(model, prompts, cache)
    stopped = [False] * len(prompts)
    for step in range(max_new_tokens):
        picked = sampling.pick(logits, generator)
        tokens = picked.tolist()
        stopped = [done or token in stops for done, token in zip(stopped, tokens, strict=True)]
        if all(stopped):
            return
        yield [None if done else token for done, token in zip(stopped, tokens, strict=True)]
        if step + 1 < max_new_tokens:
            logits = advance(picked[:, None])[:, 0]


def generate(
    model: Decoder,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    sampling: Sampling | None = None,
    stop_id: int | Collection[int] | None = None,
) -> list[list[int]]:
    """The new tokens of each prompt, without `stop_id`."""
    steps = list(stream(model, prompts, max_new_tokens, sampling, stop_id))
    return [[token for step in steps if (token := step[row]) is not None] for row in range(len(prompts))]
