"""What a run does, and what it refuses."""

import itertools
import json
import math
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import skimlm
from skimlm.benchmark.timing import peak_bytes
from skimlm.data.batches import Batch
from skimlm.data.mixture import Mixture
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.evaluation.loss import token_losses
from skimlm.model import loss
from skimlm.model.config import RopeScaling
from skimlm.model.loss import training_loss
from skimlm.settings import flatten
from skimlm.system.terminal import RowPrinter
from skimlm.training.optimizer import learning_rate
from tests.helpers import (
    ATTENTIONS,
    QUICK,
    ROOT,
    assert_close,
    assert_same_weights,
    compose,
    each_attention,
    metrics,
    needs_gpu,
    needs_triton,
    prose,
    random_ids,
    refusal,
    run,
    small_model,
    succeeds,
    train,
    weights,
    write_corpus,
    write_tokenizer,
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "plain"
    return folder, train(folder)


@pytest.mark.slow
def test_a_run_opens_with_a_summary_and_leaves_its_files(finished):
    folder, output = finished
    for part in (
        "parameters",
        "of dense attention's query-key pairs",
        "reference (PyTorch)",
        "4,608: 6 steps",
        "A sample",
    ):
        assert part in output
    assert f"scripts/needle.py checkpoint={folder}" in output
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert yaml.safe_load((folder / "config.yaml").read_text())["attention"]["select_count"] == 8
    rows = metrics(folder)
    assert [(row["step"], row["tokens"], "val/loss" in row) for row in rows] == [
        (i, 768 * i, i % 3 == 0) for i in range(1, 7)
    ]
    assert {
        "train/loss",
        "val/bits_per_byte",
        "lr",
        "grad_norm",
        "tokens_per_second",
        "mfu",
        "peak_memory_bytes",
    } < set(rows[-1])
    assert 0 < rows[-1]["gates/layer_1/selected"] < 1


@pytest.mark.slow
@each_attention
def test_the_model_learns_real_text(attention, tmp_path):
    train(
        tmp_path,
        f"attention={attention}",
        "trainer.max_steps=100",
        "model.dim=64",
        "optimizer=muon",
        "optimizer.lr=0.01",
        "data.seq_len=256",
        "data.batch_tokens=1024",
        "data.validation_chars=20000",
        "trainer.validate_every_n_steps=100",
        "checkpoint.every_n_steps=100",
    )
    counts = np.bincount(Mixture(compose("data.validation_chars=20000").data, ByteTokenizer()).validation)
    shares = counts[counts > 0] / counts.sum()
    assert metrics(tmp_path)[-1]["val/loss"] < 0.85 * -(shares * np.log(shares)).sum()


@pytest.mark.slow
@each_attention
def test_on_random_tokens_the_held_out_loss_stays_at_ln_v(attention, tmp_path):
    (path := tmp_path / "noise.txt").write_text("".join(random.Random(0).choices("0123456789abcdef", k=400_000)))
    train(
        tmp_path / "run",
        f"attention={attention}",
        "data=files",
        f"data.path={path}",
        "trainer.max_steps=150",
        "optimizer.lr=0.01",
        "data.validation_chars=8000",
        "trainer.validate_every_n_steps=150",
        "checkpoint.every_n_steps=150",
    )
    assert math.log(16) - 0.005 < metrics(tmp_path / "run")[-1]["val/loss"] < math.log(16) + 0.03


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["dense", "nsa"])
def test_accumulation_gives_one_batchs_gradient_under_unequal_weights(tmp_path, attention):
    for tokens in (768, 192):
        train(
            tmp_path / str(tokens),
            f"trainer.micro_batch_tokens={tokens}",
            "data.needles.fraction=0.25",
            f"attention={attention}",
        )
    whole, split = (metrics(tmp_path / name, "train/loss", "grad_norm") for name in ("768", "192"))
    assert np.allclose(whole, split, rtol=1e-5)


@pytest.mark.slow
@needs_triton
def test_the_fused_loss_follows_the_reference(tmp_path):
    short = [
        "trainer.max_steps=3",
        "data.batch_tokens=192",
        "model.layers=1",
        "data.validation_chars=100",
        "model.kv_heads=1",
    ]
    for backend in ("fused", "reference"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("skimlm.training.summary.SAMPLE_TOKENS", 2)
            output = train(
                tmp_path / backend, *short, f"backend={backend}", "trainer.accelerator=auto", "trainer.precision=fp32"
            )
        assert f"back end   {backend}" in output
    assert np.allclose(
        *(metrics(tmp_path / name, "train/loss", "grad_norm") for name in ("fused", "reference")), rtol=1e-4
    )


@needs_gpu
@each_attention
def test_a_small_model_at_8k_tokens_follows_the_reference_on_a_gpu(attention, tmp_path):
    common = f"attention={attention}", "model=small", "data.seq_len=8192", "data.batch_tokens=8192", "optimizer.lr=3e-4"
    for backend in ("fused", "reference"):
        succeeds(
            "train",
            *common,
            "trainer.max_steps=8",
            "data.validation_chars=8000",
            f"backend={backend}",
            f"run_dir={tmp_path / backend}",
        )
    assert np.allclose(*(metrics(tmp_path / name, "train/loss") for name in ("fused", "reference")), rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    """seed=1 optimizer=muon optimizer.lr=0.01 optimizer.betas=[0.5,0.9] optimizer.weight_decay=0 trainer.precision=bf16
    optimizer.clip_norm=null optimizer.schedule=wsd optimizer.warmup_fraction=0.5 optimizer.final_lr_fraction=0.5
    data.seq_len=64 data.batch_tokens=256 data.max_tokens=9000 data.min_document_chars=9000 data.needles.fraction=1
    """.split(),
)
def test_a_setting_changes_the_result(finished, tmp_path, change):
    train(tmp_path, change)
    assert not torch.equal(weights(tmp_path)["embedding.weight"], weights(finished[0])["embedding.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "change"),
    [("optimizer=muon", "optimizer.momentum=0.5"), ("optimizer.schedule=wsd", "optimizer.decay_fraction=0.9")]
    + [
        ("data.needles.fraction=1", f"data.needles.{x}")
        for x in ("tasks=[passkey]", "answer_weight=1", "start_length=100", "curriculum_fraction=0")
    ]
    + [("seed=0", "data.mask_documents=true")],
)
def test_a_dependent_setting_changes_the_result(tmp_path, base, change):
    corpus = "data=files", f"data.path={write_corpus(tmp_path / 'a.jsonl', [prose(15, i) for i in range(200)])}", base
    train(tmp_path / "a", *corpus), train(tmp_path / "b", *corpus, change)
    assert metrics(tmp_path / "a", "train/loss") != metrics(tmp_path / "b", "train/loss")


@each_attention
def test_recomputing_and_a_chunked_loss_change_only_the_memory(attention, monkeypatch):
    (model, _), ids = small_model(attention, "model.layers=4"), random_ids(2, 150)
    batch = Batch(ids, ids.roll(1), torch.rand(2, 150, device=ids.device, dtype=torch.float64), None)
    monkeypatch.setattr("skimlm.model.loss.CHUNK_LOGITS", 50 * 8 * 7)

    def gradients(total):
        return total, *torch.autograd.grad(3 * total, list(model.parameters()))

    losses = torch.nn.functional.cross_entropy(model.train()(ids).mT, batch.targets, reduction="none")
    added = model.training_pass(ids, batch.weights)[1]
    want, peaks = gradients((losses * batch.weights).sum() + (0 if added is None else added)), []
    assert_close(token_losses(model, batch), losses, 1e-6)
    for model.recompute in (False, True):
        for a, b in zip(gradients(training_loss(model, *batch).total), want, strict=True):
            assert_close(a, b, 1e-6)
        peaks.append(peak_bytes(lambda: gradients(training_loss(model, *batch).total), ids.device))
    assert peaks[1] < 0.7 * peaks[0]


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("attention", ["nsa", "sbla"])
def test_a_compiled_run_has_no_break_or_recompile_and_the_same_loss(tmp_path, attention, monkeypatch):
    monkeypatch.setattr("skimlm.training.summary.SAMPLE_TOKENS", 2)
    corpus = write_corpus(tmp_path / "a.jsonl", [prose(5 + i % 30, i) for i in range(200)])
    common = (
        f"attention={attention}",
        "data=files",
        f"data.path={corpus}",
        "data.mask_documents=true",
        "data.batch_tokens=192",
    )
    common += (
        "trainer.max_steps=3",
        "data.validation_chars=100",
        "model.kv_heads=1",
        "trainer.accelerator=auto",
        "trainer.precision=fp32",
    )
    torch.compiler.reset(), torch._dynamo.utils.counters.clear()
    train(tmp_path / "compiled", *common, "backend=fused", "trainer.compile=true", "trainer.validate_every_n_steps=2")
    assert (
        not torch._dynamo.utils.counters["graph_break"] and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    )
    train(tmp_path / "plain", *common, "backend=reference")
    assert np.allclose(
        *(metrics(tmp_path / name, "train/loss", "grad_norm") for name in ("compiled", "plain")), rtol=1e-4
    )


@pytest.mark.parametrize("where", ["gpu", "torch", "numpy"])
def test_running_out_of_memory_names_the_settings_that_help(tmp_path, monkeypatch, where):
    def greedy(*_, **__):
        if where == "gpu":
            raise torch.OutOfMemoryError
        (torch if where == "torch" else np).empty(1 << 55)

    monkeypatch.setattr("skimlm.training.learner.training_loss", greedy)
    code, output = run("train", *QUICK, f"run_dir={tmp_path}")
    assert code == 2 and "trainer.micro_batch_tokens" in output and "trainer.recompute=true" in output


def test_a_compiled_loss_has_chunks_of_one_size(monkeypatch):
    (model, _), ids, sizes = small_model("dense"), random_ids(2, 150), []
    batch = Batch(ids, ids.roll(1), torch.rand(2, 150, device=ids.device, dtype=torch.float64), None)
    monkeypatch.setattr(loss, "chunk_rows", lambda _: 74)
    monkeypatch.setattr(loss, "_compiled_chunk", lambda: lambda x, *rest: sizes.append(len(x)) or loss._chunk(x, *rest))
    padded, plain = training_loss(model, *batch, compiled=True).text, training_loss(model, *batch).text
    assert sizes == [64] * 5
    for a, b in zip(*((x, *torch.autograd.grad(x, list(model.parameters()))) for x in (padded, plain)), strict=True):
        assert_close(a, b, 1e-6)


@pytest.mark.slow
def test_loader_workers_change_nothing(finished, tmp_path):
    train(tmp_path, "data.workers=1")
    assert_same_weights(tmp_path, finished[0])


@pytest.mark.parametrize("schedule", ["cosine", "wsd"])
def test_schedules(schedule):
    config = compose(f"optimizer.schedule={schedule}", "optimizer.lr=1", "optimizer.warmup_fraction=0.1").optimizer
    rates = [learning_rate(config, step, 100) for step in range(1, 101)]
    assert rates[:11] == pytest.approx([*np.arange(1, 11) / 10, 1]) and rates[-1] == pytest.approx(0.1)
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert rates[79] == 1 if schedule == "wsd" else rates[54] + rates[55] == pytest.approx(1.1)
    assert all(0 < learning_rate(config, 1, total) <= 1 for total in (1, 2, 3))


@pytest.mark.slow
def test_every_config_composes():
    for path in (ROOT / "conf").glob("*/*.yaml"):
        if path.parent.name == "suite":
            continue
        needs = {
            "files": ["data.path=x"],
            "hub": ["data.path=x"],
            "extend": ["model.rope_scaling.kind=none"],
        }
        extra = needs.get(path.stem, [])
        assert flatten(compose(f"{path.parent.name}={path.stem}", *extra).plain())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trainer.max_step=3", "did you mean trainer.max_steps"),
        ("+trainer.colour=red", "trainer.colour is not a setting"),
        ("+colour=red", "colour is not a setting"),
        ("attention=dense attention.window=3", "attention.window is not a setting"),
        ("attention=sparse", f"use {', '.join(ATTENTIONS)}"),
        ("experiment=huge", "experiment=huge is unknown"),
        ("block_sizes=big", "use tiny or paper"),
        ("trainer.max_steps=0", "trainer.max_steps=0 is not allowed"),
        ("trainer.devices=many", "trainer.devices=many is not allowed"),
        ("optimizer.lr=fast", "optimizer.lr=fast is not allowed"),
        ("optimizer.lr=nan", "finite"),
        ("seed=1,2", "--multirun"),
        ("seed", "write key=value"),
        ("model.kv_heads=3", "model.heads=4 must be a multiple of model.kv_heads=3"),
        ("model.head_dim=7", "must be even"),
        ("attention.select_count=2", "select_count=2 must be at least 3"),
        ("attention.compressor=conv", "'mlp' or 'pool'"),
        ("attention._target_=os.system", "not part of skimlm"),
        ("attention=sbla attention.max_blocks=2", "attention.max_blocks"),
        ("data=files", "needs a path"),
        ("data.path=corpus", "add data=files"),
        ("data=files data.path=missing/*.txt", "matches no file"),
        ("data.encoding=klingon", "klingon is unknown"),
        ("data.tokenizer=./missing/folder", "cannot be loaded"),
        ("data.seq_len=64 data.needles.fraction=1", "does not fit in 64 tokens"),
        ("needle.every_n_steps=2 needle.lengths=[8]", "more than the length 8"),
        ("trainer.devices=3", "multiple of 576"),
        ("data.encoding=hex", "hex is unknown"),
        ("model=3", "model=3 is unknown"),
        ("attention=null", "attention=null is unknown"),
        ("--seed 3", "write seed=VALUE"),
        ("resume=", "resume is empty"),
        ("data=files data.path=[a,'']", "empty entry"),
        ("resume=a init_from=b", "use one of them"),
        ("trainer.max_steps=true", "trainer.max_steps=True is not allowed"),
        ("attention.window=99999999999999999999", "attention.window"),
        ("model.rope_theta=1 model.rope_scaling={kind:yarn,factor:2,original_length:9}", "model.rope_theta=1"),
        ("resume=nowhere", "nowhere does not exist"),
        ("resume=.", "holds no checkpoint"),
        ("run_dir=/dev/null/run", "not a folder"),
    ],
)
def test_a_bad_setting_stops_with_one_line_and_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal("train", *QUICK, *arguments.split())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_help_and_a_wrong_key_load_no_torch(tmp_path):
    for script, argument in itertools.product(
        ["train", "needle", "generate", "prepare", "compare", "benchmark", "export", "harness", "score"],
        ["--help", "x=1"],
    ):
        command = [sys.executable, "-X", "importtime", ROOT / f"scripts/{script}.py", argument]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == (0 if argument == "--help" else 2) and "| torch" not in result.stderr.replace(
            "  ", ""
        )
        assert argument != "--help" or ("python " in result.stdout and "Settings" in result.stdout)


@pytest.mark.parametrize(
    ("command", "mine", "message"),
    [
        ("needle checkpoint=RUN out=~/mine", "results.csv", "would be overwritten"),
        ("benchmark out=~/mine", "results.json", "would be overwritten"),
        ("compare runs=RUN out=~/mine", "summary.csv", "would be overwritten"),
        ("compare out=~/mine/file", "file", "not a folder"),
        ("harness checkpoint=RUN tasks=[a] out=~/mine/a.json", "a.json", "nothing is overwritten"),
        ("export checkpoint=RUN out=~/mine", "notes.txt", "nothing is overwritten"),
        ("compare attentions=[dense] needle.lengths=[4]", "a", "needle.lengths"),
        ("compare runs=RUN seeds=[5]", "a", "seeds would have no effect"),
        ("compare runs=[]", "a", "runs"),
        ("benchmark levels=[op] phases=[generate]", "a", "nothing to time"),
        ("benchmark peers=[os.getcwd]", "a", "must take one argument"),
        ("generate checkpoint=RUN attention=dense", "a", "convert="),
        ("generate checkpoint=RUN attention.pattern=3", "a", "attention.pattern"),
    ],
)
def test_a_command_refuses_before_any_work_and_touches_no_file(finished, tmp_path, monkeypatch, command, mine, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / mine).write_text("my own")
    assert message in refusal(*command.replace("RUN", str(finished[0])).split())
    assert {path.name for path in tmp_path.rglob("*")} == {"mine", mine}
    assert (tmp_path / "mine" / mine).read_text() == "my own"


def test_trains_help_names_every_setting():
    words = set(re.findall(r"\w+", succeeds("train", "--help")))
    for attention in ATTENTIONS:
        names = {key.rpartition(".")[2] for key in flatten(compose(f"attention={attention}").plain())}
        # These come from a pretrained model's config, or from a group's choice.
        assert names - words <= {"_target_", "source", "vocab_size", *RopeScaling.model_fields}


@pytest.mark.slow
def test_a_moved_run_loads_generates_and_is_evaluated_on_its_own(tmp_path):
    corpus = write_corpus(tmp_path / "my corpus [1], v2.jsonl", [prose(60, i) for i in range(100)])
    tokenizer_folder = write_tokenizer(tmp_path / "tokenizer")
    train(tmp_path / "run", "data=files", f"data.path={corpus}", f"data.tokenizer={tokenizer_folder}")
    shutil.rmtree(tokenizer_folder), corpus.unlink()
    moved = (tmp_path / "run").rename(tmp_path / "moved (é)")
    model, tokenizer = skimlm.load(moved)
    assert (
        not model.training and model.head.weight is model.embedding.weight and model.head.weight.dtype == torch.float32
    )
    assert model(torch.tensor([tokenizer.encode(prose(200))])).isfinite().all()
    assert succeeds("generate", f"checkpoint={moved}", "prompt=hello", "max_new_tokens=3").startswith("hello")
    succeeds("needle", f"checkpoint={moved}", "lengths=[300]", "samples=1", "depths=[0]")
    assert json.loads((moved / "needle/results.json").read_text())["wording"] == "natural"


@pytest.mark.parametrize(
    "prompt",
    [
        "def ",
        "f(x, y=[1]): {a}",
        "${HOME} \\${x} \\",
        'it\'s "漢"\n  next',
        "007",
        "null",
        '"""Doc."""',
        '"Hi," he said',
        "???",
    ],
)
def test_a_prompt_is_taken_as_typed(finished, prompt):
    assert succeeds("generate", f"checkpoint={finished[0]}", f"prompt={prompt}", "max_new_tokens=1").startswith(prompt)


@pytest.mark.slow
@pytest.mark.parametrize("batch_tokens", [1, 1000])
def test_a_batch_prints_what_each_prompt_prints_alone(finished, batch_tokens):
    def text(prompt):
        return succeeds(
            "generate",
            f"checkpoint={finished[0]}",
            f"batch_tokens={batch_tokens}",
            prompt,
            "temperature=0",
            "max_new_tokens=9",
        ).rsplit("\n", 2)[0]

    assert text('prompts=[1.50,"echo ${A}"]') == text("prompt=1.50") + "\n" + "-" * 40 + "\n" + text("prompt=echo ${A}")
    assert "checkpoint is missing" in refusal("generate")
    assert "top_p=2 is not allowed" in refusal("generate", f"checkpoint={finished[0]}", "top_p=2")


def test_streaming_waits_for_whole_characters_and_defuses_escapes(capsys):
    printer = RowPrinter([list("漢字漢".encode())], ByteTokenizer().decode)
    for byte in "🙂\x1b[2Jé".encode():
        printer.add([byte])
    assert capsys.readouterr().out == "漢字漢🙂\\x1b[2Jé"


def wandb_history(folder, key):
    command = [Path(sys.executable).with_name("wandb"), "leet", "history", "--keys", key]
    return "".join(
        subprocess.check_output([*command, one], text=True) for one in sorted(folder.glob("wandb/offline-run-*"))
    )


@pytest.mark.slow
def test_wandb_without_a_key_goes_offline_and_a_resume_keeps_its_run(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    folder = tmp_path / "run"
    assert "logs offline" in train(folder, "logger=wandb")
    succeeds("train", f"resume={folder}", "trainer.max_steps=8")
    succeeds("needle", f"checkpoint={folder}", "samples=1", "depths=[0]", "lengths=[64]")
    assert {file.stem.removeprefix("run-") for file in folder.glob("wandb/offline-run-*/*.wandb")} == {
        json.loads((folder / "run.json").read_text())["wandb_run_id"]
    }
    history = wandb_history(folder, "train/loss")
    assert all(str(loss)[:5] in history for (loss,) in metrics(folder, "train/loss"))
    assert list(folder.glob("wandb/*/files/media/table/samples*")) and list(
        folder.glob("wandb/*/files/media/images/needle/single*")
    )
    assert all(b"select_count" in file.read_bytes() for file in folder.glob("wandb/offline-run-*/*.wandb"))


@pytest.mark.slow
def test_losing_wandb_never_stops_training(tmp_path, monkeypatch):
    def broken(*args, **kwargs):
        raise BrokenPipeError("the service has gone")

    monkeypatch.setattr("wandb.Run.log", broken)
    assert train(tmp_path, "logger=wandb").count("wandb failed (the service has gone)") == 1
    assert len(metrics(tmp_path)) == 6
