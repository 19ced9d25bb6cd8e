"""The package as users get it. The dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys

import pytest

from skimlm.system.terminal import command_line
from tests.helpers import QUICK, ROOT


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_in_another_folder(tmp_path, way):
    source, site, elsewhere = tmp_path / "source", tmp_path / "site", tmp_path / "elsewhere"
    source.mkdir(), elsewhere.mkdir()
    for name in ("conf", "data", "model", "scripts", "skimlm"):
        shutil.copytree(ROOT / name, source / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", source)
        package = next(source.glob("dist/*.whl"))
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test"],
        ):
            call("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"
    call(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        package,
    )
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"bin", "skimlm"}

    options = dict(cwd=elsewhere, env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site) in call(sys.executable, "-c", "import skimlm.model as m; print(m.__file__)", **options)
    assert "skimlm-generate checkpoint=run" in call(site / "bin/skimlm-train", *QUICK, "run_dir=run", **options)
    assert call(
        site / "bin/skimlm-generate", "checkpoint=run", "prompt=def ", "max_new_tokens=2", **options
    ).startswith("def ")
    assert os.listdir(elsewhere) == ["run"]


def test_importing_skimlm_loads_no_torch():
    assert call(sys.executable, "-c", "import sys, skimlm; print('torch' in sys.modules)", cwd=ROOT) == "False\n"


@pytest.mark.parametrize(("script", "file"), [("train", "train.py"), ("needle", "scripts/needle.py")])
def test_a_checkout_prints_commands_that_run_from_it(monkeypatch, script, file):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert command_line(script, seed=1) == f"python {file} seed=1"
