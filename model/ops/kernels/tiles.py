"""Tile sizes. They depend on the heads and the card, never on a length, so nothing is tuned during a run."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from skimlm.model.ops.kernels.rows import Shape, padded
from skimlm.system.paths import cache_folder

# The softmax relies on fused multiply-adds for its speed, and Triton plans to turn them off by default.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


class Tile(NamedTuple):
    M: int  # query rows
    N: int  # keys, or blocks
    num_warps: int
    num_stages: int

    def options(self) -> dict[str, int]:
        return self._asdict() | LAUNCH_OPTIONS


# By the bytes in a padded query or value: up to 128 (64 in bf16), 256, 512 and 1,024.
# All of them fit 99 KB of shared memory, which is what consumer cards have.
DEFAULTS = {
    "band_forward": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 2), Tile(64, 32, 4, 2), Tile(16, 16, 4, 2)),
    "band_splits": (Tile(16, 64, 4, 3), Tile(16, 64, 4, 3), Tile(16, 32, 4, 2), Tile(16, 16, 4, 2)),
    "band_query_gradient": (Tile(64, 64, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(16, 16, 4, 2)),
    "band_key_gradients": (Tile(32, 64, 4, 3), Tile(64, 64, 8, 2), Tile(32, 32, 8, 2), Tile(16, 16, 4, 1)),
    "block_scores": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 32, 4, 2), Tile(32, 16, 4, 2)),
    "pick_blocks": (Tile(32, 32, 1, 1),) * 4,
    "best_blocks": (Tile(64, 32, 4, 3), Tile(64, 32, 4, 3), Tile(32, 32, 4, 2), Tile(16, 16, 4, 2)),
    # A gather spends stages on its indices, so these two need five for two buffers of rows.
    "far_forward": (Tile(64, 64, 4, 5), Tile(64, 64, 4, 5), Tile(32, 32, 4, 2), Tile(16, 16, 4, 2)),
    "far_backward": (Tile(32, 64, 4, 5), Tile(32, 64, 8, 3), Tile(16, 32, 8, 2), Tile(16, 16, 4, 1)),
    "nsa_decode": (Tile(1024, 128, 8, 3), Tile(1024, 64, 8, 3), Tile(1024, 32, 8, 2), Tile(1024, 16, 8, 2)),
}
# For 16-bit inputs on Hopper, which has more shared memory, and whose fastest products need 64 rows.
HOPPER = {
    "band_forward": (Tile(128, 64, 4, 3), Tile(128, 64, 8, 3)),
    "band_query_gradient": (Tile(64, 64, 4, 3), Tile(128, 64, 8, 3)),
    "band_key_gradients": (Tile(64, 64, 4, 3), Tile(32, 128, 8, 3)),
    "far_backward": (Tile(64, 64, 4, 5), Tile(64, 64, 8, 3)),
}

# What the benchmark's `tune=` tries.
CANDIDATES = {
    kernel: [Tile(*tile) for tile in candidates]
    for kernel, candidates in {
        "band_forward": [(64, 64, 4, 3), (64, 128, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 3)],
        "band_query_gradient": [(64, 64, 4, 2), (64, 64, 4, 3), (128, 32, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2)],
        "band_key_gradients": [(32, 64, 4, 3), (64, 64, 4, 2), (64, 64, 4, 3), (32, 128, 8, 3), (64, 128, 8, 3)],
        "block_scores": [(64, 64, 4, 3), (128, 32, 4, 3), (128, 64, 4, 3), (128, 64, 8, 3), (256, 64, 8, 3)],
        "pick_blocks": [(32, 16, 1, 1), (32, 32, 1, 1), (16, 64, 1, 1), (128, 16, 4, 1)],
        "far_forward": [(64, 64, 4, 3), (64, 64, 4, 5), (128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 5)],
        "far_backward": [(64, 64, 4, 3), (64, 64, 4, 5), (64, 64, 8, 3), (64, 64, 8, 5)],
        "band_splits": [(16, 64, 2, 3), (16, 64, 4, 3), (16, 128, 4, 2), (16, 128, 4, 3)],
        "nsa_decode": [(1024, 64, 4, 4), (1024, 128, 4, 3), (1024, 128, 8, 3), (1024, 256, 8, 3)],
    }.items()
}
DECODING = "band_splits", "nsa_decode"


def tile_for(kernel: str, shape: Shape, like: torch.Tensor) -> Tile:
    tuned = tuned_tiles(like.device).get(tuning_key(kernel, shape, like.dtype))
    return tuned or default_tile(kernel, shape, like.dtype, like.device)


def default_tile(kernel: str, shape: Shape, dtype: torch.dtype, device: torch.device) -> Tile:
    size = max(int(math.log2(padded(max(shape.D, shape.E)) * dtype.itemsize)) - 7, 0)
    if dtype == torch.float32:
        # IEEE products run without tensor cores and need far more registers.
        return DEFAULTS[kernel][max(size, 2)]
    special = HOPPER.get(kernel, ()) if generation(device) == 9 else ()
    return special[size] if size < len(special) else DEFAULTS[kernel][size]


@functools.cache
def generation(device: torch.device) -> int:
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 9


def tuning_key(kernel: str, shape: Shape, dtype: torch.dtype) -> str:
    return f"{kernel} {shape.G}/{shape.D}/{shape.E} {dtype} {shape.precision}"


def toolchain() -> list[str]:
    """Triton's version, and any assembler that the user has put in place of its own."""
    return [triton.__version__, *(path for name, path in os.environ.items() if name.startswith("TRITON_PTXAS"))]


@functools.cache
def source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


def tuned_file(device: torch.device) -> Path:
    """A tile that was right and fast for other kernels may be neither for these."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return cache_folder() / "tiles" / f"{card.replace('/', '-')}, triton {triton.__version__}, {source_digest()}.json"


@functools.cache
def tuned_tiles(device: torch.device) -> dict[str, Tile]:
    """What the benchmark's `tune=` found fastest on this kind of card."""
    file = tuned_file(device)
    return {key: Tile(*tile) for key, tile in json.loads(file.read_text()).items()} if file.exists() else {}


@contextmanager
def in_place_of_tuned(device: torch.device, tiles: dict[str, Tile]) -> Iterator[None]:
    """Launches take these tiles, and the defaults where there are none."""
    active = tuned_tiles(device)
    saved = dict(active)
    active.clear()
    active.update(tiles)
    try:
        yield
    finally:
        active.clear()
        active.update(saved)
