"""Finding each kernel's fastest tile on this card. Runs then use it, and never tune by themselves."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing import get_context

import torch

from skimlm.benchmark import timing
from skimlm.benchmark.calls import Call
from skimlm.benchmark.runner import Runner, reason
from skimlm.benchmark.workloads import op_work
from skimlm.errors import WrongResult
from skimlm.model.ops import Band, Blocks, selfcheck
from skimlm.model.ops.kernels import tiles
from skimlm.model.ops.kernels.tiles import Tile
from skimlm.model.ops.trial import Trial, Usage
from skimlm.system.paths import write_text

LENGTH = 16384
TRIAL_QUERIES = 4096  # they fill the card, as some faults show only under load
LEAST_GAIN = 0.995  # a smaller one is noise
WORKER_BYTES = 2 << 30  # of the card's memory, for each process that compiles

Compiling = dict[tuple[str, Tile], Future[None]]


def tune(runner: Runner) -> Iterator[str]:
    """Yields a line for each finding. Each choice is saved as it is made, and a shape that fails stops no other."""
    usages = {shape: _usage(runner, shape) for shape in runner.config.tune}
    with ProcessPoolExecutor(_worker_count(runner.device), get_context("spawn")) as pool:
        compiling = {
            shape: {
                (kernel, tile): pool.submit(_compile, usage, kernel, tile, runner.config.decode_batch)
                for kernel, candidates in tiles.CANDIDATES.items()
                for tile in candidates
            }
            for shape, usage in usages.items()
        }
    for shape, usage in usages.items():
        try:
            yield from (f"{shape} {line}" for line in _tune_shape(runner, shape, usage, compiling[shape]))
        except Exception as error:
            yield f"{shape} was not tuned further: {reason(error)}"
    selfcheck.failure.cache_clear()  # the chosen tiles have not yet been checked together


def _usage(runner: Runner, shape: str) -> Usage:
    model = runner.model_config(runner.config.sweeps()[0], shape)
    nsa = runner.attentions["nsa"]
    blocks = Blocks(*(nsa[name] for name in Blocks._fields))
    sizes = model.heads, model.kv_heads, model.head_dim, model.head_dim
    return Usage(runner.device, runner.dtype, *sizes, Band.window(nsa["window"]), blocks)


def _worker_count(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0))
    if device.type != "cuda":
        return cores
    torch.cuda.empty_cache()
    return max(min(cores, torch.cuda.mem_get_info(device)[0] // WORKER_BYTES), 1)


def _compile(usage: Usage, kernel: str, tile: Tile, decode_rows: int) -> None:
    """In a worker, which fills Triton's cache on disk. A tile that crashes takes only the workers with it."""
    with tiles.in_place_of_tuned(usage.device, {tiles.tuning_key(kernel, usage.shape, usage.dtype): tile}):
        Trial.of(usage, 16, decode_rows).fused_results()
    if usage.device.type == "cuda":
        torch.cuda.synchronize(usage.device)


def _tune_shape(runner: Runner, shape: str, usage: Usage, compiling: Compiling) -> Iterator[str]:
    """Times the whole NSA op, with one kernel's tile changed at a time. A tile must pass the trial to count."""
    sweep = runner.config.sweeps()[0].model_copy(update={"levels": ["op"], "documents": 1, "inputs": "random"})
    workload = runner.workload(sweep, shape, LENGTH, "nsa")
    device = usage.device
    trial = Trial.of(usage, TRIAL_QUERIES, sweep.decode_batch)
    chosen = dict[str, Tile]()
    with tiles.in_place_of_tuned(device, {}):
        (training,) = workload.calls("train")
        workload.model.to(runner.dtype)
        (decoding,) = workload.calls("decode")

    def clock(call: Call, trying: dict[str, Tile]) -> float:
        with tiles.in_place_of_tuned(device, chosen | trying):
            if mismatch := trial.mismatch():
                raise WrongResult(mismatch)
            work = timing.as_graph(op_work([call], "decode"), device) if call is decoding else op_work([call], "train")
            return timing.milliseconds(work, device, 0.1)

    for kernel, candidates in tiles.CANDIDATES.items():
        if runner.is_out_of_time():
            yield f"{kernel}: not tuned, as max_minutes had passed"
            continue
        call = decoding if kernel in tiles.DECODING else training
        key = tiles.tuning_key(kernel, usage.shape, usage.dtype)
        best = default = tiles.default_tile(kernel, usage.shape, usage.dtype, device)
        before = fastest = clock(call, {})
        for tile in (tile for tile in candidates if tile != default):
            try:
                compiling[kernel, tile].result()
                if (ms := clock(call, {key: tile})) < LEAST_GAIN * fastest:
                    best = tile
                    fastest = ms
            except Exception as error:  # it is wrong, or it does not fit the card, or it does not compile
                yield f"{kernel}: passed over {tuple(tile)}: {reason(error)}"
        chosen[key] = best
        tiles.tuned_tiles(device)[key] = best
        write_text(tiles.tuned_file(device), json.dumps(tiles.tuned_tiles(device), indent=1))
        yield f"{kernel}: {best}, and the op went from {before:.3f} to {fastest:.3f} ms"
