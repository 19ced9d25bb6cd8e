"""Stopping, resuming and surviving."""

import errno
import itertools
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

import skimlm
from skimlm.errors import UserError
from skimlm.model.loss import training_loss
from skimlm.runs.checkpoint import Checkpoint
from skimlm.runs.folder import find_checkpoint
from skimlm.training import loop
from tests.helpers import (
    QUICK,
    ROOT,
    assert_close,
    assert_same_weights,
    checkpoint_path,
    each_attention,
    metrics,
    prose,
    refusal,
    run,
    saved_steps,
    succeeds,
    train,
    weights,
    write_corpus,
)

LOG = "step", "train/loss", "val/loss", "lr", "grad_norm", "tokens"
STEP = loop.train_step


def stopped(step, number, *arguments):
    """Signals arrive in the middle of a step."""

    def signalling(learner, batches, finished, passes):
        if finished + 1 == step:
            signal.raise_signal(number)
        return STEP(learner, batches, finished, passes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "train_step", signalling)
        code, output = run("train", *arguments)
    assert code == 128 + number and f"saved at step {step}" in output and "resume=" in output, output


def assert_same_run(a, b):
    assert_same_weights(a, b)
    assert metrics(a, *LOG) == metrics(b, *LOG)


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("unbroken"))
    return folder


@pytest.fixture
def halfway(tmp_path):
    stopped(3, signal.SIGTERM, *QUICK, f"run_dir={tmp_path / 'run'}")
    return tmp_path / "run"


@pytest.mark.slow
@each_attention
@pytest.mark.parametrize(
    "extra",
    [[], ["optimizer=muon", "trainer.micro_batch_tokens=384", "data.workers=1", "data.needles.fraction=0.5"]],
    ids=["plain", "everything"],
)
def test_a_run_stopped_twice_equals_an_unbroken_one(tmp_path, attention, extra):
    settings = [f"attention={attention}", *extra, *(["attention.dropout=0.2"] if attention == "sbla" else [])]
    train(tmp_path / "whole", *settings)
    stopped(1, signal.SIGINT, *QUICK, *settings, f"run_dir={tmp_path / 'broken'}")
    stopped(3, signal.SIGUSR1, f"resume={tmp_path / 'broken'}")
    succeeds("train", f"resume={tmp_path / 'broken'}")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")


@pytest.mark.slow
def test_a_time_limit_stops_and_the_same_command_continues(tmp_path, unbroken):
    command = *QUICK, f"run_dir={tmp_path}", "trainer.max_minutes=1e-9"
    assert [run("train", *command)[0] for _ in range(6)] == [124] * 5 + [0]
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_finished_run_is_left_alone(unbroken):
    before = snapshot(unbroken)
    assert "has finished" in succeeds("train", f"resume={unbroken}") and "has finished" in train(unbroken)
    assert "holds a run with seed=0, not 1" in refusal("train", *QUICK, f"run_dir={unbroken}", "seed=1")
    assert snapshot(unbroken) == before


@pytest.mark.slow
def test_a_run_that_failed_before_its_first_result_starts_again_with_other_settings(tmp_path, unbroken):
    assert "diverged" in run("train", *QUICK, "optimizer.lr=1e39", f"run_dir={tmp_path}")[1]
    train(tmp_path)
    assert_same_run(tmp_path, unbroken)
    shutil.rmtree(tmp_path / "checkpoints")
    assert "holds a run with seed=0" in refusal("train", *QUICK, f"run_dir={tmp_path}", "seed=1")


@pytest.mark.slow
def test_an_extension_that_failed_can_be_dropped(unbroken, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    assert "diverged" in run("train", f"resume={folder}", "trainer.max_steps=9", "optimizer.lr=1e39")[1]
    assert "extension was dropped" in succeeds("train", f"resume={folder}", "trainer.max_steps=6")
    assert_same_run(folder, unbroken)
    assert (folder / "config.yaml").read_text() == (unbroken / "config.yaml").read_text()


@pytest.mark.slow
def test_an_unfinished_run_is_not_called_finished(halfway):
    assert "leaves no step" in refusal("train", f"resume={halfway}", "trainer.max_steps=3")


@pytest.mark.slow
def test_a_lack_of_memory_is_not_taken_for_damage(halfway, monkeypatch):
    load, before = torch.load, snapshot(halfway)

    def short_once(*_, **__):
        monkeypatch.setattr(torch, "load", load)
        torch.empty(1 << 55)

    monkeypatch.setattr(torch, "load", short_once)
    assert "out of memory" in refusal("train", f"resume={halfway}")
    assert snapshot(halfway) == before


@pytest.mark.slow
def test_a_broken_log_line_is_named(halfway):
    log = halfway / "metrics.jsonl"
    log.write_text(log.read_text().replace('{"step": 2', '"step": 2'))
    assert "metrics.jsonl, line 2" in refusal("train", f"resume={halfway}")


def test_a_folder_with_other_files_of_those_names_is_refused(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    assert "would be overwritten" in refusal("train", *QUICK, f"run_dir={tmp_path}")
    assert os.listdir(tmp_path) == ["metrics.jsonl"]


@pytest.mark.slow
def test_an_earlier_checkpoint_branches_into_a_new_folder(unbroken):
    before = snapshot(unbroken)
    succeeds("train", f"resume={checkpoint_path(unbroken, 2)}")
    assert_same_run(branch := unbroken.with_name(f"{unbroken.name}-from-2"), unbroken)
    assert (
        snapshot(unbroken) == before and find_checkpoint(branch).wandb_run_id != find_checkpoint(unbroken).wandb_run_id
    )
    assert "would be overwritten" in refusal("train", f"resume={checkpoint_path(unbroken, 2)}", f"run_dir={unbroken}")


@pytest.mark.slow
def test_a_lone_checkpoint_resumes(unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    succeeds("train", f"resume={shutil.copy(checkpoint_path(unbroken, 4), tmp_path)}")
    assert_same_weights(tmp_path / "runs/nsa-from-4", unbroken)


@pytest.mark.slow
def test_overrides_are_applied_and_remembered(halfway):
    stopped(
        4,
        signal.SIGTERM,
        f"resume={halfway}",
        "optimizer.lr=0.5",
        "optimizer.final_lr_fraction=1",
        "trainer.max_steps=7",
    )
    succeeds("train", f"resume={halfway}", "attention=nsa")
    assert metrics(halfway, "step", "lr")[3:] == [[step, 0.5] for step in range(4, 8)]
    succeeds("train", f"resume={halfway}", "trainer.max_steps=8", "optimizer.lr=0.003")  # the default, typed
    assert metrics(halfway, "lr")[-1] == [0.003]


@pytest.mark.slow
def test_overrides_outlive_a_kill_before_the_next_checkpoint(halfway, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop, "train_step", lambda *_: 1 / 0)
        run("train", f"resume={halfway}", "trainer.max_steps=8")
    succeeds("train", f"resume={halfway}")
    assert len(metrics(halfway)) == 8


@pytest.mark.slow
def test_other_accumulation_changes_only_the_rounding(halfway, unbroken):
    succeeds("train", f"resume={halfway}", "trainer.micro_batch_tokens=192")
    assert_same_weights(halfway, unbroken, 1e-5)


@pytest.mark.slow
def test_overrides_that_cannot_apply_are_refused_by_name(halfway):
    before = snapshot(halfway)
    overrides = """model.dim=64 model=tiny attention=dense attention.window=8 block_sizes=paper seed=1 optimizer=muon
        data.tokenizer=gpt2 data.seq_len=64 data.max_tokens=9000 trainer.max_steps=2
        +optimizer.x=1 pattern=[nsa,dense]"""
    for override in overrides.split():
        assert override.partition("=")[0].lstrip("+").replace("block_sizes", "attention") in refusal(
            "train", f"resume={halfway}", override
        )
    assert snapshot(halfway) == before


@pytest.mark.slow
def test_moved_data_is_accepted_and_changed_data_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = write_corpus(tmp_path / "a.jsonl", texts := [prose(60, i) for i in range(100)])
    stopped(2, signal.SIGTERM, *QUICK, "data=files", "data.path=a.jsonl", "run_dir=run")
    monkeypatch.chdir("run")
    write_corpus(corpus, [*texts[:-1], texts[-1].upper()])
    assert "a.jsonl has changed" in refusal("train", "resume=.")
    succeeds("train", "resume=.", f"data.path={write_corpus(tmp_path / 'b.jsonl', texts)}")
    assert saved_steps(tmp_path / "run")[-1] == 6


@pytest.mark.slow
@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied"])
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(halfway, unbroken, damage):
    path = checkpoint_path(halfway, 3)
    content = bytearray(path.read_bytes())
    content[content.index(weights(path)["embedding.weight"].numpy().tobytes()) + 99] ^= 1
    path.write_bytes({"cut": content[:-100], "flipped": content, "emptied": b""}[damage])
    assert "step_000003.ckpt is damaged" in succeeds("train", f"resume={halfway}")
    assert_same_run(halfway, unbroken)
    assert path.with_suffix(".damaged").exists()


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_whole(halfway, unbroken):
    """A limit on file size fails a write midway, as a full disk does."""
    limits, kept = resource.getrlimit(resource.RLIMIT_FSIZE), snapshot(halfway / "checkpoints")
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        code, output = run("train", f"resume={halfway}", "checkpoint.keep=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and os.strerror(errno.EFBIG) in output and "free some space" in output
    assert snapshot(halfway / "checkpoints") == kept
    succeeds("train", f"resume={halfway}")
    assert_same_run(halfway, unbroken)


@pytest.mark.slow
def test_the_latest_and_the_best_checkpoints_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "skimlm.training.validation.validate", lambda m: {"val/loss": abs(m.step - 2.0), "val/bits_per_byte": 0}
    )
    train(tmp_path, "checkpoint.keep=2", "checkpoint.every_n_steps=1", "trainer.validate_every_n_steps=1")
    assert saved_steps(tmp_path) == [2, 5, 6]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("poison", ["loss", "gradient"])
def test_a_nonfinite_step_is_skipped_and_a_streak_stops_the_run(tmp_path, monkeypatch, optimizer, poison):
    def poisoned(*arguments, compiled):
        loss = training_loss(*arguments)
        if next(steps) not in bad_steps:
            return loss
        if poison == "gradient":
            loss.text.register_hook(lambda gradient: gradient * torch.nan)
        return loss._replace(text=loss.text + (torch.inf if poison == "loss" else 0))

    steps = itertools.count(1)
    monkeypatch.setattr("skimlm.training.learner.training_loss", poisoned)
    bad_steps = [3]
    assert "step 3: the loss is" in train(tmp_path, f"optimizer={optimizer}", "trainer.max_steps=3")
    before, after = (Checkpoint.read(checkpoint_path(tmp_path, step)) for step in (2, 3))
    torch.testing.assert_close(
        (after.state_dict, after.optimizer_state), (before.state_dict, before.optimizer_state), rtol=0, atol=0
    )
    bad_steps = range(5, 99)
    code, output = run("train", f"resume={tmp_path}", "trainer.max_steps=50")
    assert code == 2 and "not been finite since step 5" in output and saved_steps(tmp_path)[-1] == 4


@pytest.mark.slow
def test_two_slurm_jobs_in_one_folder_each_resume_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_NTASKS", "1")
    for job, step in (("11", 1), ("12", 3)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        stopped(step, signal.SIGUSR1, *QUICK)
    for job, step in (("11", 1), ("12", 3)):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        assert f"from step {step}" in succeeds("train", *QUICK)
    assert len(os.listdir("runs")) == 2


def start(*arguments):
    command = [sys.executable, ROOT / "train.py", *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )


def wait_for_step(process, folder, step):
    deadline = time.monotonic() + 120
    while len(metrics(folder)) < step:
        assert process.poll() is None and time.monotonic() < deadline, process.stdout.read()
        time.sleep(0.005)


@pytest.mark.slow
def test_kills_at_random_times_lose_nothing(tmp_path):
    """SKIMLM_KILLS=50 runs the long form."""
    kills, rng = int(os.environ.get("SKIMLM_KILLS", 3)), random.Random(0)
    settings = [
        *QUICK,
        f"trainer.max_steps={12 * kills + 30}",
        "checkpoint.every_n_steps=1",
        "checkpoint.keep=1",
        "attention=window",
    ]
    folder = tmp_path / "killed"
    for kill in range(kills):
        process = start(*settings, f"run_dir={folder}")
        wait_for_step(process, folder, len(metrics(folder)) + 2)
        if kill == 0:
            os.kill(process.pid, signal.SIGSTOP)
            assert "another process is training" in refusal("train", f"resume={folder}")
            os.kill(process.pid, signal.SIGCONT)
        time.sleep(rng.random() * 0.05)
        process.kill(), process.communicate()
        assert all(Checkpoint.read(checkpoint_path(folder, step)).global_step == step for step in saved_steps(folder))
        assert saved_steps(folder)[-1] >= len(metrics(folder)) - 1
    for name in ("killed", "whole"):
        process = start(*settings, f"run_dir={tmp_path / name}")
        assert process.communicate() and process.returncode == 0
    assert_same_run(folder, tmp_path / "whole")
    assert not list(folder.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("saved", [False, True], ids=["before a checkpoint", "after one"])
def test_a_killed_run_keeps_its_wandb_id(tmp_path, saved):
    settings = *QUICK, "logger=wandb", "trainer.max_steps=60", f"checkpoint.every_n_steps={2 if saved else 60}"
    process = start(*settings, "attention=window", f"run_dir={tmp_path}")
    wait_for_step(process, tmp_path, 4)
    os.killpg(process.pid, signal.SIGKILL), process.communicate()
    assert bool(saved_steps(tmp_path)) == saved
    succeeds("train", *settings, "attention=window", f"run_dir={tmp_path}")
    ids = [folder.name.split("-")[3] for folder in tmp_path.glob("wandb/offline-run-*")]
    assert ids == [find_checkpoint(tmp_path).wandb_run_id] * 2


@pytest.mark.slow
@each_attention
def test_released_checkpoints_still_open(attention, tmp_path):
    folder = ROOT / "tests/checkpoints/v1"
    if not (folder / f"{attention}.ckpt").exists():
        pytest.skip("this attention is newer than the format")
    model, _ = skimlm.load(folder / f"{attention}.ckpt")
    assert_close(model(torch.arange(200)[None])[0, -1], torch.load(folder / "logits.pt")[attention], 1e-5)
    settings = "data=files", f"data.path={folder / 'corpus.txt'}", "trainer.max_steps=3", f"run_dir={tmp_path}"
    assert "from step 2" in succeeds("train", f"resume={folder / attention}.ckpt", *settings)


@pytest.mark.slow
def test_a_strangers_checkpoint_runs_no_code(unbroken, tmp_path):
    content, path, marker = (
        torch.load(checkpoint_path(unbroken, 6), weights_only=True),
        tmp_path / "x.ckpt",
        tmp_path / "ran",
    )

    def refused(message, **changes):
        torch.save(content | changes, path)
        with pytest.raises(UserError, match=message):
            skimlm.load(path)

    def attention(**settings):
        return content["config"] | {"attention": content["config"]["attention"] | settings}

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    refused("more than tensors", extra=Payload())
    refused("not part of skimlm", config=attention(_target_="os.mkdir"))
    refused("must be a subclass", config=attention(_target_="skimlm.model.attention.nsa.torch.Size"))
    refused(r"attention\.window", config=attention(window={"_target_": "os.mkdir", "path": str(marker)}))
    refused("format version 3", format_version=3)
    assert not marker.exists()


@pytest.mark.slow
def test_no_key_is_written_down(tmp_path, monkeypatch):
    for name in ("WANDB_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, "5ec2e7" * 6 + "abcd")
    train(tmp_path, "logger=wandb")
    assert [path for path, (_, content) in snapshot(tmp_path).items() if b"5ec2e7" in content] == []
