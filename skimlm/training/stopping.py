"""Stopping at a step boundary, on a signal or a time limit."""

import signal
import time
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

STOP_SIGNALS = signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2  # SLURM warns with one of the last two
OUT_OF_TIME = 124  # as `timeout` exits


class StopRequest:
    """While it is entered, signals only set a flag. A second Ctrl-C stops at once."""

    def __init__(self, minutes: float | None, started: float) -> None:
        self.deadline = started + 60 * minutes if minutes else float("inf")
        self.exit_code = 0  # what all ranks agreed on
        self.signalled = 0
        self._previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        self._group: Any = None

    def listen(self) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    def agree(self) -> bool:
        """Whether any rank should stop. All of them must call this at the same step."""
        code = self.signalled or (OUT_OF_TIME if time.monotonic() > self.deadline else 0)
        if dist.is_initialized():
            self._group = self._group or dist.new_group(backend="gloo")  # on the host, so no GPU has to wait
            codes = torch.tensor(code)
            dist.all_reduce(codes, dist.ReduceOp.MAX, self._group)
            code = int(codes)
        self.exit_code = code
        return code != 0

    @property
    def reason(self) -> str:
        return "the time limit" if self.exit_code == OUT_OF_TIME else signal.Signals(self.exit_code - 128).name

    def __enter__(self) -> "StopRequest":
        self.listen()
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGINT and self.signalled == 128 + number:
            raise SystemExit(self.signalled)
        self.signalled = 128 + number
