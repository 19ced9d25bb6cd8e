"""How the PyTorch path cuts its work into pieces that stay in a processor's cache."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
TILE_SCORES = 1 << 18  # scores held at once
TILE_KEYS = 512
TILE_ROWS = 64  # fewer make a slow product
CHUNK_ROWS = 1 << 19  # picks that are sorted together
RUN_ROWS = 128


def scale(like: Tensor) -> int:
    """On a GPU, a launch costs more than a cache miss. On a CPU, each thread has a cache."""
    return 32 if like.is_cuda else min(torch.get_num_threads(), 32)


def widen(x: Tensor) -> Tensor:
    return x if x.element_size() >= 4 else x.float()


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switching it off takes as long as several small ops, even where it is off."""
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


class Tiles(NamedTuple):
    """Tiles of one shape. Each sets some groups of query heads against one run of keys."""

    groups: Tensor  # [tiles, height]: indices into the flattened [B, T, pickers]
    padding: Tensor | None  # the same shape: true where a tile has too few groups
    first_keys: Tensor  # [tiles, 1]: indices into the flattened [B, S, KH]
    width: int
    visible: Tensor | None = None  # [2, tiles / pickers, height]: each token's first and stop, within its tile


def _first_keys(rows: Tensor, columns: Tensor, key_shape: torch.Size, pickers: int) -> Tensor:
    """`rows` and `columns` end in an axis for the pickers."""
    _, key_count, kv_heads = key_shape
    return (rows * key_count + columns) * kv_heads + torch.arange(pickers, device=rows.device) // (pickers // kv_heads)


def band_tiles(
    first: Tensor, stop: Tensor, stride: int, key_shape: torch.Size, pickers: int, group_size: int
) -> Iterator[Tiles]:
    """Consecutive tokens share a tile. `first` and `stop` are `[B, T]`, and `key_shape` is `[B, S, KH]`."""
    tokens = first.shape[1]
    key_count = key_shape[1]
    # A tall tile is more of it masked, and a short one gathers its keys more often.
    height = max(math.sqrt(16 * stride * float((stop - first).float().mean()) / group_size), TILE_ROWS / group_size, 1)
    height = min(1 << round(math.log2(height)), tokens)
    begins = torch.arange(0, tokens, height, device=first.device)
    spans = torch.stack([first[:, begins], stop[:, (begins + height - 1).clamp(max=tokens - 1)]], 2).clamp(0, key_count)
    alike = defaultdict(list)
    for row, row_spans in enumerate(spans.tolist()):
        for index, (low, high) in enumerate(row_spans):
            count = -((low - high) // TILE_KEYS)
            width = min(-((low - high) // (8 * count)) * 8, key_count) if count > 0 else 1
            for begin in range(low, high, width):
                alike[width].append((row, index * height, begin))
    ends = torch.stack([first, stop])
    for width, places in alike.items():
        step = max(scale(first) * TILE_SCORES // (pickers * height * group_size * width), 1)
        for some in first.new_tensor(places).split(step):
            rows, begin, low = some.T[..., None]
            inside = begin + torch.arange(height, device=first.device)
            clamped = inside.clamp(max=tokens - 1)
            column = low.clamp(max=key_count - width)  # the last keys' tile moves left, and hides what it repeats
            visible = ends[:, rows, clamped].clamp_(min=low).sub_(column).clamp_(max=width)
            if padded := bool(tokens % height):
                visible *= inside < tokens
            groups = (rows * tokens + clamped)[:, None] * pickers + torch.arange(pickers, device=first.device)[:, None]
            whole = not padded and int((visible[1] - visible[0]).min()) == width
            keys = _first_keys(rows, column, key_shape, pickers).view(-1, 1)
            yield Tiles(groups.flatten(0, 1), None, keys, width, None if whole else visible)


def far_tiles(far: Tensor, key_shape: torch.Size, block: int, group_size: int) -> Iterator[Tiles]:
    """Groups that picked the same block share a tile. `far`, `[B, T, pickers, n]`, holds first columns, or -1."""
    batch, tokens, pickers, count = far.shape
    arange = lambda n: torch.arange(n, device=far.device)  # noqa: E731
    first_keys = _first_keys(arange(batch)[:, None, None, None], far.mT, key_shape, pickers).mT
    first_keys = first_keys.masked_fill_(far < 0, -1).flatten(0, 2)
    height = min(max(min(RUN_ROWS, 4 * block) // group_size, 1), tokens)
    chunk = max(scale(far) * CHUNK_ROWS // (count * group_size), 1)
    step = max(scale(far) * TILE_SCORES // (height * group_size * max(block, 64)), 1)
    for begin in range(0, len(first_keys), chunk):
        picks = first_keys[begin : begin + chunk].flatten()
        live = (picks >= 0).nonzero()[:, 0]
        if not len(live):
            continue
        picked, order = picks[live].sort(stable=True)
        owners, owner_of, sizes = picked.unique_consecutive(return_inverse=True, return_counts=True)
        tile_counts = (sizes + height - 1) // height
        gaps = tile_counts * height - sizes
        slots = arange(len(picked)) + (gaps.cumsum(0) - gaps)[owner_of]
        owners = owners.repeat_interleave(tile_counts)[:, None]
        groups = owners.new_full((len(owners) * height,), -1).index_copy_(0, slots, begin + live[order] // count)
        groups = groups.view(-1, height)
        for parts in zip(groups.clamp(min=0).split(step), (groups < 0).split(step), owners.split(step), strict=True):
            yield Tiles(*parts, block)
