"""Both back ends against the float64 oracle."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skimlm.errors import UserError
from skimlm.model.ops import Band, Blocks, Layout, band_attention, dense_attention, nsa_attention, select_blocks
from skimlm.model.ops.backend import describe_backend
from skimlm.model.ops.reference import chunks
from tests import oracle
from tests.helpers import DEVICE, assert_close, boundaries_of, each_backend, needs_gpu, needs_triton, with_gradients

SMALL, PAPER = Blocks(8, 4, 16, 4), Blocks(32, 16, 64, 16)
NAMES = "out dq dk_cmp dv_cmp dk_slc dv_slc dk_win dv_win dgates".split()


def nsa_inputs(length, blocks=SMALL, heads=4, kv_heads=2, dim=16, value_dim=None, batch=1, seed=0):
    torch.manual_seed(seed)
    counts = [blocks.compressed.key_count(length), length, length]
    kv = [torch.randn(batch, count, kv_heads, size) for count in counts for size in (dim, value_dim or dim)]
    return [x.to(DEVICE) for x in (torch.randn(batch, length, heads, dim), *kv, torch.rand(batch, length, heads, 3))]


def nsa(blocks=SMALL, window=24, **options):
    return lambda *inputs: nsa_attention(*inputs, **blocks._asdict(), window=window, **options)


def nsa_oracle(rows, blocks, window, picks):
    """Each document alone. `rows` lists the lengths of each row's documents."""

    def run(*inputs):
        outs = []
        for b, lengths in enumerate(rows):
            for start, length in zip(torch.tensor([0, *lengths]).cumsum(0).tolist(), lengths, strict=False):
                tokens, slot = slice(start, start + length), start // blocks.compress_stride
                pooled = slice(slot, slot + blocks.compressed.key_count(length))
                alone = [x[b, pooled if i in (1, 2) else tokens] for i, x in enumerate(inputs)]
                outs.append(oracle.nsa(*alone, blocks, window, None if picks is None else picks[b, tokens]))
        return torch.cat(outs).unflatten(0, (len(rows), -1))

    return run


def check_nsa(backend, rows, blocks=SMALL, window=24, inputs=None, tolerance=2e-5, **shape):
    inputs = inputs or nsa_inputs(sum(rows[0]), blocks, batch=len(rows), **shape)
    layout = Layout.packed(boundaries_of(*rows)) if max(map(len, rows)) > 1 else None
    # Rounding can flip a pick, so the oracle attends to the op's own. Selection has its own tests.
    picks = select_blocks(*inputs[:2], blocks, layout=layout, backend=backend)
    got = with_gradients(nsa(blocks, window, backend=backend, layout=layout), inputs)
    want = with_gradients(nsa_oracle(rows, blocks, window, picks), inputs, torch.float64)
    for name, a, b in zip(NAMES, got, want, strict=True):
        assert_close(a, b, tolerance, name)


@each_backend
@pytest.mark.gpu
def test_nsa_matches_the_oracle_with_its_own_picks(backend):
    inputs = nsa_inputs(150, batch=2)
    got = with_gradients(nsa(backend=backend), inputs)
    want = with_gradients(nsa_oracle([[150]] * 2, SMALL, 24, None), inputs, torch.float64)
    for name, a, b in zip(NAMES, got, want, strict=True):
        assert_close(a, b, what=name)


@each_backend
@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 8, 16])
def test_group_sizes(backend, group):
    check_nsa(backend, [[90]], heads=group * (2 if group < 4 else 1), kv_heads=2 if group < 4 else 1)


@each_backend
@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (32, 32), (64, 64), (80, 80), (96, 96), (128, 128), (192, 128)])
def test_head_sizes(backend, dim, value_dim):
    check_nsa(backend, [[83]], heads=2, kv_heads=1, dim=dim, value_dim=value_dim)


@each_backend
@pytest.mark.parametrize("length", [63, 64, 65, 127, 128, 129, 507])
@pytest.mark.sanitized
def test_lengths_around_block_multiples(backend, length):
    check_nsa(backend, [[length]], heads=2, kv_heads=1)


@each_backend
@pytest.mark.parametrize("lengths", [range(start, start + 26) for start in range(1, 131, 26)], ids=str)
def test_every_short_length_is_finite(backend, lengths):
    for length in lengths:
        results = with_gradients(nsa(backend=backend), nsa_inputs(length, heads=1, kv_heads=1))
        assert all(x.isfinite().all() for x in results), length


@each_backend
@pytest.mark.gpu
def test_unaligned_documents_equal_each_alone(backend):
    check_nsa(backend, [[1, 31, 781, 1267]], PAPER, 512, heads=2, kv_heads=1)


@each_backend
@pytest.mark.gpu
@pytest.mark.sanitized
def test_rows_with_different_documents(backend):
    check_nsa(backend, [[3, 101, 1, 95], [130, 70]])


@each_backend
@pytest.mark.parametrize("blocks", [(1, 1, 1, 3), (6, 3, 9, 5), (12, 4, 12, 4), (5, 5, 80, 3), (16, 2, 16, 7)], ids=str)
def test_unusual_block_sizes(backend, blocks):
    blocks = Blocks(*blocks)
    check_nsa(backend, [[7, blocks.sparse_from + 3 * blocks.select_block + 20]], blocks, 5, heads=2, kv_heads=1)


@st.composite
def nsa_cases(draw):
    stride, ratio = draw(st.integers(1, 4)), draw(st.integers(1, 4))
    blocks = Blocks(stride * draw(st.integers(1, ratio)), stride, stride * ratio, draw(st.integers(3, 6)))
    return (
        blocks,
        draw(st.integers(1, 40)),
        draw(st.lists(st.integers(1, 90), min_size=1, max_size=3)),
        draw(st.integers(1, 3)),
    )


@each_backend
@given(nsa_cases())
def test_any_settings_and_documents(backend, case):
    blocks, window, lengths, group = case
    check_nsa(backend, [lengths], blocks, window, heads=group, kv_heads=1)


def shrink_chunks(backend, monkeypatch, **fused_sizes):
    for name, size in dict(TILE_SCORES=4096, TILE_KEYS=16, CHUNK_ROWS=256).items():
        monkeypatch.setattr(chunks, name, size)
    for name, size in fused_sizes.items() if backend == "fused" else ():
        monkeypatch.setattr(f"skimlm.model.ops.kernels.launch.{name}", size)


@each_backend
def test_work_cut_into_many_chunks(backend, monkeypatch):
    shrink_chunks(backend, monkeypatch, CHUNK_BYTES=40_000, SEGMENT_ROWS=64)
    check_nsa(backend, [[151], [11, 140]])


def assert_best_blocks(picks, q, k_cmp, blocks):
    """The picks are the oracle's, but for swaps between scores that rounding cannot tell apart."""
    q, k_cmp, picks = q.double(), k_cmp.double(), picks.cpu()
    want, scores = oracle.select(q, k_cmp, *blocks), oracle.block_scores(q, k_cmp, *blocks[:3])
    assert torch.equal(picks < 0, want < 0)
    assert (picks == want).float().mean() > 0.999
    assert_close(*(scores.gather(2, x.clamp(min=0)).sum(2) for x in (picks, want)), 1e-6)


@each_backend
@pytest.mark.parametrize(
    ("blocks", "length"), [(Blocks(4, 2, 4, 9), 600), (Blocks(6, 3, 9, 4), 200), (PAPER, 1400)], ids=str
)
def test_selection(backend, blocks, length):
    """The first case has 150 blocks, more than any tile."""
    q, k_cmp, *_ = nsa_inputs(length, blocks, heads=3, kv_heads=1)
    assert_best_blocks(select_blocks(q, k_cmp, blocks, backend=backend)[0], q[0], k_cmp[0], blocks)


@each_backend
def test_each_document_selects_for_itself(backend):
    rows = [[5, 131, 124], [99, 161]]
    q, k_cmp, *_ = nsa_inputs(260, batch=2)
    picks = select_blocks(q, k_cmp, SMALL, layout=Layout.packed(boundaries_of(*rows)), backend=backend)
    for b, start, length in [(0, 5, 131), (0, 136, 124), (1, 0, 99), (1, 99, 161)]:
        keys = k_cmp[b, start // 4 :][: SMALL.compressed.key_count(length)]
        assert_best_blocks(picks[b, start : start + length], q[b, start : start + length], keys, SMALL)


@each_backend
def test_ties_go_to_the_lower_block(backend):
    blocks = Blocks(4, 2, 4, 6)
    q, k_cmp, *_ = nsa_inputs(300, blocks, heads=2, kv_heads=1)
    assert select_blocks(q * 0, k_cmp, blocks, backend=backend)[0, -1, 0].tolist() == [0, 1, 2, 3, 73, 74]


@each_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_queries_still_pick_valid_blocks(backend):
    inputs = nsa_inputs(100)
    inputs[0][0, 90] = torch.nan
    picks = select_blocks(*inputs[:2], SMALL, backend=backend)[0, 90]
    assert (picks.diff() > 0).all() and picks.min() == 0 and picks.max() == 5
    assert nsa(backend=backend)(*inputs)[0, 90].isnan().all()


@each_backend
def test_nsa_that_selects_every_block_is_dense(backend):
    blocks, inputs = Blocks(8, 4, 16, 7), nsa_inputs(100)
    inputs[-1] = torch.tensor([0.0, 1, 0], device=DEVICE).expand_as(inputs[-1])
    got = with_gradients(nsa(blocks, backend=backend), inputs)
    want = with_gradients(lambda q, kc, vc, k, v, *_: dense_attention(q, k, v, backend="reference"), inputs)
    for i in (0, 1, 4, 5):
        assert_close(got[i], want[i], what=NAMES[i])


@each_backend
@pytest.mark.parametrize("band", [Band(), Band.window(1), Band.window(70), Band(16, 16), Band(8, 4)], ids=str)
def test_bands(backend, band):
    torch.manual_seed(0)
    count = band.key_count(200)
    inputs = [torch.randn(1, n, heads, 16, device=DEVICE) for n, heads in ((200, 3), (count, 1), (count, 1))]
    mask = oracle.window_mask(200, band.units) if band.units else oracle.pooled_mask(200, count, *band[:2])
    got = with_gradients(lambda *x: band_attention(*x, band, backend=backend), inputs)
    want = with_gradients(lambda q, k, v: oracle.attend(q[0], k[0], v[0], mask)[None], inputs, torch.float64)
    for a, b in zip(got, want, strict=True):
        assert_close(a, b)


@each_backend
@pytest.mark.parametrize("queries", [1, 3, 40])
@pytest.mark.parametrize(("blocks", "length"), [(SMALL, 50), (SMALL, 333), (Blocks(6, 3, 9, 5), 200)], ids=str)
@pytest.mark.gpu
def test_the_last_queries_alone_give_the_last_outputs(backend, blocks, length, queries):
    """Up to four queries take the decoding kernels."""
    q, *kv, gates = nsa_inputs(length, blocks, heads=6, batch=2)
    want = nsa(blocks, backend="reference")(q, *kv, gates)[:, -queries:]
    assert_close(nsa(blocks, backend=backend)(q[:, -queries:], *kv, gates[:, -queries:]), want)
    want = dense_attention(q, *kv[2:4], backend="reference")[:, -queries:]
    assert_close(dense_attention(q[:, -queries:], *kv[2:4], backend=backend), want)


@pytest.mark.parametrize("documents", [[[333], [333]], [[333], [300, 33]], [[7, 326], [330, 3]]], ids=str)
def test_a_step_that_reads_its_keys_in_order_gives_the_last_outputs(documents, monkeypatch):
    monkeypatch.setattr("skimlm.model.ops.reference.decode.LONG_RUN", 8)
    q, *kv, gates = nsa_inputs(333, heads=6, batch=2)
    whole = Layout.packed(boundaries_of(*documents))
    last = Layout(whole.positions[:, -1:], whole.starts[:, -1:]) if len(documents[1]) > 1 else None
    want = nsa(backend="reference", layout=whole)(q, *kv, gates)[:, -1:]
    assert_close(nsa(backend="reference", layout=last)(q[:, -1:], *kv, gates[:, -1:]), want)


@pytest.mark.parametrize("scale", [30, 3000])
def test_scores_far_above_a_querys_last_overflow_nothing(scale):
    """The PyTorch path first tries a softmax that subtracts the last score, and not the highest."""
    inputs = [x.double() for x in nsa_inputs(120, batch=2)]
    inputs[0] = inputs[0] * scale
    check_nsa("reference", [[120], [31, 89]], inputs=inputs, tolerance=1e-8)
    single = nsa(backend="reference")(*(x.float() for x in inputs))
    assert (single - nsa(backend="reference")(*inputs)).abs().median() < 1e-4 and single.isfinite().all()


@each_backend
def test_huge_logits_do_not_leak_the_future(backend):
    inputs, changed = nsa_inputs(100), nsa_inputs(100, seed=1)
    for x in (inputs[0], *inputs[1:7:2], changed[0], *changed[1:7:2]):
        x *= 300
    assert (inputs[0][0, :, 0] @ inputs[3][0, :, 0].T / 4).max() > 1e5
    for i, (old, new) in enumerate(zip(inputs, changed, strict=True)):
        kept = SMALL.compressed.key_count(77) if i in (1, 2) else 77
        new[:, :kept] = old[:, :kept]
    before, after = nsa(backend=backend)(*inputs), nsa(backend=backend)(*changed)
    assert_close(after[:, :77], before[:, :77], 1e-6)
    assert after.isfinite().all()


@each_backend
@pytest.mark.gpu
@pytest.mark.parametrize("queries", [100, 1])
@pytest.mark.parametrize("blocks", [SMALL, Blocks(6, 3, 9, 5)], ids=str)
def test_a_mask_outweighs_logits_far_below_minus_ten_thousand(backend, blocks, queries):
    """Each query's logits all move by -16,384, which changes no softmax unless a hidden key has a finite score."""
    q, *kv, gates = nsa_inputs(100, blocks, heads=2, kv_heads=1)
    for x, value in ((q, 256), *((k, -256) for k in kv[::2])):
        x[..., 0] = value
    inputs = [q[:, -queries:], *kv, gates[:, -queries:]]
    picks = select_blocks(q, kv[0], blocks, backend=backend)
    want = with_gradients(nsa_oracle([[100]], blocks, 24, picks), [q, *kv, gates], torch.float64)
    assert_close(nsa(blocks, backend=backend)(*inputs), want[0][:, -queries:], 1e-2)
    if queries > 1:
        got = with_gradients(nsa(blocks, backend=backend), inputs)
        for i in (3, 5, 7):
            assert_close(got[i], want[i], 1e-2, NAMES[i])


@pytest.mark.slow
@each_backend
@pytest.mark.gpu
def test_seventy_thousand_packed_documents(backend):
    """More than a grid's second axis could hold. The interpreter would take minutes, so it gets the last ones only."""
    lengths = [1] * 69_997 + [2, 30, 131]
    tokens = 300 if backend == "fused" and DEVICE == "cpu" else sum(lengths)
    q, *kv, gates = nsa_inputs(sum(lengths), heads=2, kv_heads=1)
    whole = Layout.packed(boundaries_of(lengths))
    op = nsa(backend=backend, layout=Layout(whole.positions[:, -tokens:], whole.starts[:, -tokens:]))
    out = op(q[:, -tokens:], *kv, gates[:, -tokens:])
    # A document of one token has no compressed key, and sees only its own values.
    lone = gates[..., 1:2] * kv[3] + gates[..., 2:3] * kv[5]
    assert_close(out[:, :-163], lone[:, -tokens:-163])
    slot = (sum(lengths) - 131) // SMALL.compress_stride
    alone = [x[0, -131:] for x in (q, *kv[2:], gates)]
    pooled = [x[0, slot : slot + SMALL.compressed.key_count(131)] for x in kv[:2]]
    assert_close(out[0, -131:], oracle.nsa(*(x.double() for x in (alone[0], *pooled, *alone[1:])), SMALL, 24))


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)])
@pytest.mark.gpu
def test_very_negative_logits_give_finite_gradients(backend, dtype):
    inputs = nsa_inputs(704, heads=1, kv_heads=1, dim=64)
    inputs[0] = inputs[0] * 0.1 + 15**0.5
    for i in (1, 3, 5):
        inputs[i] = inputs[i] * 0.1 - 15**0.5
    inputs, layout = [x.to(dtype) for x in inputs], Layout.packed(boundaries_of([300, 404]))
    results = with_gradients(nsa(backend=backend), inputs)
    for options in ({}, {"layout": layout}):
        results += with_gradients(
            lambda *x, o=options: dense_attention(*x, backend=backend, **o), [inputs[i] for i in (0, 3, 4)]
        )
    assert all(x.isfinite().all() for x in results)


@each_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.gpu
def test_half_precision_is_within_twice_the_error_of_plain_pytorch(backend, dtype):
    if backend == "fused" and dtype == torch.bfloat16 and DEVICE == "cpu":
        pytest.skip("Triton's interpreter does not round to bfloat16 as a GPU does")
    blocks, window, length, dim = (PAPER, 512, 3001, 64) if DEVICE == "cuda" else (SMALL, 24, 150, 32)
    check_half_precision(backend, dtype, [length], blocks, window, heads=8 if DEVICE == "cuda" else 4, dim=dim)


def check_half_precision(backend, dtype, documents, blocks, window, **shape):
    inputs = [x.to(dtype) for x in nsa_inputs(sum(documents), blocks, **shape)]
    layout = Layout.packed(boundaries_of(documents))
    picks = select_blocks(*inputs[:2], blocks, layout=layout, backend=backend)
    plain = nsa_oracle([documents], blocks, window, picks)
    theirs, exact = with_gradients(plain, inputs), with_gradients(plain, inputs, torch.float64)
    assert_as_exact_as_pytorch(
        with_gradients(nsa(blocks, window, backend=backend, layout=layout), inputs), theirs, exact
    )
    (q, *kv, gates), last = inputs, Layout(layout.positions[:, -1:], layout.starts[:, -1:])
    decoded = nsa(blocks, window, backend=backend, layout=last)(q[:, -1:], *kv, gates[:, -1:])
    assert_as_exact_as_pytorch([decoded], [theirs[0][:, -1:]], [exact[0][:, -1:]])


def assert_as_exact_as_pytorch(ours, theirs, exact):
    for name, a, b, want in zip(NAMES, ours, theirs, exact, strict=False):
        assert a.dtype == b.dtype != want.dtype
        assert (a - want).norm() <= 2 * (b - want).norm(), name


@each_backend
def test_strided_inputs(backend):
    inputs = nsa_inputs(90, batch=2)
    views = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    for a, b in zip(*(with_gradients(nsa(backend=backend), x) for x in (views, inputs)), strict=True):
        assert_close(a, b)


@each_backend
@pytest.mark.gpu
def test_the_first_call_equals_the_second(backend):
    """No other test has this shape, so nothing is compiled for it yet."""
    inputs = nsa_inputs(90, heads=5, kv_heads=1, dim=48)
    for a, b in zip(*(with_gradients(nsa(backend=backend), inputs) for _ in range(2)), strict=True):
        assert_close(a, b, 1e-6)


@needs_gpu
@needs_triton
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.whole_card
def test_more_than_two_billion_elements(strided):
    if torch.cuda.mem_get_info()[0] < 70e9:
        pytest.skip("needs 70 GB")
    row = [x.bfloat16() for x in nsa_inputs(2048, PAPER, heads=64, kv_heads=4, dim=128)]
    batch = [x.expand(129, -1, -1, -1) if strided else x.repeat(129, 1, 1, 1) for x in row]
    assert batch[0].numel() > 2**31

    def last_row(inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = nsa(PAPER, 512, backend="fused")(*leaves)
        return [x[-1].clone() for x in (out.detach(), *torch.autograd.grad(out, leaves, out.detach()))]

    for name, a, b in zip(NAMES, last_row(batch), last_row(row), strict=True):
        assert_close(a, b, 1e-2, name)


class Largest(torch.utils._python_dispatch.TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.slow
def test_the_pytorch_path_makes_no_quadratic_tensor():
    inputs, layout = nsa_inputs(8192, PAPER, heads=1, kv_heads=1), Layout.packed(boundaries_of([192, 8000]))
    with Largest() as largest:
        with_gradients(nsa(PAPER, 512, backend="reference"), inputs)
        with_gradients(
            lambda *x: dense_attention(*x, layout=layout, backend="reference"), [inputs[i] for i in (0, 3, 4)]
        )
    assert 0 < largest.size <= 8192**2 // 64


@pytest.mark.parametrize(
    ("blocks", "message"),
    [((8, 4, 16, 2), "select_count=2"), ((8, 3, 16, 4), "compress_stride=3"), ((8, 8, 20, 4), "select_block=20"),
     ((32, 4, 16, 4), "compress_block=32"), ((8, 0, 16, 4), "compress_stride=0")],
)  # fmt: skip
def test_impossible_blocks_are_refused(blocks, message):
    with pytest.raises(UserError, match=message):
        nsa(Blocks(*blocks))(*nsa_inputs(40))


def test_bad_tensors_are_refused():
    with pytest.raises(UserError, match=r"6 query heads .* 4 KV heads"):
        nsa()(*nsa_inputs(40, heads=6, kv_heads=4))
    q, k_cmp, v_cmp, *rest = nsa_inputs(40)
    with pytest.raises(UserError, match="k_cmp has 5 keys, but these queries need 9"):
        nsa()(q, k_cmp[:, :5], v_cmp[:, :5], *rest)
    with pytest.raises(UserError, match="one dtype"):
        nsa()(q.half(), k_cmp, v_cmp, *rest)
    with pytest.raises(UserError, match="gates must"):
        nsa()(q, k_cmp, v_cmp, *rest[:-1], rest[-1][..., :2])


@needs_triton
def test_float32_products_are_ieee_unless_tf32_is_allowed():
    from skimlm.model.ops.kernels.launch import shape_of

    q, _, v, *_ = nsa_inputs(40)
    assert shape_of(q, v).precision == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert shape_of(q, v).precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@needs_triton
@pytest.mark.parametrize(
    ("capability", "deterministic", "reason"), [((7, 5), False, "older"), ((9, 0), True, "deterministic")]
)
def test_auto_says_why_a_gpu_gets_the_pytorch_path(monkeypatch, capability, deterministic, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    assert re.match(f"reference .*{reason}", describe_backend("auto", torch.device("cuda")))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    assert describe_backend("auto", torch.device("cuda")).startswith("reference" if deterministic else "fused")


def test_fused_raises_where_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(UserError, match="need a CUDA GPU"):
        nsa(backend="fused")(*(x.cpu() for x in nsa_inputs(40)))
    with pytest.raises(UserError, match="backend=fast is unknown"):
        nsa(backend="fast")(*nsa_inputs(40))
