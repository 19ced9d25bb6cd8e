"""Finding each kernel's fastest tile on this card. Runs then use it, and never tune by themselves."""

import json
from collections.abc import Iterator
from contextlib import suppress

from skimlm.evaluation.benchmark import timing
from skimlm.evaluation.benchmark.calls import Call, relative_error, results, tolerance
from skimlm.evaluation.benchmark.config import Phase
from skimlm.evaluation.benchmark.runner import Runner
from skimlm.evaluation.benchmark.workloads import op_work
from skimlm.model.ops.kernels import tiles
from skimlm.model.ops.kernels.launch import shape_of
from skimlm.paths import write_text

LENGTH = 16384
LEAST_GAIN = 0.995  # a smaller one is noise


def tune(runner: Runner, head_shape: str) -> Iterator[str]:
    """Times the whole NSA op with one kernel's tile changed at a time. A tile must give the same results to count."""
    sweep = runner.config.sweeps()[0].model_copy(update={"levels": ["op"], "documents": 1, "inputs": "random"})
    workload = runner.workload(sweep, head_shape, LENGTH, "nsa")
    device = workload.ids.device  # with its index, as the kernels look it up
    chosen = tiles.tuned_tiles(device)
    phases: tuple[Phase, Phase] = "train", "decode"
    for phase in phases:
        (call,) = workload.calls(phase)
        runner.check(call, call)
        q = call.tensors[0]
        shape = shape_of(call.tensors[0], call.tensors[4])
        want = results(call)

        def clock(phase: Phase = phase, call: Call = call) -> float:
            work = op_work([call], phase)
            return timing.milliseconds(timing.as_graph(work, device) if phase == "decode" else work, device, 0.1)

        for kernel in (name for name in tiles.CANDIDATES if (name in tiles.DECODING) == (phase == "decode")):
            key = tiles.tuning_key(kernel, shape, q.dtype)
            best = tiles.tile_for(kernel, shape, q)
            before = fastest = clock()
            for tile in (tile for tile in tiles.CANDIDATES[kernel] if tile != best):
                chosen[key] = tile
                with suppress(*tiles.DoesNotFit):
                    if (
                        relative_error(results(call), want) <= tolerance(call)
                        and (ms := clock()) < LEAST_GAIN * fastest
                    ):
                        best, fastest = tile, ms
            chosen[key] = best
            write_text(tiles.tuned_file(device), json.dumps(chosen, indent=1))
            yield f"{head_shape} {kernel}: {best}, and the op went from {before:.3f} to {fastest:.3f} ms"
        workload.model.to(runner.dtype)
