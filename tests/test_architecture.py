"""Imports run one way, and heavy libraries stay where they belong."""

import ast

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
