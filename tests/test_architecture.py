"""What import-linter, which checks the layers in `.ci/run`, cannot see."""

import ast

from tests.helpers import ROOT

SOURCES = [path for top in ("model", "data", "scripts", "skimlm") for path in (ROOT / top).rglob("*.py")]
NODES = [(f"{path}:{getattr(x, 'lineno', 0)}", x) for path in SOURCES for x in ast.walk(ast.parse(path.read_bytes()))]


def test_nothing_is_imported_under_its_bare_name():
    """That would load a second copy of it."""
    imports = [(at, x) for at, x in NODES if isinstance(x, ast.Import | ast.ImportFrom)]
    names = [(at, getattr(x, "module", alias.name)) for at, x in imports for alias in x.names]
    assert len(names) > 300
    assert [at for at, name in names if name.partition(".")[0] in ("model", "data", "scripts", "conf")] == []


def test_a_line_binds_one_value():
    pairs = [at for at, x in NODES if isinstance(x, ast.Assign) and {type(x.value), type(x.targets[0])} == {ast.Tuple}]
    assert pairs == []
