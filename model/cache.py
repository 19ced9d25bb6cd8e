"""The KV cache. It belongs to the caller, and attentions reach it through three kinds of buffer.

All rows write at one column. A shorter prompt is padded on the left, and its blocks count from its own start.
"""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.ops import Band, Layout

# Takes blocks of rows, `[B, blocks, block, ...]`, and the position of each block's first token, `[B, blocks]`.
Summarise = Callable[[Tensor, Tensor], Tensor]


class Buffers:
    """What one layer remembers. This base remembers nothing, so a pass without a cache runs the same code."""

    def all(self, name: str, rows: Tensor) -> Tensor:
        """Every row so far, perhaps followed by spare columns."""
        return rows

    def recent(self, name: str, rows: Tensor, keep: int) -> Tensor:
        """The new rows, after up to `keep` earlier ones."""
        return rows

    def pooled(self, name: str, rows: Tensor, positions: Tensor, band: Band, summarise: Summarise) -> Tensor:
        """A summary of every complete block so far, in the columns where `band` looks for them."""
        slots = torch.arange(band.key_count(rows.shape[1]), device=rows.device)
        return _summarise_blocks(rows, positions, slots * band.stride, band, summarise)[0]


def _summarise_blocks(
    rows: Tensor, positions: Tensor, cells: Tensor, band: Band, summarise: Summarise
) -> tuple[Tensor, Tensor]:
    """Summarise the block that begins within `stride` columns from each of `cells`. Also returns where it begins.

    A block that its document does not complete gets a summary too, which no query can see.
    """
    last = rows.shape[1] - 1
    probes = cells + (band.stride - 1)  # whichever block begins in a cell covers the cell's last column
    probed = positions[:, probes.clamp(0, last)]
    into_block = probed % band.stride
    begins = probes - into_block
    columns = (begins[..., None] + torch.arange(band.block, device=rows.device)).clamp(0, last)
    columns += torch.arange(len(rows), device=rows.device)[:, None, None] * rows.shape[1]
    blocks = rows.flatten(0, 1).index_select(0, columns.flatten()).view(*columns.shape, *rows.shape[2:])
    return summarise(blocks, probed - into_block), begins


class Cache:
    """Pass one to successive calls of a model.

    With a `capacity`, every buffer keeps its shape and address and no step waits for the device, as a CUDA graph
    needs. Without one, buffers double when they fill.
    """

    def __init__(self, layers: int, capacity: int | None = None) -> None:
        if capacity is not None and capacity < 1:
            raise UserError(f"capacity={capacity} must be at least 1")
        self.capacity = capacity
        self.layers = [_LayerCache(self) for _ in range(layers)]
        self.length = 0  # columns written, padding included
        self.column = torch.empty(0)  # the same, on the device
        self.lengths = torch.empty(0)  # [B, 1]: tokens in the last document of each row
        self.plain = True  # every row is one document, and `length` is up to date

    def layout(self, ids: Tensor, boundaries: Tensor | None) -> Layout:
        """Where the next tokens go."""
        batch, tokens = ids.shape[:2]
        if self.capacity is not None and self.length + tokens > self.capacity:
            raise UserError(f"{self.length + tokens} tokens do not fit a cache of capacity={self.capacity}")
        if not self.length:
            self.column, self.lengths = (ids.new_zeros(shape, dtype=torch.long) for shape in ((), (batch, 1)))
        if batch != len(self.lengths):
            raise UserError(f"this cache holds {len(self.lengths)} rows, not {batch}: use a new cache for a new batch")
        # A step that a graph may replay must not read the length on the host. A prefill may, and is faster for it.
        self.plain &= boundaries is None and (self.capacity is None or not self.length)
        if self.plain:
            return Layout.plain(batch, tokens, self.length + tokens, ids.device)
        boundaries = ids.new_zeros(batch, tokens, dtype=torch.bool) if boundaries is None else boundaries
        return Layout.packed(boundaries, self.column, self.lengths)

    def advance(self, layout: Layout) -> None:
        self.length += layout.positions.shape[1]
        self.column += layout.positions.shape[1]
        self.lengths.copy_(layout.positions[:, -1:] + 1)

    def reorder(self, rows: Tensor) -> None:
        """Keep these rows, in this order. They may repeat, as beams do."""

        def pick(x: Tensor) -> Tensor:
            return x.copy_(x[rows]) if len(rows) == len(x) else x[rows]

        self.lengths = pick(self.lengths)
        for layer in self.layers:
            layer.tensors = {name: pick(x) for name, x in layer.tensors.items()}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for layer in self.layers for x in layer.tensors.values())


class _LayerCache(Buffers):
    def __init__(self, cache: Cache) -> None:
        # A strong reference would make a cycle, and gigabytes would wait for the garbage collector.
        self.cache: Cache = weakref.proxy(cache)
        self.tensors: dict[str, Tensor] = {}

    def all(self, name: str, rows: Tensor) -> Tensor:
        buffer = self._reserve(name, rows, self.cache.capacity or self.cache.length + rows.shape[1])
        return buffer.index_copy_(1, self.cache.column + torch.arange(rows.shape[1], device=rows.device), rows)

    def recent(self, name: str, rows: Tensor, keep: int) -> Tensor:
        kept = self._reserve(name, rows, min(keep, self.cache.capacity or 0))
        joined = torch.cat([kept, rows], 1)
        if self.cache.capacity or kept.shape[1] == keep:
            kept.copy_(joined[:, rows.shape[1] :])
        else:
            self.tensors[name] = joined[:, max(joined.shape[1] - keep, 0) :].clone()
        return joined

    def pooled(self, name: str, rows: Tensor, positions: Tensor, band: Band, summarise: Summarise) -> Tensor:
        tokens = rows.shape[1]
        block, stride = band[:2]
        rows = self.recent(f"{name}.tail", rows, block - 1)
        positions = self.recent(f"{name}.positions", positions, block - 1)
        length = self.cache.length
        if self.cache.plain and length and band.key_count(length) == band.key_count(length + tokens):
            return self.tensors[name]  # no block ends here
        # Every slot whose block may end among the new rows, wherever each row's document starts.
        count = (tokens + stride - 2) // stride + 1
        slots = ((self.cache.column - (block - 1)) // stride).clamp(min=0) + torch.arange(count, device=rows.device)
        cells = slots * stride - (self.cache.column - (rows.shape[1] - tokens))
        summaries, begins = _summarise_blocks(rows, positions, cells, band, summarise)
        buffer = self._reserve(name, summaries, (self.cache.capacity or length + tokens) // stride + 2)
        finished_earlier = (begins < 0).view(*begins.shape, *[1] * (summaries.ndim - 2))
        return buffer.index_copy_(1, slots, torch.where(finished_earlier, buffer[:, slots], summaries))

    def _reserve(self, name: str, like: Tensor, columns: int) -> Tensor:
        old = self.tensors.get(name)
        if old is None or old.shape[1] < columns:
            size = columns if old is None else max(columns, 2 * old.shape[1])
            self.tensors[name] = like.new_zeros(len(like), size, *like.shape[2:])
            if old is not None:
                self.tensors[name][:, : old.shape[1]] = old
        return self.tensors[name]
