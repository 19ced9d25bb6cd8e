"""Choosing between the PyTorch path and the Triton path."""

import operator
import os
from importlib.util import find_spec
from typing import Literal

import torch

from skimlm.errors import UserError, WrongResult
from skimlm.model.ops.geometry import Band, Rule
from skimlm.settings import Backend, Switch

_HAS_TRITON = find_spec("triton") is not None
failed_checks: list[str] = []  # after one, `auto` trusts no kernel for the rest of the process


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def why_not_fused(device: torch.device) -> str | None:
    """What keeps the Triton kernels off this device, if anything."""
    if device.type != "cuda" and not (device.type == "cpu" and is_interpreted()):
        return f"the Triton kernels need a CUDA GPU, and the device is {device.type}"
    if not _HAS_TRITON:
        return "Triton is not installed"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "the Triton kernels need compute capability 8.0 or later, and this card is older"
    if device.type == "cuda" and torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are on, and the Triton kernels add gradients in no fixed order"
    return None


def _why_not_auto(device: torch.device) -> str | None:
    return why_not_fused(device) or next(iter(failed_checks), None)


def resolve_backend(backend: Backend, device: torch.device) -> Literal["reference", "fused"]:
    match backend:
        case "reference":
            return "reference"
        case "auto":
            return "fused" if device.type == "cuda" and not _why_not_auto(device) else "reference"
        case "fused":
            if reason := why_not_fused(device):
                raise UserError(f"backend=fused cannot run: {reason}; use backend=reference")
            return "fused"
    raise UserError(f"backend={backend} is unknown: use auto, reference or fused")


def checked_backend(
    backend: Backend, q: torch.Tensor, v: torch.Tensor, band: Band, rule: Rule | None = None
) -> Literal["reference", "fused"]:
    """`resolve_backend` for one op's call, whose kernels must first pass their self-check."""
    if resolve_backend(backend, q.device) == "reference":
        return "reference"
    sizes = [q.shape[2], v.shape[2], q.shape[3], v.shape[3], *band, *(rule or ())]
    failure = _self_check(backend, q, type(rule).__name__, tuple(operator.index(size) for size in sizes))
    if failure and backend == "fused":
        raise WrongResult(f"{failure}; use backend=reference")
    return "reference" if failure else "fused"


def _self_check(backend: Backend, q: torch.Tensor, rule_name: str, sizes: tuple[int, ...]) -> str | None:
    from skimlm.model.ops import selfcheck  # which loads Triton

    return selfcheck.check(backend, q.device, q.dtype, rule_name, sizes)


def describe_backend(backend: Backend, device: torch.device) -> str:
    if resolve_backend(backend, device) == "fused":
        return "fused (Triton)"
    reason = _why_not_auto(device) if backend == "auto" else None
    return "reference (PyTorch)" + (f": {reason}" if reason else "")


def wants_compiling(setting: Switch, backend: Backend, device: torch.device) -> bool:
    """The PyTorch path's shapes depend on its data, so only the fused path compiles to one graph."""
    return resolve_backend(backend, device) == "fused" and device.type == "cuda" if setting == "auto" else bool(setting)
