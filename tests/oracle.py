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


def compressed_keys(layer, x, config, settings):
    block, theta = settings["compress_block"], config.rope_theta
    k, begins = (
        heads((layer.kv_cmp or layer.kv).k, x, config),
        range(0, len(x) - block + 1, settings["compress_stride"]),
    )
    keys = [compress(layer.compress_k, rope(k[i : i + block], range(block), theta)) for i in begins]
    return rope(torch.stack(keys), begins, theta)


def nsa_layer(layer, x, config, settings):
    blocks = [settings[name] for name in ("compress_block", "compress_stride", "select_block", "select_count")]
    block, stride, *_ = blocks
    cmp, slc, win = [layer.kv] * 3 if settings["shared_kv"] else (layer.kv_cmp, layer.kv, layer.kv_win)
    k_cmp, v = compressed_keys(layer, x, config, settings), heads(cmp.v, x, config)
    v_cmp = torch.stack([compress(layer.compress_v, v[i : i + block]) for i in range(0, len(x) - block + 1, stride)])
    raw = [y for kv in (slc, win) for y in (rotated_heads(kv.k, x, config), heads(kv.v, x, config))]
    gates = layer.gates(x).sigmoid().view(len(x), config.heads, 3)
    q = rotated_heads(layer.q, x, config)
    return layer.out(nsa(q, k_cmp, v_cmp, *raw, gates, blocks, settings["window"]).flatten(1))


def sbla_layer(layer, x, config, settings):
    size, count = settings["block_size"], len(x) // settings["block_size"]
    near = window_layer(layer, x, config, {} if settings["mode"] == "hybrid" else {"window": settings["window"] + 1})
    h = layer.v_to_hidden(heads(layer.kv.v, x, config).repeat_interleave(config.heads // config.kv_heads, 1).flatten(1))
    m = h[: count * size].unflatten(0, (count, size)).mean(1)
    latents = layer.latent_q(h), layer.latent_k(m) + layer.block_position[:count], layer.latent_v(m)
    far = attend(*(y[:, None] for y in latents), pooled_mask(len(x), count, size, size))[:, 0]
    return layer.norm(near + layer.gate.sigmoid() * layer.latent_out(far))


def block_mask(picks, size):
    """[pickers, T, T], from picks of [T, pickers, n]."""
    block = torch.arange(len(picks)) // size
    listed = (picks.cpu()[..., None] == block).any(2).transpose(0, 1)
    return (listed | (block[:, None] == block)) & window_mask(len(picks), len(picks))


def block_attention(q, k, v, picks, size):
    k, v = (x.repeat_interleave(picks.shape[1] // x.shape[1], 1) for x in (k, v))
    return attend(q, k, v, block_mask(picks, size))


def best_earlier(scores, size, count):
    """[T, heads, count], from block scores of [heads, T, blocks]: rising block numbers, after any -1."""
    picks = torch.full((scores.shape[1], len(scores), count), -1)
    for head, rows in enumerate(scores.tolist()):
        for t, score in enumerate(rows):
            chosen = sorted(sorted(range(t // size), key=lambda j, score=score: (-score[j], j))[:count])
            picks[t, head, count - len(chosen) :] = torch.tensor(chosen)
    return picks


def products(q, k):
    return torch.einsum("thd,shd->hts", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))


def blocks_of(x, size, axis):
    return x.narrow(axis, 0, x.shape[axis] // size * size).unflatten(axis, (-1, size))


def dense_weights(layer, x, config):
    """[H, T, T]"""
    q, k = (rotated_heads(module, x, config) for module in (layer.q, layer.kv.k))
    return probabilities(q, k, window_mask(len(x), len(x)))


def by_block(weights, size):
    return weights @ F.one_hot(torch.arange(weights.shape[-1]) // size).to(weights)


def blockwise_layer(layer, x, config, settings, scores):
    q, k = (rotated_heads(module, x, config) for module in (layer.q, layer.kv.k))
    picks = best_earlier(scores, settings["select_block"], settings["select_count"] - 1)
    return layer.out(block_attention(q, k, heads(layer.kv.v, x, config), picks, settings["select_block"]).flatten(1))


def moba_layer(layer, x, config, settings):
    q, k = (rotated_heads(module, x, config) for module in (layer.q, layer.kv.k))
    return blockwise_layer(layer, x, config, settings, products(q, blocks_of(k, settings["select_block"], 0).mean(1)))


def index_products(layer, x, config, settings):
    narrow = config.model_copy(update={"head_dim": settings["index_dim"]})
    return products(*(rotated_heads(module, x.detach(), narrow) for module in (layer.index_q, layer.index_k)))


def msa_layer(layer, x, config, settings):
    scores = blocks_of(index_products(layer, x, config, settings), settings["select_block"], 2).amax(3)
    return blockwise_layer(layer, x, config, settings, scores)


def group_teacher(layer, x, config):
    return dense_weights(layer, x, config).detach().unflatten(0, (config.kv_heads, -1)).mean(1)


def msa_losses(layer, x, config, settings):
    """For each query."""
    teacher, logits = group_teacher(layer, x, config), index_products(layer, x, config, settings)
    logits = logits / settings["index_dim"] ** 0.5
    divergences = [
        F.kl_div(logits[:, t, : t + 1].log_softmax(-1), teacher[:, t, : t + 1], reduction="batchmean")
        for t in range(len(x))
    ]
    return settings["index_loss"] * torch.stack(divergences)


def nsa_losses(layer, x, config, settings):
    block, stride, size = (settings[name] for name in ("compress_block", "compress_stride", "select_block"))
    teacher, q = by_block(group_teacher(layer, x, config), size), rotated_heads(layer.q, x, config).detach()
    scores = block_scores(q, compressed_keys(layer, x, config, settings), block, stride, size)
    losses = []
    for t in range(len(x)):
        free = slice(1, max(t // size - 1, 1))
        student = scores[t, :, free] / scores[t, :, free].sum(1, keepdim=True)
        losses.append(-(teacher[:, t, free] * student.log()).sum(1).mean())
    return settings["selector_loss"] * torch.stack(losses)


LAYERS = dict(dense=window_layer, window=window_layer, nsa=nsa_layer, sbla=sbla_layer, moba=moba_layer, msa=msa_layer)
LOSSES = dict(nsa=nsa_losses, msa=msa_losses)
