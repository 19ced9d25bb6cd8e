"""Other people's kernels. A peer takes one of our op calls and yields its own ways to do that work, if it has any."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from skimlm.benchmark.calls import Call
from skimlm.model.ops import Band, band_attention, dense_attention, nsa_attention


@dataclass(frozen=True)
class Rival:
    name: str
    call: Call  # what is timed
    equals: Call  # one of our calls, on the same tensors, that must give the same results


Peer = Callable[[Call], Iterator[Rival]]


class Refused(Exception):
    """A peer raises this for a call that is of its kind, but of a shape that it does not take."""


def _length(call: Call) -> int | None:
    """Set if each row is one document, and all have that length."""
    starts = call.layout.starts
    positions = call.layout.positions
    return int(positions[0, -1]) + 1 if not starts.any() and (positions == positions[:1]).all() else None


def sdpa(call: Call) -> Iterator[Rival]:
    if call.function is not dense_attention or not (length := _length(call)):
        return

    def attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k[:, :length], v[:, :length]))
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).transpose(1, 2)

    yield Rival("sdpa flash", Call(partial(attend, SDPBackend.FLASH_ATTENTION), call.tensors), call)
    if call.tensors[0].is_cuda:
        yield Rival("sdpa cudnn", Call(partial(attend, SDPBackend.CUDNN_ATTENTION), call.tensors), call)


@cache
def _compiled_flex() -> tuple[Any, Any]:
    from torch._functorch import config as autograd_config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._dynamo.config.recompile_limit = 256  # past the limit it would run uncompiled, and flatter us
    autograd_config.donated_buffer = False  # or its backward pass could not be timed alone, many times
    return torch.compile(create_block_mask), torch.compile(flex_attention, dynamic=False)


def pytorch_window(call: Call) -> Iterator[Rival]:
    q = call.tensors[0]
    if call.function is not band_attention or not call.constants[0].trailing or _length(call) != q.shape[1]:
        return
    from torch.nn.attention.varlen import varlen_attn

    size = call.constants[0].units
    batch, length = q.shape[:2]
    edges = torch.arange(batch + 1, device=q.device, dtype=torch.int32) * length

    @cache
    def mask() -> Any:
        return _compiled_flex()[0](lambda b, h, i, j: (j <= i) & (i - j < size), None, None, length, length, q.device)

    def flex(*qkv: Tensor) -> Tensor:
        return _compiled_flex()[1](*(x.transpose(1, 2) for x in qkv), block_mask=mask(), enable_gqa=True).transpose(
            1, 2
        )

    def varlen(*qkv: Tensor) -> Tensor:
        grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
        q, k, v = (x.flatten(0, 1) for x in qkv)
        out: Any = varlen_attn(q, k, v, edges, edges, length, length, window_size=(size - 1, 0), **grouped)
        return out.unflatten(0, (batch, length))

    yield Rival("flex attention", Call(flex, call.tensors), call)
    yield Rival("varlen flash", Call(varlen, call.tensors), call)


def fla(call: Call) -> Iterator[Rival]:
    """flash-linear-attention pools whole blocks of one K and V, so it does less work than we do."""
    q = call.tensors[0]
    options = call.options or {}
    if call.function is not nsa_attention or _length(call) != q.shape[1]:
        return
    _, _, _, k_slc, v_slc, _, _, gates = call.tensors
    if (group := q.shape[2] // k_slc.shape[2]) < 16 or group.bit_count() > 1:
        raise Refused(f"it takes groups of 16, 32, 64 and so on, not {group}")
    if not find_spec("fla"):
        raise ImportError("fla-core is not installed")
    tensors = [q, k_slc, v_slc, gates]
    block = options["select_block"]
    window = options["window"]
    own_window = find_spec("flash_attn") is not None

    def theirs(q: Tensor, k: Tensor, v: Tensor, gates: Tensor) -> Tensor:
        sizes = dict(block_counts=options["select_count"], block_size=block, window_size=window if own_window else 0)
        out = import_module("fla.ops.nsa").parallel_nsa(q, k, v, *(g.contiguous() for g in gates.unbind(-1)), **sizes)
        return out if own_window else out.addcmul(gates[..., 2:], band_attention(q, k, v, Band.window(window)))

    def ours(q: Tensor, k: Tensor, v: Tensor, gates: Tensor, **settings: Any) -> Tensor:
        # Rounded as theirs are, or many picks would differ.
        pooled = (x.unfold(1, block, block).mean(-1).to(tensors[0].dtype).to(x.dtype) for x in (k, v))
        return nsa_attention(q, next(pooled), next(pooled), k, v, k, v, gates, **settings)

    same = replace(
        call, function=ours, tensors=tensors, options=options | dict(compress_block=block, compress_stride=block)
    )
    yield Rival("fla-core" if own_window else "fla-core, our window", Call(theirs, tensors), same)


PEERS: dict[str, list[Peer]] = {"cpu": [sdpa], "cuda": [sdpa, pytorch_window, fla]}
