"""The attentions written straight from their equations, for one document, with T×T masks. Slow on purpose."""

import itertools

import torch
import torch.nn.functional as F


def attend(q, k, v, visible):
    """q is [T, H, D], k and v are [S, KH, ...], and visible is [T, S] or [KH, T, S]."""
    return torch.einsum("hts,she->the", probabilities(q, k, visible), v.repeat_interleave(q.shape[1] // v.shape[1], 1))


def probabilities(q, k, visible):
    group = q.shape[1] // k.shape[1]
    visible = visible.to(q.device).expand(k.shape[1], -1, -1).repeat_interleave(group, 0)
    scores = torch.einsum("thd,shd->hts", q, k.repeat_interleave(group, 1)) / q.shape[2] ** 0.5
    sees_any = visible.any(-1, keepdim=True)
    return scores.masked_fill(~visible & sees_any, -torch.inf).softmax(-1) * sees_any


def window_mask(length, window):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    return (distance >= 0) & (distance < window)


def pooled_mask(length, count, block, stride):
    return torch.arange(count) * stride + block - 1 <= torch.arange(length)[:, None]


def block_scores(q, k_cmp, block, stride, select_block):
    length, count = len(q), len(k_cmp)
    p = probabilities(q, k_cmp, pooled_mask(length, count, block, stride)).unflatten(0, (k_cmp.shape[1], -1)).sum(1)
    shared = torch.zeros(count, -(-length // select_block), dtype=q.dtype)
    for i in range(count):
        for token in range(i * stride, i * stride + block):
            shared[i, token // select_block] += 1
    return (p.cpu() @ shared).transpose(0, 1)


def select(q, k_cmp, block, stride, select_block, select_count):
    """[T, KH, select_count]: rising block numbers, then -1."""
    scores = block_scores(q, k_cmp, block, stride, select_block).tolist()
    picks = torch.full((len(q), k_cmp.shape[1], select_count), -1)
    for t, head in itertools.product(range(len(q)), range(k_cmp.shape[1])):
        own, score = t // select_block, scores[t][head]
        forced = {0, max(own - 1, 0), own}
        others = sorted(set(range(own + 1)) - forced, key=lambda j, score=score: (-score[j], j))
        chosen = sorted([*forced, *others][:select_count])
        picks[t, head, : len(chosen)] = torch.tensor(chosen)
    return picks


def nsa(q, k_cmp, v_cmp, k_slc, v_slc, k_win, v_win, gates, blocks, window, picks=None):
    length, (block, stride, select_block, _) = len(q), blocks
    picks = select(q.detach(), k_cmp.detach(), *blocks) if picks is None else picks.cpu()
    picked = (picks[..., None] == torch.arange(length) // select_block).any(2).transpose(0, 1)
    return (
        gates[..., 0:1] * attend(q, k_cmp, v_cmp, pooled_mask(length, len(k_cmp), block, stride))
        + gates[..., 1:2] * attend(q, k_slc, v_slc, picked & window_mask(length, length))
        + gates[..., 2:3] * attend(q, k_win, v_win, window_mask(length, window))
    )


def rope(x, positions, theta):
    half = x.shape[-1] // 2
    angles = torch.as_tensor(positions).double()[:, None, None] * theta ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def heads(module, x, config):
    out = (x @ module.proj.weight.T).unflatten(1, (-1, config.head_dim))
    if hasattr(module.norm, "weight"):
        out = out * (out.square().mean(-1, keepdim=True) + config.norm_eps).rsqrt() * module.norm.weight
    return out


def rotated_heads(module, x, config):
    return rope(heads(module, x, config), range(len(x)), config.rope_theta)


def window_layer(layer, x, config, settings):
    q, k = (rotated_heads(module, x, config) for module in (layer.q, layer.kv.k))
    visible = window_mask(len(x), settings.get("window", len(x)))
    return layer.out(attend(q, k, heads(layer.kv.v, x, config), visible).flatten(1))


def compress(compressor, rows):
    rows = rows + compressor.position[:, None]
    out = torch.einsum("l,lhd->hd", compressor.pool, rows)
    return (
        out if compressor.up is None else out + compressor.down(F.silu(compressor.up(rows.transpose(0, 1).flatten(1))))
    )


def nsa_layer(layer, x, config, settings):
    blocks = [settings[name] for name in ("compress_block", "compress_stride", "select_block", "select_count")]
    (block, stride, *_), theta = blocks, config.rope_theta
    cmp, slc, win = [layer.kv] * 3 if settings["shared_kv"] else (layer.kv_cmp, layer.kv, layer.kv_win)
    k, v, begins = heads(cmp.k, x, config), heads(cmp.v, x, config), range(0, len(x) - block + 1, stride)
    k_cmp = torch.stack([compress(layer.compress_k, rope(k[i : i + block], range(block), theta)) for i in begins])
    v_cmp = torch.stack([compress(layer.compress_v, v[i : i + block]) for i in begins])
    raw = [y for kv in (slc, win) for y in (rotated_heads(kv.k, x, config), heads(kv.v, x, config))]
    gates = layer.gates(x).sigmoid().view(len(x), config.heads, 3)
    q = rotated_heads(layer.q, x, config)
    return layer.out(nsa(q, rope(k_cmp, begins, theta), v_cmp, *raw, gates, blocks, settings["window"]).flatten(1))


def sbla_layer(layer, x, config, settings):
    size, count = settings["block_size"], len(x) // settings["block_size"]
    near = window_layer(layer, x, config, {} if settings["mode"] == "hybrid" else {"window": settings["window"] + 1})
    h = layer.v_to_hidden(heads(layer.kv.v, x, config).repeat_interleave(config.heads // config.kv_heads, 1).flatten(1))
    m = h[: count * size].unflatten(0, (count, size)).mean(1)
    latents = layer.latent_q(h), layer.latent_k(m) + layer.block_position[:count], layer.latent_v(m)
    far = attend(*(y[:, None] for y in latents), pooled_mask(len(x), count, size, size))[:, 0]
    return layer.norm(near + layer.gate.sigmoid() * layer.latent_out(far))


LAYERS = {"dense": window_layer, "window": window_layer, "nsa": nsa_layer, "sbla": sbla_layer}
