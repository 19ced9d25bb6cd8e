"""Training several runs side by side, on the GPUs or cores that there are."""

import json
import os
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from skimlm.comparison.preflight import Checked
from skimlm.comparison.variants import Job
from skimlm.runs.folder import RunFolder
from skimlm.system.hardware import memory_size
from skimlm.system.terminal import counted, printable
from skimlm.training import processes
from skimlm.training.dry_run import TOTALS_FILE, Totals
from skimlm.training.placement import is_launched_for_us

Slot = dict[str, str]  # the environment variables that give a run its share of the machine

POLL_SECONDS = 0.1
LIBRARY_BYTES = 1 << 30
PARAMETER_BYTES = 32  # with its gradient, the optimizer's state, and the copies that saving makes
ACTIVATION_BYTES = 256  # for each token, layer and channel


def slots_for(checked: Collection[Checked], runs: int, wanted: int | None) -> list[Slot]:
    """As many as `wanted`, or as fit. More than there are GPUs take turns on them."""
    ranks = max(one.placement.devices for one in checked)
    cores = torch.get_num_threads()
    cards = torch.cuda.device_count() if any(one.placement.device.type == "cuda" for one in checked) else 0
    in_memory = int(0.8 * memory_size(torch.device("cpu")) / max(map(_host_bytes, checked)))
    count = max(min(wanted or (cards or min(cores, in_memory)) // ranks, runs), 1)
    if count == 1 or is_launched_for_us():
        return [{}]
    threads = str(max(cores // (count * ranks), 1))
    slots = [{"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads} for _ in range(count)]
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(cards)))).split(",")
    for index, slot in enumerate(slots if cards else []):
        first = index % (cards // ranks) * ranks
        slot["CUDA_VISIBLE_DEVICES"] = ",".join(names[first : first + ranks])
    return slots


def _host_bytes(one: Checked) -> int:
    """A generous guess, for a run on a CPU."""
    shape = one.config.model
    activations = one.placement.micro_batch * one.config.data.seq_len * shape.layers * shape.dim
    return LIBRARY_BYTES + PARAMETER_BYTES * one.parameters + ACTIVATION_BYTES * activations


def train_all(jobs: Sequence[Job], slots: list[Slot], logs: Path, may_diverge: bool = False) -> None:
    """The first slot prints to the terminal, and the others to `logs`. If one run stops, all save and stop."""
    waiting = list(jobs)
    running: dict[int, tuple[Job, processes.Process]] = {}
    alive: list[processes.Process] = []
    with processes.passing_on_signals(alive) as codes:
        while running or (waiting and not codes):
            for index in range(len(slots)):
                if index not in running and waiting and not codes:
                    job = waiting.pop(0)
                    alive.append(_start(job, slots[index], logs if index else None, len(waiting)))
                    running[index] = job, alive[-1]
            time.sleep(POLL_SECONDS)
            for index, (job, process) in list(running.items()):
                if process.poll() is None:
                    continue
                del running[index]
                alive.remove(process)
                code = processes.exit_code(process)
                if code and not codes and not (may_diverge and RunFolder(job.folder).diverged()):
                    codes.append(code)
                    _say_why(job, logs if index else None)
                    for other in alive:
                        other.send_signal(signal.SIGTERM)
    _stop_if(codes[0] if codes else 0)


def _start(job: Job, slot: Slot, logs: Path | None, waiting: int) -> processes.Process:
    where = f", printing to {_log(job, logs)}" if logs else ""
    print(f"\n== {job.folder.name}{where}; {counted(waiting, 'more run')} to start", flush=True)
    if logs is None:
        return processes.start(job.overrides, slot)
    logs.mkdir(parents=True, exist_ok=True)
    with _log(job, logs).open("ab") as log:
        return processes.start(job.overrides, slot, log)


def _log(job: Job, logs: Path) -> Path:
    return logs / f"{job.folder.name}.log"


def _say_why(job: Job, logs: Path | None) -> None:
    last_lines = _log(job, logs).read_text(errors="replace").splitlines()[-3:] if logs else []
    print(f"\n{job.folder.name} stopped.", *map(printable, last_lines), sep="\n", file=sys.stderr)


def dry_run(overrides: list[str], slot: Slot) -> Totals:
    with tempfile.NamedTemporaryFile() as file:
        _stop_if(processes.train_apart(overrides, slot | {TOTALS_FILE: file.name}))
        return Totals(*json.load(file))


def _stop_if(code: int) -> None:
    if code:
        print("The comparison stopped. Run the same command again to go on.", file=sys.stderr)
        raise SystemExit(code)
