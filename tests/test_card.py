"""`.ci/gpu`, on stand-ins for its tests and tools."""

import os
import subprocess
import sys

import pytest

from tests import card, card_page
from tests.helpers import ROOT, succeeds

MACHINE = {"hardware": "a card", "triton": "3.6.0"}


@pytest.fixture(autouse=True)
def outside_this_pytest(monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


@pytest.mark.slow
def test_a_stage_that_is_killed_keeps_what_it_found(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import os, signal\n"
        "def test_right(): pass\n"
        "def test_wrong(): raise ValueError('dq is off ``` <b>')\n"
        "def test_killed(): os.kill(os.getpid(), signal.SIGKILL)\n"
    )
    options = "-p", "tests.conftest", f"--rootdir={tmp_path}"
    tests = card.Stage("tests", [sys.executable, "-m", "pytest", *options, tmp_path / "test_some.py"])
    endless = card.Stage("benchmark", ["sh", "-c", "echo so far; sleep 1000"])
    card.run_together([tests], 200, tmp_path)
    card.run_together([endless], 1, tmp_path)
    page = card_page.render(MACHINE, [tests, endless], tmp_path)
    assert "| 1 passed, 1 failed, 1 unfinished |" in page and "| benchmark | cut off |" in page and "so far" in page
    assert "````\nfailed: test_some.py::test_wrong ValueError: dq is off ``` <b>\n" in page and "3.6.0" in page


@pytest.mark.parametrize(
    ("tool", "outcome"),
    [
        ("echo '========= Error: Device not supported'; exit 1", "refused by this machine"),
        ("case $* in *sanitized*) echo '========= Invalid __global__ read'; exit 1; esac", "FAILED"),
    ],
)
def test_a_machine_that_refuses_the_sanitizer_is_told_from_a_fault(tmp_path, monkeypatch, tool, outcome):
    (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{tool}\n")
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    card.run_together([stage := card.sanitizer_stage()], 60, tmp_path)
    page = card_page.render(MACHINE, [stage], tmp_path)
    assert f"| sanitizer | {outcome} |" in page and "## sanitizer\n\n```\n========= " in page


def test_the_page_holds_the_goals_and_times_of_a_benchmark_that_ran_out_of_time(tmp_path):
    succeeds("benchmark", "suite=goals", "tune=[]", "max_minutes=1e-9", f"out={tmp_path}")
    page = card_page.render(MACHINE, [], tmp_path)
    assert page.count("not measured") == 28 and "nsa at 8,192 and 16,384" in page


@pytest.mark.slow
def test_the_markers_choose_the_faults_that_only_a_card_can_show():
    command = card.pytest_command("gpu", "--collect-only", "-m", "gpu or whole_card")
    chosen = subprocess.check_output(command, cwd=ROOT, text=True)
    for name in ("two_billion", "very_negative_logits", "bfloat16_matches_the_oracle[64/4/128]", "in_a_cuda_graph"):
        assert name in chosen
