"""A decoding step that is compiled and replayed, as in gpt-fast. Run op by op, it would be bound by launches."""

import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from skimlm.errors import UserError
from skimlm.model.cache import Cache
from skimlm.model.decoder import Decoder
from skimlm.model.ops.backend import resolve_backend

WARM_STEPS = 3
MOST_GRAPHS = 256  # one for each variant of attention, kind of step and first few shapes
COMPILER_OPTIONS: dict[str, Any] = {"combo_kernels": True}  # independent small kernels then launch as one


def _run(layer: nn.Module, *inputs: Any) -> Any:
    return layer(*inputs)


@functools.cache
def _compiled_run() -> Callable[..., Any]:
    """Layers that are alike share one graph, so this takes far less time than compiling the whole model."""
    return torch.compile(_run, options=COMPILER_OPTIONS)


def more_graphs() -> AbstractContextManager[Any]:
    """Past eight graphs for one function, torch would run the rest uncompiled."""
    config: Any = torch.compiler.config
    return config.patch(recompile_limit=MOST_GRAPHS)


class _Replay(NamedTuple):
    graph: torch.cuda.CUDAGraph
    tokens: Tensor
    logits: Tensor


class Stepper:
    """Fill its `cache`, which has room for `length` tokens. Then call it with one token for each row.

    A step that completes no block skips the compressors, so there are two kinds of step, each with its own graph.
    """

    def __init__(self, model: Decoder, length: int, compiled: bool) -> None:
        self.model = model
        self.compiled = compiled
        if compiled and not self._is_fused():
            raise UserError("compile=true needs the fused path, as the PyTorch path's shapes depend on its data")
        self.graphed = model.device.type == "cuda" and self._is_fused()
        self.cache = Cache(len(model.layers), length if self.graphed or compiled else None, joins=compiled)
        self._started = False
        self._replays: dict[bool, _Replay] = {}

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits, which the next step may overwrite."""
        cursor = self.cache.cursor
        if not cursor.fixed or not self._is_fused():  # the kernels may have failed their self-check since
            return self.model(tokens, cache=self.cache)
        # Pooling is never wrong. By starting with it, a lone row has both graphs after `WARM_STEPS`.
        pooling = self.cache.ends_block() or (bool(cursor.pooled_bands) and not self._started)
        self._started = True
        if replay := self._replays.get(pooling):
            replay.tokens.copy_(tokens)
            replay.graph.replay()
            cursor.length += 1
            return replay.logits
        logits = self._step(tokens, pooling)  # the first of each kind is real, and compiles
        if self.graphed and self._is_fused():
            cursor.length -= 1  # capturing moves nothing on the device
            self._replays[pooling] = self._capture(tokens.clone(), pooling)
        return logits

    def _step(self, tokens: Tensor, pooling: bool) -> Tensor:
        self.cache.cursor.pooling = pooling
        if not self.compiled:
            return self.model(tokens, cache=self.cache)
        self.cache.run = _compiled_run()
        try:
            with more_graphs():
                return self.model(tokens, cache=self.cache)
        finally:
            self.cache.run = operator.call

    def _capture(self, tokens: Tensor, pooling: bool) -> _Replay:
        graph = torch.cuda.CUDAGraph()
        device = self.model.device
        # The default stream for captures stays on the first device that the process used.
        with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            return _Replay(graph, tokens, self._step(tokens, pooling))

    def _is_fused(self) -> bool:
        return resolve_backend(self.model.backend, self.model.device) == "fused"
