"""Terminals that close, pipes that break, processes that race and odd surroundings cost no work."""

import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from skimlm.runs.folder import find_checkpoint
from skimlm.system.paths import lock, replacing
from skimlm.training import plan
from tests.helpers import QUICK, ROOT, checkpoint_path, metrics, prose, refusal, saved_steps, succeeds, train

LONG = [*QUICK, "attention=dense", "trainer.max_steps=100000", "checkpoint.every_n_steps=100000"]
FEW_NEEDLES = "needle.samples=1", "needle.depths=[0]", "needle.lengths=[64]"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"), "attention=dense", *FEW_NEEDLES)
    return folder


def launch(script, *arguments, hang_up=signal.SIG_DFL, **options):
    command = [sys.executable, ROOT / f"scripts/{script}.py", *map(str, arguments)]
    return subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGHUP, hang_up), **options)


def wait_for(process, folder, steps):
    deadline = time.monotonic() + 120
    while len(metrics(folder)) < steps:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run(tmp_path):
    terminal, its_end = pty.openpty()
    process = launch("train", *LONG, "run_dir=run", stdout=its_end, stderr=its_end)
    os.close(its_end)
    wait_for(process, "run", 2)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    assert process.wait(60) == 129 and saved_steps(tmp_path / "run") == [len(metrics("run"))]


@pytest.mark.slow
def test_training_outlives_its_reader_and_a_ctrl_c_still_saves(tmp_path):
    process = launch("train", *LONG, "run_dir=run", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.stdout.close()
    wait_for(process, "run", len(metrics("run")) + 7)  # past two validations, which print
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130 and saved_steps(tmp_path / "run") == [len(metrics("run"))]


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no device that is always full")
def test_a_comparison_under_nohup_outlives_a_hang_up_and_a_full_log(tmp_path):
    settings = *QUICK, *FEW_NEEDLES, "attentions=[dense]", "trainer.max_steps=40", "out=out"
    with open("/dev/full", "w") as log:
        process = launch("compare", *settings, hang_up=signal.SIG_IGN, stdout=log, stderr=log)
    wait_for(process, "out/dense-seed0", 1)
    process.send_signal(signal.SIGHUP)
    assert process.wait(120) == 0 and (tmp_path / "out/report.html").exists()


@pytest.mark.slow
def test_every_checkpoint_at_which_a_run_finished_is_kept(finished, tmp_path):
    shutil.copytree(finished, "run")
    for steps in (9, 14):
        succeeds("train", "resume=run", f"trainer.max_steps={steps}", "checkpoint.keep=1")
    assert saved_steps(tmp_path / "run") == [6, 9, 14]


def test_a_resume_holds_the_lock_before_it_reads(finished, tmp_path, monkeypatch):
    shutil.copytree(finished, "run")
    probe = "from skimlm.system.paths import Path, lock; raise SystemExit(lock(Path('run/.lock'), False) is None)"

    def reading(path):
        locked.append(subprocess.run([sys.executable, "-c", probe], env=os.environ | {"PYTHONPATH": ROOT}).returncode)
        return find_checkpoint(path)

    locked = []
    monkeypatch.setattr(plan, "find_checkpoint", reading)
    succeeds("train", "resume=run")
    assert locked == [1]


def test_two_writers_of_one_file_do_not_collide(tmp_path):
    with replacing(tmp_path / "a") as first, replacing(tmp_path / "a") as second:
        first.write(b"first"), second.write(b"second, and longer")
    assert os.listdir() == ["a"] and (tmp_path / "a").read_text() == "first"


@pytest.mark.slow
def test_a_second_needle_command_waits_for_the_first(finished, tmp_path):
    with lock(tmp_path / "out/.lock", wait=False):
        process = launch("needle", f"checkpoint={finished}", "out=out", stdout=subprocess.PIPE, text=True)
        assert any("Waiting for another process" in line for line in process.stdout)
        assert os.listdir("out") == [".lock"]
    assert "Wrote" in process.communicate()[0] and process.returncode == 0


def test_a_checkpoint_without_its_optimizer_generates_but_does_not_resume(finished):
    content = torch.load(checkpoint_path(finished, 4))
    del content["optimizer_state"]
    torch.save(content, "slim.ckpt")
    assert succeeds("generate", "checkpoint=slim.ckpt", "prompt=a", "max_new_tokens=2").startswith("a")
    assert "use init_from=" in refusal("train", "resume=slim.ckpt")
    del content["config"]
    torch.save(content, "slim.ckpt")
    assert "has lost its config" in refusal("generate", "checkpoint=slim.ckpt")


def test_an_emoji_may_be_escaped_as_json_does(finished):
    command = "generate", f"checkpoint={finished}", "max_new_tokens=1"
    assert succeeds(*command, f"prompts={json.dumps(['a🙂'])}").startswith("a🙂")
    assert "half of a character" in refusal(*command, 'prompts=["\\ud83d"]')


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems take only UTF-8 names")
def test_an_ascii_locale_and_latin_1_file_names(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    (tmp_path / name).mkdir()
    (tmp_path / name / f"{name}.txt").write_text(f"漢 {prose(2000)}")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for command in (
        ("train", *QUICK, "attention=dense", "data=files", f"data.path={name}", "run_dir=ré"),
        ("generate", "checkpoint=ré", "prompt=漢", "max_new_tokens=1"),
    ):
        process = launch(*command, env=ascii_only, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        output = process.communicate()[0]
        assert process.returncode == 0, output
    assert output.startswith("\\u6f22") and "from step 6" in succeeds("train", "resume=ré", "trainer.max_steps=7")


@pytest.mark.slow
def test_read_only_runs_are_compared_and_a_read_only_cache_is_named(finished, tmp_path, monkeypatch):
    """The tests may run as root, whom no permission stops."""
    access, before = os.access, sorted(finished.rglob("*"))
    closed = str(finished), str(tmp_path / "home")
    monkeypatch.setattr(
        os, "access", lambda path, mode: access(path, mode) and not (mode == os.W_OK and str(path).startswith(closed))
    )
    succeeds("compare", f"runs={finished}", "out=report")
    assert sorted(finished.rglob("*")) == before and list(tmp_path.glob("report/needle/*/results.json"))
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("SKIMLM_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert "SKIMLM_CACHE" in refusal("train", *QUICK)
