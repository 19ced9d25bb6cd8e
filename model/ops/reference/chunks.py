"""How the PyTorch path cuts its work into pieces that stay in a processor's cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

LOG2E = math.log2(math.e)
TILE_SCORES = 1 << 19  # scores held at once
TILE_KEYS = 1024
CHUNK_ROWS = 1 << 18  # partial results of far blocks held at once
RUN_ROWS = 128


def scale(like: Tensor) -> int:
    """On a GPU, a launch costs more than a cache miss."""
    return 16 if like.is_cuda else 1


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def hide(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """A bias for scores. Adding it is much faster than a broadcast `masked_fill`."""
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


def band_tiles(first: Tensor, stop: Tensor, q: Tensor) -> Iterator[tuple[slice, Iterator[tuple[slice, Tensor | None]]]]:
    """Spans of queries, each with the spans of keys that it sees and their bias, `[B, 1, tokens, 1, keys]`."""
    lowest_first, highest_first = (x.tolist() for x in first.aminmax(dim=0))
    lowest_stop, highest_stop = (x.tolist() for x in stop.aminmax(dim=0))
    width = min(max(b - a for a, b in zip(lowest_first, highest_stop, strict=True)) + 1, TILE_KEYS)
    # A tile much taller than the band is wide would be mostly masked.
    height = max(min(scale(q) * TILE_SCORES // (len(q) * q.shape[2] * q.shape[3] * width), scale(q) * width // 4), 32)

    def key_spans(begin: int, end: int) -> Iterator[tuple[slice, Tensor | None]]:
        step = TILE_KEYS * height // (end - begin)
        for low in range(lowest_first[begin], highest_stop[end - 1], step):
            high = min(low + step, highest_stop[end - 1])
            bias = None
            if low < highest_first[end - 1] or high > lowest_stop[begin]:
                columns = torch.arange(low, high, device=q.device)
                hidden = (columns < first[:, begin:end, None]) | (columns >= stop[:, begin:end, None])
                bias = hide(hidden, q.dtype)[:, None, :, None]
            yield slice(low, high), bias

    for begin in range(0, first.shape[1], height):
        end = min(begin + height, first.shape[1])
        yield slice(begin, end), key_spans(begin, end)


class Runs(NamedTuple):
    """Runs of equal length. The groups of query heads in a run all picked the same block."""

    groups: Tensor  # [runs, length]: indices into the chunk's groups
    padding: Tensor  # [runs, length]: true where a block had too few groups to fill its last run
    first_keys: Tensor  # [runs, 1]: indices into the flattened [B, S, KH] keys
    key_offsets: Tensor  # [block]

    @property
    def keys(self) -> Tensor:
        return self.first_keys + self.key_offsets


def far_chunks(far: Tensor, key_shape: torch.Size, block: int, group_size: int) -> Iterator[tuple[slice, list[Runs]]]:
    """Chunks of the flattened `[B, T, pickers]` groups, each with its picks sorted by block and cut into steps.

    `far`, `[B, T, pickers, n]`, holds the first column of each picked block, or -1. `key_shape` is `[S, KH]`.
    """
    batch, tokens, pickers, count = far.shape
    key_count, kv_heads = key_shape
    arange = lambda n: torch.arange(n, device=far.device)  # noqa: E731
    heads = arange(pickers)[:, None] // (pickers // kv_heads)
    first_keys = (arange(batch)[:, None, None, None] * key_count + far) * kv_heads + heads
    first_keys = first_keys.masked_fill_(far < 0, -1).flatten(0, 2)
    length = min(max(min(RUN_ROWS, 4 * block) // group_size, 1), tokens)
    chunk = max(scale(far) * CHUNK_ROWS // (count * group_size), 1)
    step = max(scale(far) * TILE_SCORES // (length * group_size * max(block, 64)), 1)
    for begin in range(0, len(first_keys), chunk):
        picks = first_keys[begin : begin + chunk].flatten()
        live = (picks >= 0).nonzero()[:, 0]
        if not len(live):
            continue
        picked, order = picks[live].sort(stable=True)
        owners, owner_of, sizes = picked.unique_consecutive(return_inverse=True, return_counts=True)
        run_counts = (sizes + length - 1) // length
        gaps = run_counts * length - sizes
        slots = arange(len(picked)) + (gaps.cumsum(0) - gaps)[owner_of]
        owners = owners.repeat_interleave(run_counts)[:, None]
        groups = owners.new_full((len(owners) * length,), -1).index_copy_(0, slots, live[order] // count)
        steps = zip(groups.view(-1, length).split(step), owners.split(step), strict=True)
        yield slice(begin, begin + chunk), [Runs(g.clamp(min=0), g < 0, o, arange(block) * kv_heads) for g, o in steps]
