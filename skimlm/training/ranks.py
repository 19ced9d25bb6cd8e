"""How the ranks of a run agree with each other. It goes through the host, so that no GPU has to wait."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

PATIENCE = timedelta(days=7)  # tokenising can take hours, and a rank that dies is noticed at once anyway


@functools.cache
def host_group() -> Any:
    """None for a lone process. All ranks must first call this at the same point."""
    return dist.new_group(backend="gloo", timeout=PATIENCE) if dist.is_initialized() else None


def highest(value: float) -> float:
    """Over all the ranks, which must all call this."""
    if not dist.is_initialized():
        return value
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX, host_group())
    return values.item()


def all_arrive(seconds: float) -> bool:
    """Whether every rank comes here within this time."""
    try:
        if dist.is_initialized():
            dist.monitored_barrier(host_group(), timedelta(seconds=seconds))
    except RuntimeError:
        return False
    return True


@contextmanager
def failing_together() -> Iterator[None]:
    """The ranks wait for each other after this block. If one fails in it, that one says why, and all end."""
    yield
    if not all_arrive(PATIENCE.total_seconds()):
        raise SystemExit(1)
