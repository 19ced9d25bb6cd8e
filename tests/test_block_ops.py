"""`block_attention` and `best_blocks`, on both back ends, against the float64 oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skimlm.errors import UserError
from skimlm.model.ops import Layout, best_blocks, block_attention, dense_attention, select_blocks
from tests import oracle
from tests.helpers import DEVICE, assert_close, boundaries_of, each_backend, with_gradients
from tests.test_ops import SMALL, nsa, nsa_inputs, shrink_chunks


def qkv(length, heads=4, kv_heads=2, batch=1, dim=16, value_dim=16):
    torch.manual_seed(0)
    shapes = (heads, dim), (kv_heads, dim), (kv_heads, value_dim)
    return [torch.randn(batch, length, *shape).to(DEVICE) for shape in shapes]


def documents(rows):
    for b, lengths in enumerate(rows):
        for start, length in zip(torch.tensor([0, *lengths]).cumsum(0).tolist(), lengths, strict=False):
            yield b, slice(start, start + length)


def last(layout, queries):
    return Layout(layout.positions[:, -queries:], layout.starts[:, -queries:])


def check_attention(backend, rows, size, count, pickers, **shape):
    """The picks include -1, repeats, and the query's own and later blocks."""
    length, layout = sum(rows[0]), Layout.packed(boundaries_of(*rows))
    q, k, v = qkv(length, batch=len(rows), **shape)
    picks = torch.randint(-1, length // size + 2, (len(rows), length, pickers, count), dtype=torch.int16).to(DEVICE)

    def each_alone(*inputs):
        outs = [oracle.block_attention(*(x[at] for x in (*inputs, picks)), size) for at in documents(rows)]
        return torch.cat(outs).unflatten(0, (len(rows), -1))

    got = with_gradients(lambda *x: block_attention(*x, picks, size, layout=layout, backend=backend), [q, k, v])
    want = with_gradients(each_alone, [q, k, v], torch.float64)
    for name, a, b in zip(["out", "dq", "dk", "dv"], got, want, strict=True):
        assert_close(a, b, what=name)
    for n in (1, 3):
        decoded = block_attention(q[:, -n:], k, v, picks[:, -n:], size, layout=last(layout, n), backend=backend)
        assert_close(decoded, want[0][:, -n:], what="decoding")


@each_backend
@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("pickers", [2, 6])
def test_groups_or_heads_read_their_own_blocks_in_each_document(backend, pickers):
    check_attention(backend, [[3, 58, 1, 28], [90]], 8, 3, pickers, heads=6, value_dim=24)


@each_backend
@pytest.mark.parametrize(("size", "count"), [(1, 4), (80, 1), (16, 0), (500, 2)])
def test_unusual_blocks(backend, size, count):
    check_attention(backend, [[7, 3 * min(size, 60) + 9]], size, count, 1, heads=2, kv_heads=1)


@pytest.mark.slow
@each_backend
@settings(max_examples=8)
@given(st.lists(st.integers(1, 50), min_size=1, max_size=3), st.integers(1, 20), st.integers(1, 5), st.booleans())
def test_any_blocks_and_documents(backend, lengths, size, count, by_head):
    check_attention(backend, [lengths], size, count, 3 if by_head else 1, heads=3, kv_heads=1)


@each_backend
def test_work_cut_into_many_chunks(backend, monkeypatch):
    shrink_chunks(backend, monkeypatch, CHUNK_BYTES=20_000)
    check_attention(backend, [[70], [11, 59]], 16, 2, 4)


@each_backend
def test_nsas_selected_branch_and_dense_attention_are_cases_of_it(backend):
    q, k_cmp, v_cmp, k, v, *window, gates = nsa_inputs(100, heads=2, kv_heads=1)
    selected = nsa(backend=backend)(q, k_cmp, v_cmp, k, v, *window, gates * 0 + torch.eye(3).to(q)[1])
    assert_close(
        block_attention(q, k, v, select_blocks(q, k_cmp, SMALL, backend=backend), 16, backend=backend), selected
    )
    every = torch.arange(7, device=DEVICE).expand(1, 100, 1, -1)
    assert_close(block_attention(q, k, v, every, 16, backend=backend), dense_attention(q, k, v, backend="reference"))


@each_backend
@pytest.mark.parametrize("queries", [60, 1])
def test_an_unused_slot_outweighs_logits_far_below_minus_ten_thousand(backend, queries):
    (q, k, v), picks = qkv(60, 2, 1), torch.tensor([1, -1], device=DEVICE).expand(1, 60, 1, 2)
    q[..., 0], k[..., 0] = 256, -256
    want = oracle.block_attention(q[0].double(), k[0].double(), v[0].double(), picks[0], 9)[None, -queries:]
    assert_close(block_attention(q[:, -queries:], k, v, picks[:, -queries:], 9, backend=backend), want, 1e-2)


@each_backend
@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize(("size", "count", "pooled"), [(2, 5, True), (2, 1, False), (5, 3, False), (9, 2, True)])
def test_the_best_blocks_are_the_oracles_with_ties_to_the_lower(backend, size, count, pooled):
    """Whole numbers give many exact ties, of both signs. The first case has more blocks than a tile."""
    rows, stride = [[5, 81, 14], [100]], size if pooled else 1
    q, k, _ = (x.round() for x in qkv(100, heads=6, batch=2))
    k, layout = k[:, : 100 // stride], Layout.packed(boundaries_of(*rows))
    picks = best_blocks(q, k, size, count, pooled=pooled, layout=layout, backend=backend).sort().values
    for b, tokens in documents(rows):
        keys = k[b, tokens.start // stride :][: (tokens.stop - tokens.start) // size * size // stride]
        scores = oracle.products(q[b, tokens], keys).unflatten(2, (len(keys) * stride // size, size // stride)).amax(3)
        assert torch.equal(picks[b, tokens].cpu(), oracle.best_earlier(scores, size, count))
    decoded = best_blocks(q[:, -1:], k, size, count, pooled=pooled, layout=last(layout, 1), backend=backend)
    assert torch.equal(decoded.sort().values, picks[:, -1:])


def test_bad_blocks_are_refused():
    (q, k, v), picks = qkv(20), torch.zeros(1, 20, 2, 3, dtype=torch.long, device=DEVICE)
    for blocks, size, message in (
        (picks[:, :, :1], 4, r"\[B, T, KH, n\] or \[B, T, H, n\], not \(1, 20, 1, 3\)"),
        (picks[:, 1:], 4, r"not \(1, 19, 2, 3\)"),
        (picks.float(), 4, "must be integers"),
        (picks, 0, "block_size=0"),
    ):
        with pytest.raises(UserError, match=message):
            block_attention(q, k, v, blocks, size)
    with pytest.raises(UserError, match="k has 4 keys, but these queries need 5"):
        best_blocks(q, k[:, :4], 4, 2, pooled=True)
