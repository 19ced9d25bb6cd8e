import io
import json
import os
import random
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import hydra
import pytest
import torch
from packaging.version import Version

from skimlm.conf import choices
from skimlm.model.build import build_model
from skimlm.runs.folder import RunFolder, find_checkpoint
from skimlm.training.launch import run_config

ROOT = Path(__file__).parents[1]
ATTENTIONS = sorted(path.stem for path in (ROOT / "conf/attention").glob("*.yaml"))
WITH_THE_USERS = choices("attention")  # those under SKIMLM_CONFIG_DIR too
SMALL_SHAPE = ["model.dim=32", "model.heads=4", "model.kv_heads=2", "model.head_dim=8", "model.mlp_dim=48"]
QUICK = [*SMALL_SHAPE, "data.seq_len=192", "data.batch_tokens=768", "data.validation_chars=1500", "trainer.max_steps=6"]
QUICK += ["trainer.accelerator=cpu", "trainer.validate_every_n_steps=3", "checkpoint.every_n_steps=2"]
each_attention = pytest.mark.parametrize("attention", ATTENTIONS)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_compiler = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_triton = pytest.mark.skipif(
    find_spec("triton") is None or (DEVICE == "cpu" and Version(version("triton")) < Version("3.9")),
    reason="the kernels need Triton and a GPU, or the interpreter of Triton 3.9",
)
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
each_backend = pytest.mark.parametrize(
    "backend", ["reference", pytest.param("fused", marks=[needs_triton, pytest.mark.slow])]
)


def boundaries_of(*rows):
    """Boundaries for rows that are given as lists of document lengths."""
    return torch.stack([torch.cat([torch.arange(n) == 0 for n in row]) for row in rows]).to(DEVICE)


def assert_close(got, want, tolerance=2e-5, what=""):
    """The largest error, against the largest value or 1. NaN fails."""
    assert got.shape == want.shape, what
    if want.numel():
        error = (got.double().cpu() - want.double().cpu()).abs().max() / want.abs().max().clamp(min=1).cpu()
        assert error <= tolerance, f"{what} is off by {error:.1e}"


def with_gradients(function, inputs, dtype=None):
    """The output, then the gradient of each input under a fixed random dout."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout, allow_unused=True, materialize_grads=True)]


def compose(*overrides):
    """The run config that `python train.py OVERRIDES` would use."""
    with hydra.initialize_config_module("skimlm.conf", version_base="1.3"):
        return run_config(list(overrides))


def small_model(attention, *overrides, backend="reference", dtype=torch.float64):
    """Every weight is random, those that start at zero too, or a test could not see them."""
    config = compose(f"attention={attention}", *SMALL_SHAPE, *overrides)
    model = build_model(config.model, config.attention, 50, backend=backend, trust_code=True)
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    return model.to(DEVICE, torch.float32 if backend == "fused" else dtype).eval(), config


def random_ids(*shape, seed=0):
    return torch.randint(50, shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def run(script, *arguments):
    """A command, in this process, which saves seconds of imports. Returns its exit code and all that it printed."""
    out, argv, environment = io.StringIO(), sys.argv, dict(os.environ)
    sys.argv = [f"scripts/{script}.py", *map(str, arguments)]
    try:
        with redirect_stdout(out), redirect_stderr(out):
            import_module(f"skimlm.scripts.{script}").main()
    except SystemExit as stop:
        return stop.code, out.getvalue()
    finally:
        sys.argv = argv
        os.environ.clear()
        os.environ.update(environment)
    return 0, out.getvalue()


def succeeds(script, *arguments):
    code, output = run(script, *arguments)
    assert code == 0, output
    return output


def refusal(script, *arguments):
    """The one line that a command stops with."""
    code, output = run(script, *arguments)
    lines = [line for line in output.splitlines() if line.strip() and not line.startswith("tokenising")]
    assert code == 2 and len(lines) == 1 and lines[0].startswith("error: "), output
    return lines[0]


def train(folder, *overrides):
    return succeeds("train", *QUICK, f"run_dir={folder}", *overrides)


def metrics(folder, *keys):
    rows = RunFolder(Path(folder)).read_metrics()
    return [[row.get(key) for key in keys] for row in rows] if keys else rows


def checkpoint_path(folder, step):
    return RunFolder(Path(folder)).checkpoint_file(step)


def saved_steps(folder):
    return RunFolder(Path(folder)).saved_steps()


def weights(path):
    return find_checkpoint(Path(path)).state_dict


def assert_same_weights(a, b, tolerance=0.0):
    a, b = weights(a), weights(b)
    assert a.keys() == b.keys()
    for name in a:
        assert_close(a[name], b[name], tolerance, name)


def prose(words, seed=0):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices("etaoinshr", k=rng.randint(2, 7))) for _ in range(words)) + "."


def write_corpus(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_tokenizer(folder, extra_tokens=0, **options):
    """A byte-level BPE, trained here so that no test needs the hub."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<s>", "<|endoftext|>", *(f"<unused{i}>" for i in range(extra_tokens))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400 + extra_tokens, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([prose(3000)], trainer)
    bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="<|endoftext|>", **options
    ).save_pretrained(folder)
    return str(folder)
