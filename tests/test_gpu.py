"""What users run on a card: bfloat16 on tensor cores, compiled training, and decoding under a CUDA graph."""

import numpy as np
import pytest
import torch

from skimlm.model.ops import Band, Blocks, band_attention, best_blocks, block_attention
from tests import oracle
from tests.helpers import each_attention, metrics, needs_gpu, succeeds, with_gradients
from tests.test_ops import PAPER, assert_as_exact_as_pytorch, check_half_precision, nsa_inputs

pytestmark = needs_gpu

TINY = Blocks(8, 4, 16, 8)
SHAPES = {"4/2/32": (TINY, 32, 333), "12/3/64": (PAPER, 512, 1599), "64/4/128": (PAPER, 512, 1283)}


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("shape", SHAPES)
def test_nsa_in_bfloat16_matches_the_oracle(shape):
    (heads, kv_heads, dim), (blocks, window, length) = map(int, shape.split("/")), SHAPES[shape]
    check_half_precision("fused", torch.bfloat16, [7, length], blocks, window, heads=heads, kv_heads=kv_heads, dim=dim)


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("shape", SHAPES)
def test_a_window_in_bfloat16_matches_the_oracle(shape):
    (heads, kv_heads, dim), (blocks, window, length) = map(int, shape.split("/")), SHAPES[shape]
    q, *_, k, v, _ = (x.bfloat16() for x in nsa_inputs(length, blocks, heads, kv_heads, dim))

    def ours(*qkv):
        return band_attention(*qkv, Band.window(window), backend="fused")

    def plain(q, k, v):
        return oracle.attend(q[0], k[0], v[0], oracle.window_mask(length, window))[None]

    theirs, exact = with_gradients(plain, [q, k, v]), with_gradients(plain, [q, k, v], torch.float64)
    assert_as_exact_as_pytorch(with_gradients(ours, [q, k, v]), theirs, exact)
    assert_as_exact_as_pytorch([ours(q[:, -1:], k, v)], [theirs[0][:, -1:]], [exact[0][:, -1:]])


@pytest.mark.gpu
@pytest.mark.sanitized
@pytest.mark.parametrize("pickers", [3, 12])
def test_block_attention_in_bfloat16_matches_the_oracle(pickers):
    q, *_, k, v, _ = (x.bfloat16() for x in nsa_inputs(1599, PAPER, 12, 3, 64))
    picks = best_blocks(q[:, :, :pickers], k, 128, 5, backend="fused")
    expected = best_blocks(q[:, :, :pickers], k, 128, 5, backend="reference")
    assert (picks.sort().values == expected.sort().values).float().mean() > 0.999

    def ours(q, k, v):
        return block_attention(q, k, v, picks[:, -q.shape[1] :], 128, backend="fused")

    def plain(q, k, v):
        return oracle.block_attention(q[0], k[0], v[0], picks[0], 128)[None]

    theirs, exact = with_gradients(plain, [q, k, v]), with_gradients(plain, [q, k, v], torch.float64)
    assert_as_exact_as_pytorch(with_gradients(ours, [q, k, v]), theirs, exact)
    assert_as_exact_as_pytorch([ours(q[:, -1:], k, v)], [theirs[0][:, -1:]], [exact[0][:, -1:]])


@pytest.mark.gpu
@pytest.mark.self_checking
@each_attention
def test_compiled_training_follows_the_reference_resumes_and_decodes(attention, tmp_path, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    monkeypatch.setattr("skimlm.training.summary.SAMPLE_TOKENS", 6)
    torch.compiler.reset()
    settings = f"attention={attention}", "data.seq_len=320", "data.batch_tokens=640", "data.validation_chars=600"
    settings += "trainer.max_steps=4", "checkpoint.every_n_steps=2"
    assert "fused (Triton), compiled" in succeeds("train", *settings, f"run_dir={tmp_path / 'fused'}")
    assert len(replays) >= 3, "of the sample's five steps, only the first of each kind is no replay"
    succeeds("train", f"resume={tmp_path / 'fused/checkpoints/step_000002.ckpt'}", f"run_dir={tmp_path / 'resumed'}")
    succeeds("train", *settings, "backend=reference", f"run_dir={tmp_path / 'reference'}")
    fused, resumed, reference = (metrics(tmp_path / name, "train/loss") for name in ("fused", "resumed", "reference"))
    assert np.allclose(resumed, fused, rtol=2e-3) and np.allclose(fused, reference, rtol=1e-2)
