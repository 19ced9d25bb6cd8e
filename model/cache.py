"""The KV cache. It belongs to the caller, and attentions reach it through three kinds of buffer.

All rows write at one column. A shorter prompt is padded on the left, and its blocks count from its own start.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.ops import Band, Layout

# Takes blocks of rows, `[B, blocks, block, ...]`, and the position of each block's first token, `[B, blocks]`.
Summarise = Callable[[Tensor, Tensor], Tensor]
Value = TypeVar("Value")

SPARE_ROWS = 32  # after a window, so that it is copied only once in this many steps


class Buffers:
    """What one layer remembers. This base remembers nothing, so a pass without a cache runs the same code."""

    joins = False  # keep a copy of several projections' weights as one matrix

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

    def constant(self, name: str, make: Callable[[], Value]) -> Value:
        """Something that depends on the weights alone. A cache makes it once, and not in every step."""
        return make()


def _summarise_blocks(
    rows: Tensor, positions: Tensor, cells: Tensor, band: Band, summarise: Summarise
) -> tuple[Tensor, Tensor]:
    """Summarise the block that begins within `stride` columns from each of `cells`. Also returns where it begins.

    A block that its document does not complete gets a summary too, which no query can see.
    """
    last = rows.shape[1] - 1
    probes = cells + (band.stride - 1)  # whichever block begins in a cell covers the cell's last column
    probed = positions[:, probes.clamp(0, last)].clamp(min=0)
    into_block = probed % band.stride
    begins = probes - into_block
    columns = (begins[..., None] + torch.arange(band.block, device=rows.device)).clamp(0, last)
    columns += torch.arange(len(rows), device=rows.device)[:, None, None] * rows.shape[1]
    # A head's rows come together in memory, where a product can take its whole block as one vector.
    heads = math.prod(rows.shape[2:-1])
    index = columns[:, :, None] * heads + torch.arange(heads, device=rows.device)[:, None]
    vectors = rows.reshape(len(rows) * rows.shape[1] * heads, -1)
    blocks = vectors.index_select(0, index.flatten()).view(*index.shape, vectors.shape[1]).transpose(2, 3)
    return summarise(blocks.reshape(*columns.shape, *rows.shape[2:]), probed - into_block), begins


@dataclass
class Cursor:
    """Where a cache writes next. Its layers share this and not the cache, as a cycle would keep gigabytes alive."""

    capacity: int | None
    fixed: bool  # a compiled step reads no number here, or it would compile again for each
    length: int = 0  # columns written, padding included
    columns: Tensor = field(default_factory=Tensor)  # of the tokens in hand
    pooling: bool = True  # false if no block ends among them
    pooled_bands: set[Band] = field(default_factory=set)


class Cache:
    """Pass one to successive calls of a model.

    With a `capacity`, every buffer keeps its shape and address and no step waits for the device, as a CUDA graph
    needs. Without one, buffers double when they fill.
    """

    def __init__(self, layers: int, capacity: int | None = None, joins: bool = False) -> None:
        if capacity is not None and capacity < 1:
            raise UserError(f"capacity={capacity} must be at least 1")
        self.cursor = Cursor(capacity, fixed=capacity is not None)
        self.layers = [_LayerCache(self.cursor, joins) for _ in range(layers)]
        self.column = torch.empty(0)  # `length`, on the device
        self.lengths = torch.empty(0)  # [B, 1]: tokens in the last document of each row
        self.plain = True  # every row is one document, and `length` is up to date
        self.run: Callable[..., Any] = operator.call  # runs a layer; a compiled step swaps it
        self._starts: set[int] | None = {0}  # of the rows' last documents, if the host knows them

    @property
    def length(self) -> int:
        return self.cursor.length

    def ends_block(self, tokens: int = 1) -> bool:
        """Whether so many more tokens complete a block in any row. After `boundaries`, it waits for the device once."""
        if self._starts is None:
            self._starts = set((self.column - self.lengths).flatten().tolist())
        return any(
            band.key_count(self.length - start + tokens) > band.key_count(self.length - start)
            for band in self.cursor.pooled_bands
            for start in self._starts
        )

    def layout(self, ids: Tensor, boundaries: Tensor | None) -> Layout:
        """Where the next tokens go."""
        batch, tokens = ids.shape[:2]
        cursor = self.cursor
        if cursor.capacity is not None and self.length + tokens > cursor.capacity:
            raise UserError(f"{self.length + tokens} tokens do not fit a cache of capacity={cursor.capacity}")
        if not self.length:
            self.column, self.lengths = (ids.new_zeros(shape, dtype=torch.long) for shape in ((), (batch, 1)))
        if batch != len(self.lengths):
            raise UserError(f"this cache holds {len(self.lengths)} rows, not {batch}: use a new cache for a new batch")
        steps = torch.arange(tokens, device=ids.device)
        cursor.columns = self.column + steps
        # A step that a graph may replay must not read the length on the host. A prefill may, and is faster for it.
        self.plain &= boundaries is None and not (cursor.fixed and self.length)
        if not cursor.fixed:
            cursor.pooling = boundaries is not None or not self.length or self.ends_block(tokens)
        if boundaries is not None:
            self._starts = None
            return Layout.packed(boundaries, self.column, self.lengths)
        starts = (self.column - self.lengths).expand(-1, tokens)
        return Layout(self.lengths + steps, starts, self.length + tokens if self.plain else None)

    def advance(self, layout: Layout) -> None:
        self.cursor.length += layout.positions.shape[1]
        self.cursor.pooling = True
        self.column += layout.positions.shape[1]
        torch.add(layout.positions[:, -1:], 1, out=self.lengths)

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
    def __init__(self, cursor: Cursor, joins: bool) -> None:
        self.cursor = cursor
        self.joins = joins
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, Any] = {}
        self._ends: dict[str, int] = {}  # of the rows in each window's buffer

    def all(self, name: str, rows: Tensor) -> Tensor:
        return self._reserve(name, rows, rows.shape[1], lambda length: length).index_copy_(1, self.cursor.columns, rows)

    def recent(self, name: str, rows: Tensor, keep: int) -> Tensor:
        if not keep:
            return rows
        return self._through_ring(name, rows, keep) if self.cursor.fixed else self._slide(name, rows, keep)

    def pooled(self, name: str, rows: Tensor, positions: Tensor, band: Band, summarise: Summarise) -> Tensor:
        tokens = rows.shape[1]
        block, stride = band[:2]
        rows = self.recent(f"{name}.tail", rows, block - 1)
        if not self.cursor.pooling:
            return self.tensors[name]
        if name not in self.tensors:
            self.cursor.pooled_bands.add(band)
        # Earlier documents get negative positions, and wrong summaries that no query can see any more.
        earlier = rows.shape[1] - tokens
        positions = torch.cat([positions[:, :1] + torch.arange(-earlier, 0, device=rows.device), positions], 1)
        # Every slot whose block may end among the new rows, wherever each row's document starts.
        count = (tokens + stride - 2) // stride + 1
        column = self.cursor.columns[0]
        slots = ((column - (block - 1)) // stride).clamp(min=0) + torch.arange(count, device=rows.device)
        summaries, begins = _summarise_blocks(rows, positions, slots * stride - (column - earlier), band, summarise)
        buffer = self._reserve(name, summaries, tokens, lambda length: length // stride + 2)
        finished_earlier = (begins < 0).view(*begins.shape, *[1] * (summaries.ndim - 2))
        return buffer.index_copy_(1, slots, torch.where(finished_earlier, buffer[:, slots], summaries))

    def constant(self, name: str, make: Callable[[], Value]) -> Value:
        if torch.is_grad_enabled():
            return make()
        if name not in self.constants:
            self.constants[name] = make()
        return self.constants[name]

    def _through_ring(self, name: str, rows: Tensor, keep: int) -> Tensor:
        """A column's row lies at its remainder, so a step writes one row and moves none."""
        ring = self._reserve(name, rows, 0, lambda length: min(keep + 1, length))
        size = ring.shape[1]
        columns = self.cursor.columns
        order = (columns[0] + torch.arange(1, size + 1, device=rows.device)) % size
        if rows.shape[1] == 1:  # writing first spares the compiler a copy of the ring
            return ring.index_copy_(1, order[-1:], rows).index_select(1, order)
        joined = torch.cat([ring.index_select(1, order[:-1]), rows], 1)
        ring.index_copy_(1, columns[-size:] % size, rows[:, -size:])
        return joined

    def _slide(self, name: str, rows: Tensor, keep: int) -> Tensor:
        buffer = self.tensors.get(name, rows[:, :0])
        end = self._ends.get(name, 0)
        first = max(end - keep, 0)
        stop = end + rows.shape[1]
        if stop <= buffer.shape[1]:
            buffer[:, end:stop] = rows
            self._ends[name] = stop
            return buffer[:, first:stop]
        joined = torch.cat([buffer[:, first:end], rows], 1)
        self.tensors[name] = torch.cat([joined[:, -keep:], rows.new_zeros(len(rows), SPARE_ROWS, *rows.shape[2:])], 1)
        self._ends[name] = min(keep, joined.shape[1])
        return joined

    def _reserve(self, name: str, like: Tensor, tokens: int, columns_for: Callable[[int], int]) -> Tensor:
        """A buffer with room for `tokens` more."""
        old = self.tensors.get(name)
        if old is not None and self.cursor.fixed:
            return old
        columns = columns_for(self.cursor.capacity or self.cursor.length + tokens)
        if old is None or old.shape[1] < columns:
            size = columns if old is None else max(columns, 2 * old.shape[1])
            self.tensors[name] = like.new_zeros(len(like), size, *like.shape[2:])
            if old is not None:
                self.tensors[name][:, : old.shape[1]] = old
        return self.tensors[name]
