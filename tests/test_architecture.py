"""Imports run one way, and heavy libraries stay where they belong."""

import ast
import re
import shlex

import hydra
import pytest

from tests.helpers import ROOT

# A module may import its own part and those that come before it.
MODEL_ORDER = [
    "model.ops.geometry",
    "model.ops.kernels",
    "model.ops",
    "model.cache",
    "model.attention",
    "model.decoder",
]
FORBIDDEN = {
    "model": ["skimlm.data", "skimlm.training", "skimlm.evaluation", "skimlm.scripts"],
    "data": ["skimlm.model", "skimlm.training", "skimlm.evaluation", "skimlm.scripts"],
    "skimlm.evaluation": ["skimlm.training", "skimlm.scripts"],
    "skimlm.training": ["skimlm.scripts"],
    **{part: [f"skimlm.{later}" for later in MODEL_ORDER[max(i + 1, 3) :]] for i, part in enumerate(MODEL_ORDER)},
}
ONLY_IN = {"lightning": "skimlm.training", "triton": "model.ops.kernels", "model": "nowhere", "data": "nowhere"}


def imports():
    for path in (path for top in ("model", "data", "scripts", "skimlm") for path in (ROOT / top).rglob("*.py")):
        module = ".".join(path.resolve().relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((module, getattr(node, "module", alias.name)) for alias in node.names)


def test_imports_run_one_way():
    found = list(imports())
    assert len(found) > 300
    for module, name in found:
        assert module.startswith(ONLY_IN.get(name.partition(".")[0], "")), (module, name)
        for part, forbidden in FORBIDDEN.items():
            assert not (module.startswith(part) and name.startswith(tuple(forbidden))), (module, name)


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_links_and_settings_exist(page):
    from skimlm.scripts.command import _quoted
    from skimlm.scripts.train import PATHS

    text = page.read_text()
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for script, arguments in re.findall(r"python (?:scripts/)?(\w+)\.py([^`\n#]*)", text.replace("\\\n", "")):
        overrides = [_quoted(x, (*PATHS, "prompt")) for x in shlex.split(arguments) if not x.startswith("-")]
        sweeping = "--multirun" in arguments
        overrides = [x.partition(",")[0] if sweeping else x for x in overrides]
        with hydra.initialize_config_module("skimlm.conf", version_base="1.3"):
            assert hydra.compose(script, [f"++{x}" if x.startswith("attention.") else x for x in overrides])
