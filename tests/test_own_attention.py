"""The example of docs/own-attention.md, from a folder outside the project."""

import os
import re
import subprocess
import sys

import pytest
import torch

import skimlm
from skimlm.errors import UserError
from tests.helpers import QUICK, ROOT, assert_close, compose, refusal, small_model, succeeds, train
from tests.test_pretrained import needs_sparse_exports

OWN = "--config-dir", "my_conf", "trust_code=true"


def write_example(folder):
    page = (ROOT / "docs/own-attention.md").read_text()
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)


@pytest.fixture(autouse=True)
def in_the_users_folder(tmp_path, monkeypatch):
    write_example(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))


@pytest.mark.slow
def test_it_passes_the_contract_tests(tmp_path):
    chosen = "quest and not fused and not chunking and not short_length"
    command = [sys.executable, "-m", "pytest", "-q", "tests/test_attention_contract.py", "-k", chosen]
    environment = os.environ | {"SKIMLM_CONFIG_DIR": str(tmp_path / "my_conf")}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and int(re.search(r"(\d+) passed", result.stdout)[1]) > 12, result.stdout


@pytest.mark.slow
def test_a_comparison_hands_it_to_the_processes_that_train():
    grid = "needle.lengths=[200]", "needle.depths=[0.5]", "needle.samples=1"
    assert "quest" in succeeds("compare", *OWN, *QUICK, *grid, "attentions=[quest]", "trainer.max_steps=1", "out=out")


@pytest.mark.slow
def test_every_next_command_trusts_it_and_an_export_loads_only_if_trusted():
    needs_sparse_exports()
    import transformers

    printed = train("run", *OWN, "attention=quest") + train("run", *OWN, "attention=quest")
    commands = re.findall(r"python .*|skimlm-.*", printed)
    assert len(commands) == 4 and all(command.endswith("trust_code=true") for command in commands)
    assert "pass trust_code=true" in refusal("export", "checkpoint=run", "out=export")
    assert "trust_code=True" in succeeds("export", "checkpoint=run", "out=export", "trust_code=true")

    ids = torch.arange(200)[None]
    want = skimlm.load("run", trust_code=True)[0](ids)
    assert_close(skimlm.load("export", trust_code=True)[0](ids), want)
    assert_close(transformers.AutoModelForCausalLM.from_pretrained("export", trust_code=True)(ids).logits, want)
    config = transformers.AutoConfig.from_pretrained("export")
    config.trust_code = True  # as a stranger might write into it
    config.save_pretrained("export")
    for load in (skimlm.load, transformers.AutoModelForCausalLM.from_pretrained):
        with pytest.raises(UserError, match="not part of skimlm"):
            load("export")


def test_a_setting_of_its_own_may_be_named_picks(tmp_path):
    (tmp_path / "picky.py").write_text(
        "from skimlm.model.attention.window import Window\n"
        "class Picky(Window):\n"
        "    def __init__(self, config, *, window, picks): super().__init__(config, window=window * picks)\n"
    )
    model, _ = small_model("window", "attention._target_=picky.Picky", "+attention.picks=3")
    assert next(model.attentions()).local_reach == 95


def test_the_folder_reaches_help_messages_and_python(tmp_path, monkeypatch):
    (tmp_path / "my_conf/attention/wider.yaml").write_text("defaults: [quest]\nselect_count: 9\n")
    assert "|quest|" in succeeds("train", "--config-dir=my_conf", "--help")
    assert "|quest|" not in succeeds("train", "--help")
    assert "quest" in refusal("train", "-cd", "my_conf", "attention=qest")
    assert "nowhere does not exist" in refusal("train", "--config-dir", "nowhere")
    assert "needs a folder" in refusal("train", "--config-dir")
    with pytest.raises(UserError, match="pass trust_code=true"):
        skimlm.train("--config-dir", "my_conf", attention="wider")
    monkeypatch.setenv("SKIMLM_CONFIG_DIR", "my_conf")
    wider = compose("attention=quest", "pattern=[quest,wider]").attention["pattern"]
    assert wider[0] is None and wider[1]["select_count"] == 9
    assert skimlm.attention_layer("wider", 32, 2).attention.budget[:2] == (64, 9)
