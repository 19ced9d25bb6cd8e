"""The attention ops. Tensors are `[batch, time, heads, dim]`.

Without a `layout`, each row is one document and the queries are its last tokens. With one, the keys may have
spare columns at the end, as a cache's do, unless they are a window's. Unseen keys and values must be finite.
"""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.errors import UserError
from skimlm.model.ops import reference
from skimlm.model.ops.backend import Backend, checked_backend, resolve_backend
from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks, Ranking, Rule

__all__ = [
    "Backend",
    "Band",
    "Blocks",
    "Layout",
    "band_attention",
    "best_blocks",
    "block_attention",
    "dense_attention",
    "nsa_attention",
    "select_blocks",
]

# A `TorchFunctionMode` then sees an op as one call, which is how the benchmark takes it out of a layer.
_visible_to_modes = torch.overrides.wrap_torch_function(lambda q, *_, **__: (q,))


@_visible_to_modes
def dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, layout: Layout | None = None, backend: Backend = "auto"
) -> Tensor:
    """Causal attention: SDPA for whole documents, and the band op elsewhere."""
    _check_heads(q, k, v)
    resolve_backend(backend, q.device)
    length = k.shape[1] if layout is None else layout.plain_length
    if length != q.shape[1]:
        return band_attention(q, k, v, Band(), layout=layout, backend=backend)
    q, k, v = (x.transpose(1, 2) for x in (q, k[:, :length], v[:, :length]))
    if q.is_cuda and (q.element_size() > 2 or torch.cuda.get_device_capability(q.device) < (8, 0)):
        # SDPA would fall back to a T×T tensor for grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


@_visible_to_modes
def band_attention(
    q: Tensor, k: Tensor, v: Tensor, band: Band, *, layout: Layout | None = None, backend: Backend = "auto"
) -> Tensor:
    """Attention over the run of keys that `band` gives each query. A query that sees none gets 0."""
    _check_heads(q, k, v)
    layout = _layout_or_plain(layout, q, max(k.shape[1], q.shape[1]) if band.block == 1 else q.shape[1])
    _check_key_count("k", k, band, layout)
    return _path(backend, q, v, band).band_attention(q, _not_empty(k), _not_empty(v), band, layout)


@_visible_to_modes
def block_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    blocks: Tensor,
    block_size: int,
    *,
    layout: Layout | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """One softmax over a query's own block up to itself, and over each earlier block that it lists.

    `blocks` is `[B, T, KH, n]`, or `[B, T, H, n]` if each head picks for itself. They count from the start of the
    query's document. An entry that is -1, the query's own block or a later one is ignored.
    """
    _check_heads(q, k, v)
    _check_size("block_size", block_size)
    if blocks.ndim != 4 or blocks.shape[:2] != q.shape[:2] or blocks.shape[2] not in (q.shape[2], k.shape[2]):
        raise UserError(
            f"blocks must be [B, T, KH, n] or [B, T, H, n], not {tuple(blocks.shape)}, "
            f"where q is {tuple(q.shape)} and KH is {k.shape[2]}"
        )
    if blocks.is_floating_point() or blocks.dtype == torch.bool or blocks.device != q.device:
        raise UserError(f"blocks must be integers on {q.device}, not {blocks.dtype} on {blocks.device}")
    layout = _layout_or_plain(layout, q, max(k.shape[1], q.shape[1]))
    _check_key_count("k", k, Band(), layout)
    picks = Picks(block_size, slots=blocks.shape[3], pickers=blocks.shape[2])
    if not picks.slots:
        return band_attention(q, k, v, picks.near, layout=layout, backend=backend)
    path = _path(backend, q, v, picks.near, picks)
    return path.block_attention(q, k, v, picks.columns(blocks, layout), block_size, layout)


@_visible_to_modes
def best_blocks(
    q: Tensor,
    k: Tensor,
    block_size: int,
    count: int,
    *,
    pooled: bool = False,
    layout: Layout | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Each head's `count` best earlier blocks, `[B, T, H, count]`, in no order, and -1 where there are too few.

    A block's score is the query's highest product with its keys: one for each token, or if `pooled` one for the block.
    Ties go to the lower block. There is no gradient, and the scores never exist all at once.
    """
    _check_heads(q, k, k)
    _check_size("block_size", block_size)
    _check_size("count", count)
    ranking = Ranking(block_size, count, block_size if pooled else 1)
    layout = _layout_or_plain(layout, q, q.shape[1] if pooled else max(k.shape[1], q.shape[1]))
    _check_key_count("k", k, ranking.band, layout)
    path = _path(backend, q, k, ranking.band, ranking)
    return path.best_blocks(q.detach(), _not_empty(k).detach(), ranking, layout)


@_visible_to_modes
def nsa_attention(
    q: Tensor,
    k_cmp: Tensor,
    v_cmp: Tensor,
    k_slc: Tensor,
    v_slc: Tensor,
    k_win: Tensor,
    v_win: Tensor,
    gates: Tensor,
    *,
    compress_block: int,
    compress_stride: int,
    select_block: int,
    select_count: int,
    window: int,
    backend: Backend = "auto",
    layout: Layout | None = None,
) -> Tensor:
    """Native Sparse Attention: the gated sum of the compressed, selected and window branches.

    The compressed keys are already rotated, and `gates`, `[B, T, H, 3]`, have been through the sigmoid.
    """
    blocks = Blocks(compress_block, compress_stride, select_block, select_count)
    blocks.check()
    _check_size("window", window)
    if gates.shape != (*q.shape[:3], 3):
        raise UserError(f"gates must have the shape {(*q.shape[:3], 3)}, not {tuple(gates.shape)}")
    layout = _layout_or_plain(layout, q, max(k_slc.shape[1], q.shape[1]))
    branches = ("k_cmp", k_cmp, v_cmp, blocks.compressed), ("k_slc", k_slc, v_slc, Band())
    for name, k, v, band in (*branches, ("k_win", k_win, v_win, Band.window(window))):
        _check_heads(q, k, v)
        _check_key_count(name, k, band, layout)
        if v.shape[2:] != v_slc.shape[2:]:
            raise UserError(f"the branches' values differ in heads or size: {tuple(v.shape)} and {tuple(v_slc.shape)}")
    kv = NsaKeys(_not_empty(k_cmp), _not_empty(v_cmp), k_slc, v_slc, k_win, v_win)
    return _path(backend, q, v_slc, Band.window(window), blocks).nsa_attention(q, kv, gates, blocks, window, layout)


def select_blocks(
    q: Tensor, k_cmp: Tensor, blocks: Blocks, *, layout: Layout | None = None, backend: Backend = "auto"
) -> Tensor:
    """The blocks that `nsa_attention` reads, `[B, T, KH, select_count]`: in rising order, then -1 where unused."""
    blocks.check()
    _check_heads(q, k_cmp, k_cmp)
    layout = _layout_or_plain(layout, q, q.shape[1])
    _check_key_count("k_cmp", k_cmp, blocks.compressed, layout)
    path = _path(backend, q, k_cmp, Band.window(blocks.select_block), blocks)  # picks depend on no window
    far = path.far_blocks(q, _not_empty(k_cmp), blocks, layout).sort().values
    own = (layout.positions // blocks.select_block)[..., None, None].expand(*far.shape[:3], 1)
    every = torch.arange(blocks.select_count, device=q.device)
    return torch.where(far[..., :1] < 0, torch.where(every <= own, every, -1), torch.cat([far, own - 1, own], -1))


def _path(backend: Backend, q: Tensor, v: Tensor, band: Band, rule: Rule | None = None) -> ModuleType:
    if checked_backend(backend, q, v, band, rule) == "reference":
        return reference
    from skimlm.model.ops.kernels import fused

    return fused


def _not_empty(x: Tensor) -> Tensor:
    """Inputs shorter than a block have no pooled key. An unseen one keeps their gradients flowing, as zeros."""
    return x if x.shape[1] else F.pad(x, (0, 0, 0, 0, 0, 1))


def _layout_or_plain(layout: Layout | None, q: Tensor, length: int) -> Layout:
    if layout is None:
        return Layout.plain(len(q), q.shape[1], length, q.device)
    if layout.positions.shape != q.shape[:2]:
        raise UserError(f"the layout covers {tuple(layout.positions.shape)} tokens, but q has {tuple(q.shape[:2])}")
    return layout


def _check_size(name: str, size: int) -> None:
    if size < 1:
        raise UserError(f"{name}={size} must be at least 1")


def _check_heads(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise UserError(f"q, k and v must be [B, T, H, D], [B, S, KH, D] and [B, S, KH, E], not {shapes}")
    if not q.numel():
        raise UserError(f"q is empty, with the shape {tuple(q.shape)}: pass at least one token")
    if q.shape[2] % k.shape[2]:
        raise UserError(f"{q.shape[2]} query heads cannot be shared evenly among {k.shape[2]} KV heads")
    if not (q.dtype == k.dtype == v.dtype and q.device == k.device == v.device):
        kinds = ", ".join(f"{x.dtype} on {x.device}" for x in (q, k, v))
        raise UserError(f"q, k and v must share one dtype and device, not {kinds}")


def _check_key_count(name: str, k: Tensor, band: Band, layout: Layout) -> None:
    queries = layout.positions.shape[1]
    needed = band.key_count(layout.plain_length or queries)
    if band.trailing:
        needed = min(needed, queries + band.units - 1)
    if k.shape[1] < needed:
        raise UserError(f"{name} has {k.shape[1]} keys, but these queries need {needed}")
