import gc
import json
import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from hydra.core.global_hydra import GlobalHydra
from hypothesis import Phase, settings

from skimlm.model.ops import backend

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    if find_spec("triton"):
        from tests.interpreter import quicken

        quicken()
gc.set_threshold(50_000)  # torch and transformers hold so many objects that each collection is slow
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_UPDATE_DOWNLOAD_COUNTS="0")
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:  # the hub's client overflows on one of over 24 days
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None, phases=[Phase.generate]
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SKIMLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def self_check(request, monkeypatch, tmp_path_factory):
    """A test holds the kernels to the oracle itself, and a self-check for each of its shapes would double its time."""
    if not request.node.get_closest_marker("self_checking"):
        monkeypatch.setattr(backend, "_self_check", passes)
        return
    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(backend, "failed_checks", [])
    if selfcheck := sys.modules.get("skimlm.model.ops.selfcheck"):
        selfcheck.failure.cache_clear()


@pytest.fixture
def in_one_process(monkeypatch):
    """A comparison's runs train here, and the fixture lists their settings. A process for each would take 7 s."""
    from tests.helpers import run

    started = []

    def start(overrides, variables, log=None):
        started.append(overrides)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GlobalHydra.instance(), "hydra", None)
            for name, value in variables.items():
                patch.setenv(name, value)
            code, output = run("train", *overrides)
        log.write(output.encode()) if log else print(output)
        return SimpleNamespace(poll=lambda: code, wait=lambda: code, send_signal=passes)

    monkeypatch.setattr("skimlm.training.processes.start", start)
    monkeypatch.setattr("skimlm.comparison.timing.FEWEST_ROUNDS", 2)
    return started


def passes(*_):
    return None


def note_finding(test, outcome, detail=""):
    """For `.ci/gpu`, which may kill pytest before it reports."""
    if "SKIMLM_FINDINGS" in os.environ and "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["SKIMLM_FINDINGS"], "a") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, "detail": detail}) + "\n")


def pytest_runtest_logstart(nodeid):
    note_finding(nodeid, "unfinished")


def pytest_runtest_logreport(report):
    if report.skipped:
        note_finding(report.nodeid, "skipped", report.longrepr[2])
    elif report.failed:
        crash = getattr(report.longrepr, "reprcrash", None)
        note_finding(report.nodeid, "failed", (crash.message if crash else str(report.longrepr))[:400])
    elif report.when == "call":
        note_finding(report.nodeid, "passed")
