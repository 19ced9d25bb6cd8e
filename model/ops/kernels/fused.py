"""The Triton path behind the ops. It is registered with `torch.library`, so `torch.compile` keeps one graph."""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from skimlm.errors import UserError
from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks, Ranking
from skimlm.model.ops.kernels import launch
from skimlm.model.ops.reference.chunks import needs_gradient

MAX_HEAD_SIZE = 256
MAX_GROUP = 128
MAX_LENGTH = 1 << 22


def band_attention(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    q, k, v = _checked(q, k, v)
    if _is_decoding(q, k, v):
        return _band_decode(q, k, v, *_places(layout), list(band))
    out, _ = _band(q, k, v, *_places(layout), list(band))
    return out


def block_attention(q: Tensor, k: Tensor, v: Tensor, far: Tensor, block_size: int, layout: Layout) -> Tensor:
    q, k, v = _checked(q, k, v)
    picks = [block_size, far.shape[3], far.shape[2]]
    if _is_decoding(q, k, v):
        return _block_decode(q, k, v, far.contiguous(), *_places(layout), picks)
    out, *_ = _block(q, k, v, far.contiguous(), *_places(layout), picks)
    return out


def best_blocks(q: Tensor, k: Tensor, ranking: Ranking, layout: Layout) -> Tensor:
    return _best_blocks(*_checked(q, k), *_places(layout), list(ranking))


def nsa_attention(q: Tensor, keys: NsaKeys, gates: Tensor, blocks: Blocks, window: int, layout: Layout) -> Tensor:
    q, *kv = _checked(q, *keys)
    if _is_decoding(q, *kv, gates):
        return _nsa_decode(q, kv, gates.contiguous(), *_places(layout), list(blocks), window)
    out, *_ = _nsa(q, kv, gates.contiguous(), *_places(layout), list(blocks), window)
    return out


@torch.no_grad()
def far_blocks(q: Tensor, k_cmp: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    q, k_cmp = _checked(q, k_cmp)
    layout = Layout(*_places(layout))
    key_count = (k_cmp.shape[1] + 1) * blocks.compress_stride + blocks.compress_block
    far = layout.positions.new_empty(*q.shape[:2], k_cmp.shape[2], blocks.far_count)
    with torch.cuda.device_of(q):
        lse = launch.band_forward(q, k_cmp, k_cmp, blocks.compressed, layout).lse
        for chunk in launch.chunks(q, k_cmp[:, :1].expand(-1, key_count, -1, -1), blocks.far_picks(k_cmp.shape[2])):
            here = Layout(layout.positions[chunk], layout.starts[chunk])
            owners = launch.pick_owners(q[chunk], k_cmp[chunk.rows], lse[chunk], blocks, here, key_count)
            far[chunk] = (owners % key_count - here.starts[..., None, None]) // blocks.select_block
    return far.masked_fill_(layout.positions[..., None, None] < blocks.sparse_from, -1)


def _checked(*tensors: Tensor) -> list[Tensor]:
    q = tensors[0]
    if q.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UserError(f"the Triton kernels take bfloat16, float16 and float32, not {q.dtype}: use backend=reference")
    for x in tensors:
        B, T, H, D = x.shape
        group = q.shape[2] // x.shape[2]
        if D > MAX_HEAD_SIZE or group > MAX_GROUP or T > MAX_LENGTH or B * T * H >= 1 << 30:
            raise UserError(
                f"the Triton kernels take head sizes up to {MAX_HEAD_SIZE}, groups up to {MAX_GROUP}, lengths up to "
                f"{MAX_LENGTH:,} and under 2^30 heads in all, not the shape {(B, T, H, D)}: use backend=reference"
            )
    return [x.contiguous() for x in tensors]


def _places(layout: Layout) -> tuple[Tensor, Tensor]:
    return layout.positions.contiguous(), layout.starts.contiguous()


def _is_decoding(*tensors: Tensor) -> bool:
    return tensors[0].shape[1] <= launch.DECODE_TOKENS and not needs_gradient(*tensors)


def _like_output(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[3])


def _like_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """A branch's output and log-sum-exp."""
    return _like_output(q, v), q.new_empty(q.shape[:3], dtype=torch.float32)


@custom_op("skimlm::band", mutates_args=())
def _band(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, starts: Tensor, band: list[int]) -> tuple[Tensor, Tensor]:
    with torch.cuda.device_of(q):
        branch = launch.band_forward(q, k, v, Band(*band), Layout(positions, starts))
    return branch.out, branch.lse


@custom_op("skimlm::band_backward", mutates_args=())
def _band_backward(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, starts: Tensor, out: Tensor, lse: Tensor, dout: Tensor,
    band: list[int],
) -> list[Tensor]:  # fmt: skip
    branch = launch.Branch(k, v, Band(*band), out, lse)
    layout = Layout(positions, starts)
    dq = torch.empty_like(q)
    with torch.cuda.device_of(q):
        statistics, _ = launch.band_query_gradient(q, branch, layout, dout, dq)
        return [dq, *launch.band_key_gradients(q, branch, layout, dout, statistics, q.dtype)]


@custom_op("skimlm::band_decode", mutates_args=())
def _band_decode(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, starts: Tensor, band: list[int]) -> Tensor:
    with torch.cuda.device_of(q):
        return launch.band_decode(q, k, v, Band(*band), Layout(positions, starts))


@custom_op("skimlm::block", mutates_args=())
def _block(
    q: Tensor, k: Tensor, v: Tensor, far: Tensor, positions: Tensor, starts: Tensor, picks: list[int]
) -> list[Tensor]:
    with torch.cuda.device_of(q):
        branch, picked = launch.block_forward(q, k, v, far, Picks(*picks), Layout(positions, starts))
    return [branch.out, branch.lse, *picked]


@custom_op("skimlm::block_backward", mutates_args=())
def _block_backward(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, starts: Tensor, out: Tensor, lse: Tensor,
    owners: Tensor, order: Tensor, dout: Tensor, picks: list[int],
) -> list[Tensor]:  # fmt: skip
    branch = launch.Branch(k, v, Picks(*picks).near, out, lse)
    picked = launch.SortedPicks(owners, order)
    with torch.cuda.device_of(q):
        return launch.block_backward(q, branch, Picks(*picks), picked, Layout(positions, starts), dout)


@custom_op("skimlm::block_decode", mutates_args=())
def _block_decode(
    q: Tensor, k: Tensor, v: Tensor, far: Tensor, positions: Tensor, starts: Tensor, picks: list[int]
) -> Tensor:
    with torch.cuda.device_of(q):
        return launch.block_decode(q, k, v, far, Picks(*picks), Layout(positions, starts))


@custom_op("skimlm::best_blocks", mutates_args=())
def _best_blocks(q: Tensor, k: Tensor, positions: Tensor, starts: Tensor, ranking: list[int]) -> Tensor:
    with torch.cuda.device_of(q):
        return launch.best_blocks(q, k, Ranking(*ranking), Layout(positions, starts))


@custom_op("skimlm::nsa", mutates_args=())
def _nsa(
    q: Tensor, kv: list[Tensor], gates: Tensor, positions: Tensor, starts: Tensor, blocks: list[int], window: int
) -> list[Tensor]:
    with torch.cuda.device_of(q):
        out, saved = launch.nsa_forward(q, NsaKeys(*kv), gates, Blocks(*blocks), window, Layout(positions, starts))
    return [out, *saved]


@custom_op("skimlm::nsa_backward", mutates_args=())
def _nsa_backward(
    q: Tensor, kv: list[Tensor], gates: Tensor, positions: Tensor, starts: Tensor, saved: list[Tensor], dout: Tensor,
    blocks: list[int], window: int,
) -> list[Tensor]:  # fmt: skip
    layout = Layout(positions, starts)
    with torch.cuda.device_of(q):
        return launch.nsa_backward(
            q, NsaKeys(*kv), gates, launch.NsaSaved(*saved), Blocks(*blocks), window, layout, dout
        )


@custom_op("skimlm::nsa_decode", mutates_args=())
def _nsa_decode(
    q: Tensor, kv: list[Tensor], gates: Tensor, positions: Tensor, starts: Tensor, blocks: list[int], window: int
) -> Tensor:
    with torch.cuda.device_of(q):
        return launch.nsa_decode(q, NsaKeys(*kv), gates, Blocks(*blocks), window, Layout(positions, starts))


@_nsa.register_fake
def _(
    q: Tensor, kv: list[Tensor], gates: Tensor, positions: Tensor, starts: Tensor, blocks: list[int], window: int
) -> list[Tensor]:
    v = NsaKeys(*kv).v_slc
    branches = [x for _ in range(3) for x in _like_results(q, v)]
    return [_like_output(q, v), *branches, *launch.SortedPicks.empty(q, Blocks(*blocks).far_picks(v.shape[2]))]


@_block.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, far: Tensor, positions: Tensor, starts: Tensor, picks: list[int]) -> Any:
    return [*_like_results(q, v), *launch.SortedPicks.empty(q, Picks(*picks))]


@_best_blocks.register_fake
def _(q: Tensor, k: Tensor, positions: Tensor, starts: Tensor, ranking: list[int]) -> Tensor:
    return q.new_empty(*q.shape[:3], Ranking(*ranking).slots, dtype=torch.int64)


_band.register_fake(lambda q, k, v, *_: _like_results(q, v))
_band_decode.register_fake(lambda q, k, v, *_: _like_output(q, v))
_block_decode.register_fake(lambda q, k, v, *_: _like_output(q, v))
_nsa_decode.register_fake(lambda q, kv, *_: _like_output(q, NsaKeys(*kv).v_slc))
_band_backward.register_fake(lambda q, k, v, *_: [torch.empty_like(x) for x in (q, k, v)])
_block_backward.register_fake(lambda q, k, v, *_: [torch.empty_like(x) for x in (q, k, v)])
_nsa_backward.register_fake(lambda q, kv, gates, *_: [torch.empty_like(x) for x in (q, *kv, gates)])


def _save_band(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    q, k, v, positions, starts, ctx.band = inputs
    ctx.save_for_backward(q, k, v, positions, starts, *output)


def _band_gradients(ctx: Any, dout: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, positions, starts, out, lse = ctx.saved_tensors
    dq, dk, dv = _band_backward(q, k, v, positions, starts, out, lse, dout.contiguous(), ctx.band)
    return dq, dk, dv, None, None, None


def _save_block(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    q, k, v, _, positions, starts, ctx.picks = inputs
    ctx.save_for_backward(q, k, v, positions, starts, *output)


def _block_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    dq, dk, dv = _block_backward(*ctx.saved_tensors, grads[0].contiguous(), ctx.picks)
    return dq, dk, dv, None, None, None, None


def _save_nsa(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.set_materialize_grads(False)
    q, kv, gates, positions, starts, ctx.blocks, ctx.window = inputs
    _, *saved = output
    ctx.save_for_backward(q, *kv, gates, positions, starts, *saved)


def _nsa_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    q, k_cmp, v_cmp, k_slc, v_slc, k_win, v_win, gates, positions, starts, *saved = ctx.saved_tensors
    kv = [k_cmp, v_cmp, k_slc, v_slc, k_win, v_win]
    dout = grads[0].contiguous()
    dq, *dkv, dgates = _nsa_backward(q, kv, gates, positions, starts, saved, dout, ctx.blocks, ctx.window)
    return dq, dkv, dgates, None, None, None, None


_band.register_autograd(_band_gradients, setup_context=_save_band)
_block.register_autograd(_block_gradients, setup_context=_save_block)
_nsa.register_autograd(_nsa_gradients, setup_context=_save_nsa)
