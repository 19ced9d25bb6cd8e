"""skimlm from Python, and a user's own callbacks and loggers."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import hydra
import pytest
import torch
from hydra.core.global_hydra import GlobalHydra

import skimlm
from skimlm.errors import UserError
from skimlm.evaluation.loss import token_losses
from tests.helpers import QUICK, ROOT, assert_close, metrics, random_ids, refusal, small_model, succeeds, train
from tests.test_resume import assert_same_run

EVENTS = []


class Notes:
    def __init__(self, name):
        self.name = name

    def on_train_start(self, run):
        EVENTS.append((self.name, "start", run.step))

    def on_step_end(self, run, loss):
        EVENTS.append((run.step, loss.item()))

    def on_train_end(self):
        EVENTS.append("end")


class Interrupts:
    def on_step_end(self):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EVENTS.clear()


@pytest.mark.slow
def test_train_takes_what_the_command_takes_and_returns_the_run(tmp_path):
    train("command", "attention=window", "attention.window=9", "optimizer.betas=[0.8,0.9]", "optimizer.clip_norm=null")
    settings = dict(
        attention="window", optimizer={"betas": (0.8, 0.9), "clip_norm": None}, run_dir=tmp_path / "a [1], b"
    )
    with hydra.initialize_config_module("skimlm.conf", version_base="1.3"):  # as in a Hydra application of the caller's
        run = skimlm.train(*QUICK, "attention.window=9", **settings)
        assert GlobalHydra.instance().is_initialized()
    assert_same_run(run.path, tmp_path / "command")
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(skimlm.train, resume=run, trainer={"max_steps": 7}).result() == run
    assert run.read_metrics()[-1]["step"] == 7 and next(skimlm.load(run)[0].attentions()).local_reach == 8


@pytest.mark.slow
def test_train_raises_for_a_mistake_and_for_ctrl_c_but_not_for_its_time_limit():
    with pytest.raises(UserError, match=r"did you mean trainer\.max_steps"):
        skimlm.train(trainer={"max_step": 3})
    with pytest.raises(KeyboardInterrupt):
        skimlm.train(*QUICK, run_dir="run", trainer={"callbacks": [{"_target_": f"{__name__}.Interrupts"}]})
    assert skimlm.train(resume="run", trainer={"callbacks": [], "max_minutes": 1e-9}).saved_steps() == [1, 2]


@pytest.mark.slow
def test_train_starts_several_ranks_without_running_its_caller_again():
    run = skimlm.train(*QUICK, "attention=dense", "trainer.max_steps=2", trainer={"devices": 2})
    assert run.read_about()["devices"] == 2 and run.saved_steps() == [2]


@pytest.mark.slow
def test_the_documented_names_work_after_a_bare_import():
    names = "model.ops.nsa_attention", "model.generation.generate", "evaluation.loss.token_losses"
    program = f"import skimlm; {'; '.join(f'skimlm.{name}' for name in names)}; assert not hasattr(skimlm, 'nothing')"
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_token_losses_takes_plain_ids():
    model, ids = small_model("nsa")[0], random_ids(2, 40)
    want = torch.nn.functional.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], reduction="none")
    assert_close(token_losses(model, ids), want)
    assert_close(token_losses(model, ids[0].tolist()), want[0])
    with pytest.raises(UserError, match="two tokens or more"):
        token_losses(model, [1])


@pytest.mark.slow
def test_a_callback_is_called_and_one_from_a_checkpoint_needs_trust():
    output = train("run", "attention=dense", f"trainer.callbacks=[{{_target_:{__name__}.Notes,name:mine}}]")
    assert [("mine", "start", 0), *map(tuple, metrics("run", "step", "train/loss")), "end"] == EVENTS
    assert "trainer.max_steps=12 trust_code=true" in output
    EVENTS.clear()
    for source in ("run", "run/checkpoints/step_000002.ckpt"):
        assert "trust_code=true" in refusal("train", f"resume={source}", "trainer.max_steps=7")
    assert not EVENTS
    succeeds("train", "resume=run", "trainer.max_steps=7", "trust_code=true")
    assert EVENTS[0] == ("mine", "start", 6)
    assert "cannot be built" in refusal("train", *QUICK, "trainer.loggers=[{_target_:no.such.Logger}]")


@pytest.mark.slow
def test_tensorboard_gets_the_metrics():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(
        "run", "attention=dense", "trainer.loggers=[{_target_:lightning.fabric.loggers.TensorBoardLogger,root_dir:tb}]"
    )
    found = events.EventAccumulator("tb/lightning_logs/version_0").Reload().Scalars("train/loss")
    assert [[event.step, pytest.approx(event.value)] for event in found] == metrics("run", "step", "train/loss")
