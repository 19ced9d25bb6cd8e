"""Saying beforehand what a run will cost. No test looks at a speed."""

import os
import re
import sys

import pytest
import torch

from skimlm.data.tokenizer import ByteTokenizer
from skimlm.errors import is_out_of_memory
from skimlm.model.loss import training_loss
from skimlm.system.hardware import memory_size, refusing_excess_memory
from skimlm.system.terminal import size
from skimlm.training.dry_run import estimate
from skimlm.training.placement import Placement
from skimlm.training.rehearsal import Measured
from tests.helpers import QUICK, compose, prose, refusal, run, succeeds, train, write_corpus
from tests.test_devices import finish
from tests.test_resume import assert_same_run, snapshot, start


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("skimlm.training.dry_run.SECONDS", 0)


def row(output, name):
    return re.search(rf"^{name}  +(.*)", output, re.MULTILINE)[1]


def limit_memory(monkeypatch, fits):
    def limited(model, *batch, compiled):
        if not fits(len(batch[0]), model.recompute):
            raise RuntimeError("CUDA error: out of memory")
        return training_loss(model, *batch, compiled)

    monkeypatch.setattr("skimlm.training.learner.training_loss", limited)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_it_reads_and_writes_nothing_and_knows_the_sizes(tmp_path, monkeypatch, optimizer):
    corpus = write_corpus(tmp_path / "a.jsonl", [prose(300, i) for i in range(100)])
    settings = *QUICK, f"optimizer={optimizer}", "model.dim=512", "data=files", f"data.path={corpus}", "run_dir=run"
    with monkeypatch.context() as patch:
        patch.delattr("skimlm.data.sources.Files.texts")
        output = succeeds("train", *settings, "dry_run=true")
    assert os.listdir() == ["a.jsonl"] and "tokens per second" in output and "at the peak" in output
    succeeds("train", *settings)
    (store,), checkpoints = tmp_path.glob("cache/stores/*/train.bin"), list(tmp_path.glob("run/checkpoints/*"))
    kilobytes = float(re.match(r"about (\d+) kB", row(output, "store"))[1])
    assert kilobytes == pytest.approx(store.stat().st_size / 1e3, rel=0.05)
    count, megabytes = re.search(r"(\d+) checkpoints of ([\d.]+) MB", output).groups()
    assert int(count) == len(checkpoints)
    assert float(megabytes) == pytest.approx(checkpoints[0].stat().st_size / 1e6, rel=0.05)
    assert f"{size(store.stat().st_size)} for" in succeeds("prepare", *settings, "dry_run=true")


@pytest.mark.slow
def test_data_that_is_not_there_is_not_asked_for():
    assert "matches no file" in row(succeeds("train", *QUICK, "dry_run=true", "data=files", "data.path=x"), "store")
    hub = "data=hub", "data.path=no/such", "data.max_tokens=1e9"
    assert row(succeeds("train", *QUICK, "dry_run=true", *hub), "store").startswith("up to 2.0 GB")


def test_the_time_adds_up_the_steps_that_are_left():
    config = compose("trainer.max_steps=1050", "data.validation_chars=40000")
    measured = Measured(Placement.of(config), 5, 10**9, 32.0, 2.0, 0.5, 10**8)
    rows, totals = estimate(measured, config, ByteTokenizer(), first_step=250)
    validations, batches = 9, 10
    assert totals == (800 * 2 + validations * batches * 0.5 + 30, 5 * 10**8)
    assert dict(rows)["speed"] == "2,048 tokens per second" and dict(rows)["time"].startswith("about 28 min")


@pytest.mark.slow
def test_a_resume_is_estimated_and_left_as_it_is(tmp_path):
    train("run")
    before = snapshot(tmp_path)
    assert "4 steps of" in row(succeeds("train", "resume=run", "trainer.max_steps=10", "dry_run=true"), "time")
    assert snapshot(tmp_path) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fits", "advice"),
    [
        (lambda rows, _: rows <= 3, "trainer.micro_batch_tokens=384"),
        (lambda _, recompute: recompute, "trainer.micro_batch_tokens=192 trainer.recompute=true"),
    ],
)
def test_it_finds_settings_that_fit(monkeypatch, fits, advice):
    limit_memory(monkeypatch, fits)
    assert f"Add {advice}:" in succeeds("train", *QUICK, "dry_run=true")
    assert "A sample" in train("run", *advice.split())


@pytest.mark.slow
def test_it_says_when_nothing_fits(monkeypatch):
    limit_memory(monkeypatch, lambda *_: False)
    assert "even with one sequence" in refusal("train", *QUICK, "dry_run=true")


@pytest.mark.slow
def test_a_step_is_tried_before_a_long_tokenising_and_changes_nothing(monkeypatch):
    settings = "attention=sbla", "attention.dropout=0.2", "data.max_tokens=50000"
    monkeypatch.setattr("skimlm.training.run.LONG_TOKENISING", 40_000)
    with monkeypatch.context() as patch:
        limit_memory(patch, lambda rows, _: rows == 1)
        code, output = run("train", *QUICK, *settings)
    assert code == 2 and "it does with trainer.micro_batch_tokens=192" in output and not os.listdir()
    assert "Trying a step" in train("tried", *settings) and "Trying a step" not in train("stored", *settings)
    assert_same_run("tried", "stored")


@pytest.mark.slow
def test_a_comparison_adds_up_its_runs():
    output = succeeds("compare", *QUICK, "attentions=[dense]", "seeds=[0,1,2]", "dry_run=true")
    assert "All 3 runs" in output and not os.listdir()
    assert "dry_run would have no effect" in refusal("compare", "runs=x", "dry_run=true")


@pytest.mark.slow
def test_sharded_ranks_rehearse_together():
    output = finish(start(*QUICK, "trainer=fsdp", "trainer.devices=2", "dry_run=true"))
    assert output.count("tokens per second") == 1 and row(output, "device").startswith("2 × ") and not os.listdir()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux kills a process for the memory that it was granted")
def test_a_cpu_refuses_memory_that_it_lacks():
    cpu = torch.device("cpu")
    with pytest.raises(RuntimeError) as caught, refusing_excess_memory(cpu, 1):
        [torch.empty(memory_size(cpu) // 4, dtype=torch.uint8) for _ in range(5)]
    assert is_out_of_memory(caught.value)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("out of resource: shared memory, Required: 232448", False),
        ("notes/out of memory.txt is damaged", False),
    ],
)
def test_a_lack_of_memory_is_recognised_in_each_librarys_words(message, expected):
    assert is_out_of_memory(RuntimeError(message)) == expected
