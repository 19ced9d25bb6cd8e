"""A decoding step on the PyTorch path. With one query in a row there is nothing to tile, and few ops are fastest."""

import torch
import torch.nn.functional as F
from torch import Tensor

from skimlm.model.ops.geometry import Band, Layout
from skimlm.model.ops.reference.chunks import widen


def attend(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout) -> Tensor:
    first, stop = band.columns(layout, k.shape[1])
    low = max(min(int(first.min()), k.shape[1] - 1), 0)
    high = min(max(int(stop.max()), low + 1), k.shape[1])
    columns = torch.arange(low, high, device=q.device)
    visible = ((columns >= first) & (columns < stop))[:, None]
    k, v = (x[:, low:high].transpose(1, 2) for x in (k, v))
    return _attend(q, k, v, visible)


def attend_far(q: Tensor, k: Tensor, v: Tensor, band: Band, layout: Layout, far: Tensor, block: int) -> Tensor:
    first, stop = band.columns(layout, k.shape[1])
    near = (first + torch.arange(int((stop - first).max()), device=q.device))[:, None].expand(-1, far.shape[2], -1)
    picked = (far[:, 0, ..., None] + torch.arange(block, device=q.device)).flatten(2)
    visible = torch.cat([near < stop[:, None], (far[:, 0] >= 0).repeat_interleave(block, 2)], 2)
    columns = torch.cat([near, picked], 2).clamp(0, k.shape[1] - 1)
    rows = torch.arange(len(k), device=q.device)
    heads = torch.arange(far.shape[2], device=q.device) // (far.shape[2] // k.shape[2])
    k, v = (x[rows[:, None, None], columns, heads[:, None]] for x in (k, v))
    return _attend(q, k, v, visible)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    with torch.autocast(q.device.type, enabled=False):
        groups = widen(q)[:, 0].unflatten(1, (k.shape[1], -1))  # a group's heads stand in for SDPA's queries
        out = F.scaled_dot_product_attention(groups, widen(k), widen(v), visible[:, :, None])
    return out.flatten(1, 2)[:, None].to(q.dtype)
