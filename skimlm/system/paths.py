"""Where shared files live, and how files are replaced and locked safely."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from typing import BinaryIO

from skimlm.errors import UserError


def user_path(typed: str | Path) -> Path:
    """A shell leaves a tilde alone in `key=~/x`. `Path.expanduser` would raise for one that names no user."""
    return Path(os.path.expanduser(typed))


def _in_the_way(folder: Path) -> Path | None:
    """What keeps a folder from being written to, or from being made."""
    existing = next(place for place in (folder, *folder.parents) if os.path.exists(place))
    return None if existing.is_dir() and os.access(existing, os.W_OK) else existing


def is_writable(folder: Path) -> bool:
    return _in_the_way(folder) is None


def check_cache(folder: Path) -> None:
    check_destination(folder, "folder for the cache, with the environment variable SKIMLM_CACHE")


def check_destination(folder: Path, setting: str, outputs: Iterable[str] = ()) -> None:
    """Before any work: the folder can be written, and holds nothing that these patterns of outputs would replace."""
    if obstacle := _in_the_way(folder):
        raise UserError(f"{obstacle} is not a folder that can be written to: choose another {setting}")
    if taken := [path.name for pattern in outputs for path in folder.glob(pattern)]:
        raise UserError(f"{folder} already holds {taken[0]}, which would be overwritten: choose another {setting}")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "skimlm"
    return user_path(os.environ.get("SKIMLM_CACHE") or default)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that is either whole or as it was, even after a kill, a power cut or a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")  # another process may write it too
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def unused(path: Path) -> Path:
    names = (path.with_name(f"{path.name}-{n}") if n > 1 else path for n in count(1))
    return next(name for name in names if not name.exists())


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # it may quote a file name that is not UTF-8


@contextmanager
def taking_turns(path: Path, doing: str) -> Iterator[None]:
    """Holds the lock `path`, after waiting for any process that has it."""
    if (held := lock(path, wait=False)) is None:
        print(f"Waiting for another process, which is {doing}", flush=True)
    with held or lock(path, wait=True) or nullcontext():
        yield


def lock(path: Path, wait: bool) -> BinaryIO | None:
    """Hold `path` until the returned file is closed or the process dies. None if another process has it.

    Unlike `flock`, this lock is not inherited by loader workers, which outlive a killed run by some seconds.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("ab")
    try:
        fcntl.lockf(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        file.close()
        return None
    return file
