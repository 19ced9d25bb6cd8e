"""Clocks, memory and profiles, on a GPU or a CPU."""

import os
import time
from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints two lines each time it runs

MOST_RUNS = 100
FLUSH_BYTES = 256 << 20  # more than any L2 cache


def milliseconds(work: Callable[[], Any], device: torch.device, seconds: float, most_runs: int = MOST_RUNS) -> float:
    """The median of at least three runs, after one that warms up."""
    if device.type != "cuda":
        work()
        times: list[float] = []
        while len(times) < 3 or (sum(times) < seconds and len(times) < most_runs):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return 1e3 * median(times)

    flush = torch.empty(FLUSH_BYTES, dtype=torch.uint8, device=device)

    def batch(runs: int) -> float:
        events = [
            (torch.Event(device, enable_timing=True), torch.Event(device, enable_timing=True)) for _ in range(runs)
        ]
        for start, end in events:
            flush.zero_()
            start.record()
            work()
            end.record()
        torch.cuda.synchronize(device)
        return median(start.elapsed_time(end) for start, end in events)

    work()
    return batch(min(max(int(1e3 * seconds / batch(1)), 3), most_runs))


def as_graph(work: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """On a GPU, one launch that replays `work`. Capture fails if `work` waits for the device."""
    if device.type != "cuda":
        return work
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def peak_bytes(work: Callable[[], Any], device: torch.device) -> int:
    """The most memory that `work` holds at once, beyond what was there before it."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events: Any = recorded.profiler.kineto_results.events()
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(accumulate((size for _, size in changes), initial=0))


def kernel_times(work: Callable[[], Any], device: torch.device) -> tuple[Counter[str], Counter[str]]:
    """Microseconds by GPU kernel, or by PyTorch op on a CPU, and the FLOPs that the profiler can count."""
    on_gpu = device.type == "cuda"
    times = Counter[str]()
    flops = Counter[str]()
    with profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], with_flops=not on_gpu
    ) as recorded:
        work()
        if on_gpu:
            torch.cuda.synchronize(device)
    for event in recorded.key_averages():
        if (event.device_type == DeviceType.CUDA) == on_gpu:
            name = event.key.removeprefix("void ").split("<")[0].split("::")[-1][:40]
            times[name] += event.self_device_time_total if on_gpu else event.self_cpu_time_total
            flops[name] += event.flops or 0
    return times, flops
