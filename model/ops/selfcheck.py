"""The kernels must pass a trial before they are trusted. A pass is remembered on disk, and a failure is not."""

import functools
import hashlib
import sys
from contextlib import suppress
from pathlib import Path
from typing import get_args

import torch

from skimlm.errors import UserError, first_line, is_out_of_memory
from skimlm.model.ops import backend
from skimlm.model.ops.backend import is_interpreted
from skimlm.model.ops.geometry import Band, Rule
from skimlm.model.ops.kernels import tiles
from skimlm.model.ops.trial import Trial, Usage
from skimlm.system.paths import cache_folder

QUERIES = 1024  # enough for many programs to add to one address
EMULATED_QUERIES = 48  # without a card the kernels are slow, and programs never run at once


@torch.compiler.assume_constant_result  # it runs while a model is traced, and so takes only plain constants
def check(wanted: str, device: torch.device, dtype: torch.dtype, rule_name: str, sizes: tuple[int, ...]) -> str | None:
    """`sizes` are a `Usage`'s, in its order. A failure under `auto` is announced, and ends its trust in any kernel."""
    heads, kv_heads, dim, value_dim, *rest = sizes
    band = Band(*rest[: len(Band._fields)])
    kind = {kind.__name__: kind for kind in get_args(Rule)}.get(rule_name)
    usage = Usage(device, dtype, heads, kv_heads, dim, value_dim, band, kind(*rest[len(band) :]) if kind else None)
    reason = failure(usage, torch.backends.cuda.matmul.fp32_precision)
    if reason and wanted == "auto":
        backend.failed_checks.append(reason)
        print(f"On {device}, {reason}. Taking the slower PyTorch path.", file=sys.stderr)
    return reason


@functools.cache
def failure(usage: Usage, matmul_precision: str) -> str | None:
    """Why the kernels cannot be trusted for this usage, if they cannot. Allowing TF32 makes it another usage."""
    record = _record_of(usage)
    if record.exists():
        return None
    on_a_card = usage.device.type == "cuda" and not is_interpreted()
    try:
        mismatch = Trial.of(usage, QUERIES if on_a_card else EMULATED_QUERIES).mismatch()
    except Exception as error:  # the compiler, the assembler and the driver each raise their own kinds
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        mismatch = f"they did not run ({type(error).__name__}: {first_line(error)})"
    if mismatch:
        return f"the Triton kernels failed their self-check for {usage}: {mismatch}"
    with suppress(OSError):  # with a read-only cache, every process checks for itself
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    return None


def _record_of(usage: Usage) -> Path:
    like = torch.empty(0, device=usage.device, dtype=usage.dtype)
    card = torch.cuda.get_device_properties(usage.device) if like.is_cuda else None
    facts = (
        card and (card.name, str(card.uuid)),
        is_interpreted(),
        torch.__version__,
        tiles.toolchain(),
        tiles.source_digest(),
        [tiles.tile_for(kernel, usage.shape, like) for kernel in tiles.DEFAULTS],
        (usage.dtype, usage.shape, usage.band, usage.rule),
    )
    return cache_folder() / "checks" / hashlib.sha256(repr(facts).encode()).hexdigest()[:20]
