"""The op calls that a layer makes, recorded so that they can be timed alone. No attention is known here by name."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from skimlm.errors import WrongResult
from skimlm.model.ops import (
    Band,
    Blocks,
    Layout,
    band_attention,
    best_blocks,
    block_attention,
    dense_attention,
    nsa_attention,
)
from skimlm.model.ops.geometry import Picks


@dataclass(frozen=True, eq=False)
class Call:
    function: Callable[..., Tensor]
    tensors: list[Tensor]  # of floats
    constants: tuple[Any, ...] = ()  # positional, after the tensors
    options: dict[str, Any] | None = None

    def __call__(self) -> Tensor:
        return self.function(*self.tensors, *self.constants, **self.options or {})

    @property
    def layout(self) -> Layout:
        return (self.options or {})["layout"]

    def exact(self) -> "Call":
        """The same call on the PyTorch path, in the next higher precision."""
        dtype = torch.float64 if self.tensors[0].dtype == torch.float32 else torch.float32
        tensors = [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in self.tensors]
        options = (self.options or {}) | {"backend": "reference"}
        if self.function is dense_attention:  # or SDPA would be checked against itself
            return Call(band_attention, tensors, (Band(),), options)
        return replace(self, tensors=tensors, options=options)

    def kernel_flops(self) -> Counter[str]:
        """Of the products that each kernel must make, forward and backward, leaving out what its tiles pad."""
        q = self.tensors[0]
        positions = self.layout.positions
        options = self.options or {}
        qk, pv = (2 * q.shape[2] * x.shape[3] for x in (q, self.tensors[:3][-1]))
        if self.function is best_blocks:
            size, _ = self.constants
            return Counter(best_blocks=int((positions // size).sum()) * (1 if options.get("pooled") else size) * qk)
        bands = list(self.constants) or [Band()]
        far = 0
        scored = 0
        if self.function is block_attention:
            listed, size = self.constants
            picks = Picks(size, listed.shape[3], listed.shape[2])
            bands = [picks.near]
            far = int((picks.columns(listed, self.layout) >= 0).sum()) * size // picks.pickers
        if self.function is nsa_attention:
            blocks = Blocks(*(options[name] for name in Blocks._fields))
            bands = list(blocks.bands(options["window"]))
            choosing = positions[positions >= blocks.sparse_from]
            far = len(choosing) * blocks.far_count * blocks.select_block
            scored = int(blocks.compressed.visible(choosing)[1].sum())
        pairs = sum(int((stop - first).sum()) for first, stop in (band.visible(positions) for band in bands))
        return Counter(
            band_forward=pairs * (qk + pv),
            band_query_gradient=pairs * (2 * qk + pv),
            band_key_gradients=pairs * 2 * (qk + pv),
            block_scores=scored * qk,
            far_forward=far * (qk + pv),
            far_backward=far * (3 * qk + 2 * pv),
        )

    def forward_flops(self) -> int:
        flops = self.kernel_flops()
        return flops["band_forward"] + flops["far_forward"]


class Recorder(TorchFunctionMode):
    def __init__(self, with_gradients: bool) -> None:
        self.with_gradients = with_gradients
        self.calls = list[Call]()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func in (band_attention, best_blocks, block_attention, dense_attention, nsa_attention):
            bound = inspect.signature(func).bind(*args, **kwargs or {})  # a band may have come as a keyword
            floats = [x for x in bound.args if isinstance(x, Tensor) and x.is_floating_point()]
            tensors = [x.detach().requires_grad_(self.with_gradients) for x in floats]
            self.calls.append(Call(func, tensors, bound.args[len(tensors) :], bound.kwargs))
        return func(*args, **kwargs or {})


def results(call: Call) -> list[Tensor]:
    """The output and, if the call has them, its gradients under a fixed dout."""
    out = call()
    if call.function is best_blocks:
        return [out.sort().values.float()]
    if not out.requires_grad:
        return [out]
    dout = torch.randn(out.shape, device=out.device, generator=torch.Generator(out.device).manual_seed(0)).bfloat16()
    return [out.detach(), *torch.autograd.grad(out, call.tensors, dout.to(out.dtype))]


def relative_error(got: list[Tensor], want: list[Tensor]) -> float:
    """The worst over the tensors. NaN if any is not finite."""
    floor = 1e-3 * max(b.norm() for b in want) + 1e-30  # a gradient is zero where there is only one key
    errors = [(a.to(b.dtype) - b).norm() / b.norm().clamp(min=floor) for a, b in zip(got, want, strict=True)]
    return torch.stack(errors).max().item()


def exact_results(call: Call) -> list[Tensor]:
    return results(call.exact())


class Checker:
    """Holds calls to a reference. At 64k tokens one takes seconds, so none is computed twice."""

    def __init__(self, reference: Callable[[Call], list[Tensor]]) -> None:
        self._reference = cache(reference)
        self._errors: dict[Call, float] = {}

    def check(self, call: Call, equals: Call) -> None:
        if call not in self._errors:
            self._errors[call] = relative_error(results(call), self._reference(equals))
        # Rounding flips a few of NSA's picks, which costs more than the rounding itself.
        if not self._errors[call] <= (1e-2 if call.tensors[0].dtype == torch.float32 else 4e-2):
            raise WrongResult(f"its relative error is {self._errors[call]:.2g}")
