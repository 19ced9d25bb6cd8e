"""What `.ci/gpu` runs. Every stage writes down each finding as it comes, so one that is cut off loses nothing."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from skimlm.system.hardware import provenance
from skimlm.system.paths import unused, write_text
from tests import card_page

TESTS = Path(__file__).parent
SECONDS = 60 * float(os.environ.get("SKIMLM_GPU_MINUTES", 8))
REFUSED = 77  # the sanitizer's stage exits with this if the tool cannot watch even a plain PyTorch op


@dataclass
class Stage:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    outcome: str = "not run"
    seconds: float = 0.0


def pytest_command(marker, *options):
    """Only files that use the marker are collected, as the others import libraries that the machine may lack."""
    files = [path for path in sorted(TESTS.glob("test_*.py")) if f"mark.{marker}\n" in path.read_text()]
    files.sort(key=lambda path: path.name != "test_gpu.py")  # its shapes are the ones that users run
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", marker, *options, *map(str, files)]


def sanitizer_stage():
    watched = ["compute-sanitizer", "--error-exitcode=1"]
    plain = [*watched, sys.executable, "-c", "import torch; torch.ones(1, device='cuda').add(1).item()"]
    script = f"{shlex.join(plain)} || exit {REFUSED}; {shlex.join([*watched, *pytest_command('sanitized')])}"
    # Without the caching allocator, every tensor has bounds of its own.
    return Stage("sanitizer", ["sh", "-c", script], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def run_together(stages, seconds, out):
    started, running = time.monotonic(), []
    try:
        for stage in stages:
            variables = {"SKIMLM_FINDINGS": str(out / f"{stage.name}.jsonl"), "PYTHONUNBUFFERED": "1"}
            with (out / f"{stage.name}.log").open("w") as log:
                options = dict(stdout=log, stderr=log, env=os.environ | variables | stage.variables)
                running.append((stage, subprocess.Popen(stage.command, start_new_session=True, **options)))
            stage.outcome = "cut off"
        while time.monotonic() - started < seconds and any(stage.outcome == "cut off" for stage in stages):
            time.sleep(0.1)
            for stage, process in running:
                if stage.outcome == "cut off":
                    stage.seconds = time.monotonic() - started
                    outcomes = {None: "cut off", 0: "passed", REFUSED: "refused by this machine"}
                    stage.outcome = outcomes.get(process.poll(), "FAILED")
    finally:
        for _, process in running:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def describe_machine():
    facts = provenance(torch.device("cuda")) | {"CUDA": torch.version.cuda, "cores": len(os.sched_getaffinity(0))}
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version,memory.total", "--format=csv,noheader", "--id=0"]
        facts["driver and memory"] = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return facts


def main(arguments):
    deadline = time.monotonic() + SECONDS
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU. Without one, .ci/run checks all that can be checked.")
    named = [x.removeprefix("out=") for x in arguments if x.startswith("out=")]
    out = Path(named[-1] if named else unused(Path("benchmarks", time.strftime("gpu-%Y%m%d-%H%M%S")))).expanduser()
    if any((out / name).exists() for name in ("report.md", "results.json")):
        sys.exit(f"{out} holds earlier results: choose another out=")
    out.mkdir(parents=True, exist_ok=True)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))

    machine = describe_machine()
    workers = min(machine["cores"], max(torch.cuda.get_device_properties(0).total_memory // (6 << 30), 1))
    tests, sanitizer = Stage("tests", pytest_command("gpu", "-n", str(workers))), sanitizer_stage()
    large = Stage("large-tensors", pytest_command("whole_card"))
    timing = [sys.executable, "scripts/benchmark.py", "suite=goals", f"out={out}"]
    benchmark = Stage("benchmark", timing)
    stages = [tests, sanitizer, large, benchmark]
    if not shutil.which("compute-sanitizer"):
        sanitizer.outcome = "not run: compute-sanitizer is not on PATH"

    # Tests may share the card. Timing may not, and gets whatever time the others leave.
    for group, share in (([tests, sanitizer], 0.3), ([large], 0.08), ([benchmark], 1)):
        seconds = min(share * SECONDS, deadline - time.monotonic())
        benchmark.command = [*timing, f"max_minutes={max(seconds - 20, 1) / 60:.2f}", *arguments]
        group = [stage for stage in group if stage.outcome == "not run"]
        print(f"{' and '.join(stage.name for stage in group)}, for up to {seconds:.0f} s", flush=True)
        try:
            run_together(group, seconds, out)
        finally:
            write_text(out / "report.md", card_page.render(machine, stages, out))
    print(f"\n{(out / 'report.md').read_text()}\nThis page is {out / 'report.md'}, and the logs are beside it.")
    unchecked = sanitizer.outcome.startswith(("not run", "refused"))
    sys.exit(any(stage.outcome != "passed" for stage in stages if not (stage is sanitizer and unchecked)))


if __name__ == "__main__":
    main(sys.argv[1:])
