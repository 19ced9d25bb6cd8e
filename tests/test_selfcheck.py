"""Wrong kernels are caught before they are used."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import skimlm
from skimlm.errors import UserError
from skimlm.model.ops import Band, Blocks, backend, band_attention, best_blocks, block_attention
from tests.helpers import DEVICE, QUICK, ROOT, assert_close, needs_triton, random_ids, refusal, small_model, train
from tests.test_ops import NAMES, nsa, nsa_inputs

pytestmark = [needs_triton, pytest.mark.self_checking, pytest.mark.slow]

FEW = dict(heads=2, kv_heads=1)
ON_DEVICE = "trainer.accelerator=auto", "trainer.precision=fp32"


@pytest.fixture
def trials(monkeypatch):
    """The usages that have been tried."""
    from skimlm.model.ops.trial import Trial

    tried, mismatch = [], Trial.mismatch
    monkeypatch.setattr(Trial, "mismatch", lambda self: tried.append(self.usage) or mismatch(self))
    return tried


def as_a_new_process():
    from skimlm.model.ops import selfcheck

    selfcheck.failure.cache_clear()
    backend.failed_checks.clear()


def spoil(monkeypatch, launcher, pick, how=lambda x: x.mul_(1.02)):
    from skimlm.model.ops.kernels import launch

    real = getattr(launch, launcher)

    def spoiled(*arguments):
        result = real(*arguments)
        how(pick(result))
        return result

    monkeypatch.setattr(launch, launcher, spoiled)


def window(q, k, v, size=8, backend="fused"):
    return band_attention(q, k, v, Band.window(size), backend=backend)


def qkv(heads=2, dim=16, dtype=torch.float32):
    return [torch.randn(1, 9, n, dim, device=DEVICE, dtype=dtype) for n in (heads, 1, 1)]


@pytest.mark.parametrize(
    ("launcher", "index", "named"),
    [
        ("nsa_forward", 0, "the output"),
        *(("nsa_backward", i, f"the gradient of {name[1:]}") for i, name in enumerate(NAMES[1:])),
        ("nsa_decode", slice(None), "a decoding step's output"),
    ],
)
def test_each_wrong_tensor_is_named(monkeypatch, launcher, index, named):
    spoil(monkeypatch, launcher, lambda result: result[index])
    with pytest.raises(UserError, match=f"NSA at 2/1/16 in float32: {named} is off.*backend=reference$"):
        nsa(backend="fused")(*nsa_inputs(9, **FEW))


@pytest.mark.parametrize(
    ("launcher", "pick", "named"),
    [
        ("block_forward", lambda result: result[0].out, "block attention .* the output"),
        ("block_backward", lambda result: result[1], "block attention .* the gradient of k"),
        ("block_decode", lambda result: result, "block attention .* a decoding step's output"),
        ("best_blocks", lambda result: result[0, -1, 0], "the search for blocks .* the output"),
    ],
)
def test_the_blockwise_kernels_are_checked(monkeypatch, launcher, pick, named):
    spoil(monkeypatch, launcher, pick, lambda x: x.zero_())
    q, k, v = qkv()
    with pytest.raises(UserError, match=f"{named} is off"):
        block_attention(q, k, v, best_blocks(q, k, 4, 2, backend="fused"), 4, backend="fused")


def test_one_wrong_row_among_thousands_is_caught():
    from skimlm.model.ops.trial import ROW_ALLOWANCE, TOLERANCES, errors

    right = torch.randn(4096, 64, generator=torch.Generator().manual_seed(0))
    wrong = right.clone()
    wrong[77] *= 1.3
    overall, worst_row = errors(wrong, right)
    assert overall < TOLERANCES[torch.bfloat16] < worst_row / ROW_ALLOWANCE


@pytest.mark.parametrize("blocks", [Blocks(8, 4, 16, 8), Blocks(32, 16, 64, 16)], ids=str)
def test_the_trial_is_really_sparse(blocks):
    from skimlm.model.ops.trial import Trial, Usage

    trial = Trial.of(Usage(torch.device(DEVICE), torch.float32, 4, 2, 16, 16, Band.window(24), blocks), 48)
    assert trial.layout.positions[0].min() >= 2 * blocks.sparse_from and trial.layout.positions[1].min() == 0
    assert trial.counted.float().mean() > 0.85


def test_only_a_pass_is_remembered_and_anything_new_is_tried(monkeypatch, trials):
    import triton

    from skimlm.model.ops.kernels import tiles

    def tries(*inputs, **options):
        as_a_new_process()
        trials.clear()
        window(*inputs, **options)
        return len(trials)

    with monkeypatch.context() as patch:
        spoil(patch, "band_forward", lambda branch: branch.out, lambda x: x.fill_(torch.nan))
        for _ in range(2):
            with pytest.raises(UserError, match="the output is off by nan"):
                tries(*qkv())
    assert [tries(*qkv()), tries(*qkv())] == [1, 0]
    assert tries(*qkv(heads=3)) == tries(*qkv(dim=8)) == tries(*qkv(dtype=torch.float16)) == tries(*qkv(), size=7) == 1
    for change in (
        (triton, "__version__", "0"),
        (tiles, "source_digest", lambda: "edited"),
        (tiles, "DEFAULTS", tiles.DEFAULTS | {"band_forward": [tiles.Tile(16, 16, 4, 2)] * 4}),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert tries(*qkv()) == 1, change
    assert tries(*qkv()) == 0


def test_a_kernel_that_does_not_compile_fails_the_check(monkeypatch):
    spoil(monkeypatch, "band_decode", lambda _: 1 / 0)
    with pytest.raises(UserError, match=r"did not run \(ZeroDivisionError"):
        window(*qkv())


def test_a_cache_that_cannot_be_written_stops_nothing(monkeypatch, trials):
    monkeypatch.setenv("SKIMLM_CACHE", "/dev/null/cache")
    assert window(*qkv()).isfinite().all() and window(*qkv()).isfinite().all() and len(trials) == 1


@pytest.mark.parametrize("place", ["inference", "autocast", "checkpoint", "compile", "dynamic"])
def test_a_check_inside_a_users_pass_disturbs_nothing(place, trials):
    inputs, state = [x.requires_grad_() for x in qkv()], torch.get_rng_state()
    torch.compiler.reset()
    out = {
        "inference": torch.inference_mode()(window),
        "autocast": torch.autocast(DEVICE, torch.bfloat16)(window),
        "checkpoint": lambda *x: checkpoint(window, *x, use_reentrant=False),
        "compile": torch.compile(window, fullgraph=True, backend="aot_eager"),
        "dynamic": torch.compile(window, fullgraph=True, backend="aot_eager", dynamic=True),
    }[place](*inputs)
    want = window(*inputs, backend="reference")
    assert len(trials) == 1 and torch.equal(state, torch.get_rng_state())
    assert_close(out, want)
    if place != "inference":
        assert_close(*(torch.autograd.grad(x.sum(), inputs[1])[0] for x in (out, want)))


def test_auto_takes_the_pytorch_path_and_says_why(monkeypatch, capsys):
    resolve = backend.resolve_backend
    # Without a card, `auto` would not try the kernels at all.
    monkeypatch.setattr(backend, "resolve_backend", lambda name, _: resolve(name, torch.device("cuda")))
    monkeypatch.setattr(backend, "why_not_fused", lambda _: None)
    spoil(monkeypatch, "band_forward", lambda branch: branch.out)
    model, ids = small_model("window", backend="auto", dtype=torch.float32)[0], random_ids(1, 40)
    got, model.backend = model(ids), "reference"
    assert torch.equal(got, model(ids))
    assert capsys.readouterr().err.count("the output is off by 0.0") == 1
    assert "reference (PyTorch): the Triton kernels failed" in backend.describe_backend("auto", model.device)
    assert not backend.wants_compiling("auto", "auto", model.device)


@pytest.mark.parametrize("attention", ["dense", "sbla"])
def test_every_command_stops_with_one_line(attention, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("run", f"attention={attention}", "trainer.max_steps=1")
    spoil(monkeypatch, "band_forward", lambda branch: branch.out)
    for script, *arguments in (
        ("train", *QUICK, *ON_DEVICE, f"attention={attention}", "run_dir=new"),
        ("train", *QUICK, *ON_DEVICE, f"attention={attention}", "dry_run=true"),
        ("generate", "checkpoint=run"),
        ("needle", "checkpoint=run"),
    ):
        assert refusal(script, *arguments, "backend=fused").endswith("; use backend=reference")
    with pytest.raises(UserError, match="failed their self-check"):
        skimlm.load("run", device=DEVICE, backend="fused")
    assert os.listdir() == ["run"]


@pytest.mark.skipif(DEVICE == "cuda", reason="it changes the interpreter")
def test_a_wrong_exp2_on_the_second_rank_alone_stops_the_run(tmp_path):
    (script := tmp_path / "wrong.py").write_text(
        "import os, numpy\n"
        "if os.environ.get('LOCAL_RANK') == '1':\n"
        "    numpy.exp2 = numpy.exp\n"
        "    os.environ['SKIMLM_CACHE'] += '-of-another-card'\n"
        "from skimlm.scripts.train import main\n"
        "main()\n"
    )
    settings = *QUICK, "attention=window", "backend=fused", "trainer.devices=2", f"run_dir={tmp_path / 'run'}"
    result = subprocess.run([sys.executable, script, *settings], capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert result.returncode and "the output is off" in result.stderr and "Traceback" not in result.stderr, (
        result.stderr
    )
    assert not (tmp_path / "run").exists()
