"""Digests of the source code that a model runs, which show when a result is no longer that of today's code."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

from skimlm.model import loss
from skimlm.model.decoder import Decoder

OURS = "skimlm.model"


def code_digests(model: Decoder) -> dict[str, str]:
    """By module: the decoder, the loss, its attentions, and whatever of their own code these import."""
    classes = {kind for attention in model.attentions() for kind in type(attention).__mro__}
    digests: dict[str, str] = {}
    for name in sorted({loss.__name__, *(kind.__module__ for kind in classes)}):
        top = name.partition(".")[0]
        if top not in ("torch", *sys.stdlib_module_names) and (file := getattr(sys.modules[top], "__file__", None)):
            root = Path(file).parents[Path(file).stem == "__init__"]
            # Among installed packages, a module's neighbours are other people's libraries.
            _follow(name, root, OURS if top == "skimlm" else top * root.name.endswith("-packages"), digests)
    return dict(sorted(digests.items()))


def changed_modules(recorded: dict[str, str], current: dict[str, str]) -> list[str]:
    return [name for name, digest in recorded.items() if current.get(name) != digest]


def _follow(name: str, root: Path, prefix: str, digests: dict[str, str]) -> None:
    place = root.joinpath(*name.split("."))
    file = next((file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()), None)
    if file and name not in digests and name.startswith(prefix):
        digests[name], imports = _read(file.read_bytes(), name if file.stem == "__init__" else name.rpartition(".")[0])
        for imported in imports:
            _follow(imported, root, OURS if imported.partition(".")[0] == "skimlm" else prefix, digests)


@cache
def _read(source: bytes, package: str) -> tuple[str, list[str]]:
    """A digest that comments and layout do not change, and every name that may be an imported module."""
    tree = ast.parse(source)
    return hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:12], list(_imports(tree, package))


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            yield (module := resolve_name("." * node.level + (node.module or ""), package))
            yield from (f"{module}.{alias.name}" for alias in node.names)
