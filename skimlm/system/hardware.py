"""Which device and precision a command runs on, and what to record about them."""

import os
import platform
import re
import resource
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

import skimlm
from skimlm.errors import UserError
from skimlm.system.terminal import counted

# TFLOP/s in bf16 without sparsity, from NVIDIA's data sheets. Lightning's table lacks the H200 and misreads others.
PEAK_TFLOPS = {
    r"B200": 2250,
    r"H[12]00 NVL": 835,
    r"H[18]00 PCIe": 756,
    r"H[18]00( 80GB HBM3)?|H200|GH200 .*": 989,
    r"A[18]00[- ].*(GB|PCIe)": 312,
    r"L40S": 362,
    r"L40": 181,
    r"L4": 121,
    r"GeForce RTX 4090": 165,
}


def pick_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise UserError("cuda was asked for, but torch sees no GPU: use auto or cpu, or install a CUDA build of torch")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def pick_dtype(precision: str, device: torch.device) -> torch.dtype:
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def peak_memory(device: torch.device) -> int:
    """Bytes: of tensors on a GPU, and of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        return
    with suppress(OSError):  # only Linux can
        Path("/proc/self/clear_refs").write_text("5")


def memory_size(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@contextmanager
def refusing_excess_memory(device: torch.device, processes: int) -> Iterator[None]:
    """Linux grants memory that it lacks, and then kills the process. In here, asking for it raises, as on a GPU."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if device.type == "cpu" and sys.platform == "linux":
        limit = _linux_bytes("/proc/self/status", "VmData") + _linux_bytes("/proc/meminfo", "MemAvailable") // processes
        if before[0] == resource.RLIM_INFINITY or limit < before[0]:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _linux_bytes(file: str, field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path(file).read_text())[0])


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {counted(torch.get_num_threads(), 'thread')}"


def peak_flops(name: str, dtype: torch.dtype) -> float | None:
    """None for a device that is not listed, and for a slice of one."""
    known = (tflops * 1e12 for card, tflops in PEAK_TFLOPS.items() if re.fullmatch(f"NVIDIA ({card})", name))
    return next(known, None) if dtype == torch.bfloat16 and "MIG" not in name else None


def provenance(device: torch.device) -> dict[str, str | None]:
    facts: dict[str, str | None] = {"hardware": device_name(device), "commit": _commit(), "skimlm": skimlm.__version__}
    facts["python"] = platform.python_version()
    for package in ("torch", "triton", "lightning", "transformers", "datasets"):
        try:
            facts[package] = version(package)
        except PackageNotFoundError:
            facts[package] = None
    return facts


def _commit() -> str | None:
    checkout = Path(skimlm.__file__).resolve().parents[1]
    if not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "-C", str(checkout), "describe", "--always", "--dirty", "--abbrev=12"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
