"""Runs in processes of their own, where their peak memory is their own and they can start more ranks."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import skimlm
from skimlm.training.stopping import stop_signals

Process = subprocess.Popen[bytes]


def start(overrides: list[str], variables: Mapping[str, str], log: IO[bytes] | None = None) -> Process:
    paths = [str(Path(skimlm.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "-m", "skimlm.scripts.train", *overrides]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    # In a session of its own, a Ctrl-C reaches it once, from here. A second would make it stop without saving.
    return subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)


@contextmanager
def passing_on_signals(processes: list[Process]) -> Iterator[list[int]]:
    """To those that are in the list at the time. Yields the exit codes that the signals so far stand for."""
    codes: list[int] = []

    def pass_on(number: int, _: object) -> None:
        codes.append(128 + number)
        for process in processes:
            process.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in stop_signals()}
    try:
        yield codes
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def exit_code(process: Process) -> int:
    """As a shell gives it."""
    code = process.wait()
    return code if code >= 0 else 128 - code


def train_apart(overrides: list[str], variables: Mapping[str, str] | None = None) -> int:
    process = start(overrides, variables or {})
    with passing_on_signals([process]) as signalled:
        code = exit_code(process)
    return signalled[0] if signalled else code
