"""Stopping at a step boundary, on a signal or a time limit."""

import signal
import threading
import time
from types import FrameType

from skimlm.training import ranks

OUT_OF_TIME = 124  # as `timeout` exits


def stop_signals() -> list[signal.Signals]:
    """SLURM warns with SIGUSR1 or SIGUSR2. Under `nohup`, a hang-up stays ignored."""
    if threading.current_thread() is not threading.main_thread():  # only that one can have handlers
        return []
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2, *hang_up]


def ignore_stop_signals(worker: int) -> None:
    """For loader workers. A scheduler signals every process of a job, and the step in progress needs its batches."""
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)


class StopRequest:
    """While it is entered, signals only set a flag. A second Ctrl-C stops at once."""

    def __init__(self, minutes: float | None, started: float) -> None:
        self.deadline = started + 60 * minutes if minutes else float("inf")
        self.exit_code = 0  # what all ranks agreed on
        self.signalled = 0
        self._previous = {number: signal.getsignal(number) for number in stop_signals()}

    def agree(self) -> bool:
        """Whether any rank should stop. All of them must call this at the same step."""
        code = self.signalled or (OUT_OF_TIME if time.monotonic() > self.deadline else 0)
        self.exit_code = int(ranks.highest(code))
        return self.exit_code != 0

    @property
    def reason(self) -> str:
        return "the time limit" if self.exit_code == OUT_OF_TIME else signal.Signals(self.exit_code - 128).name

    def __enter__(self) -> "StopRequest":
        for number in self._previous:
            signal.signal(number, self._note)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signalled == 128 + number:
            raise SystemExit(self.signalled)
        self.signalled = 128 + number
