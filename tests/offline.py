"""Compiles the kernels for a card that is not here, through Triton's own launch path.

    python -m tests.offline 90 16/4/64 bfloat16

prints what decides each kernel's speed. The tensors are on the meta device, so a host sync would be an error.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from skimlm.model.ops import Band, Blocks, Layout
from skimlm.model.ops.geometry import NsaKeys, Picks, Ranking
from skimlm.model.ops.kernels import launch, tiles

PAPER = Blocks(32, 16, 64, 16)
INSTRUCTIONS = {"wgmma": "HGMMA", "wgmma_waits": "WARPGROUP.DEPBAR", "mma": "HMMA"}


def pretend_card(arch):
    """Makes launches compile and stop. Returns the list that they are recorded in."""
    target, launches, run = GPUTarget("cuda", arch, 32), [], triton.JITFunction.run
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def compile_only(self, *args, grid, warmup, **kwargs):
        start = time.perf_counter()
        launches.append((run(self, *args, grid=grid, warmup=True, **kwargs), grid, time.perf_counter() - start))

    triton.JITFunction.run, tiles.generation = compile_only, lambda _: arch // 10
    return launches


def launch_all(shape, dtype, batch, length, blocks=PAPER):
    heads, kv_heads, dim, value_dim = (*shape, shape[2])[:4]

    def empty(*size):
        return torch.empty(batch, *size, dtype=dtype, device="meta")

    counts = max(blocks.compressed.key_count(length), 1), length, length
    kv = NsaKeys(*(empty(count, kv_heads, size) for count in counts for size in (dim, value_dim)))
    q, gates = empty(length, heads, dim), empty(length, heads, 3)
    layout = Layout.plain(batch, length, length, q.device)
    out, saved = launch.nsa_forward(q, kv, gates, blocks, 512, layout)
    launch.nsa_backward(q, kv, gates, saved, blocks, 512, layout, out)
    window = launch.Branch(kv.k_win, kv.v_win, Band.window(512), saved.window_out, saved.window_lse)
    statistics, _ = launch.band_query_gradient(q, window, layout, out, q)
    launch.band_key_gradients(q, window, layout, out, statistics, dtype)

    q, gates, layout = empty(1, heads, dim), empty(1, heads, 3), Layout.plain(batch, 1, length, q.device)
    launch.nsa_decode(q, kv, gates, blocks, 512, layout)
    launch.band_decode(q, kv.k_win, kv.v_win, Band.window(512), layout)


def launch_blockwise(shape, dtype, batch, length):
    """As MoBA and MSA do at their papers' sizes."""
    heads, kv_heads, dim = shape[:3]

    def empty(*size, dtype=dtype):
        return torch.empty(batch, *size, dtype=dtype, device="meta")

    q, k, layout = empty(length, heads, dim), empty(length, kv_heads, dim), Layout.plain(batch, length, length, "meta")
    launch.best_blocks(q, k, Ranking(512, 2, 512), layout)
    launch.best_blocks(empty(length, kv_heads, 32), empty(length, 1, 32), Ranking(128, 15, 1), layout)
    step = Layout.plain(batch, 1, length, "meta")
    launch.best_blocks(empty(1, kv_heads, 32), empty(length, 1, 32), Ranking(128, 15, 1), step)
    for picks in (Picks(512, 2, heads), Picks(128, 15, kv_heads)):
        columns = empty(length, picks.pickers, picks.slots, dtype=torch.long)
        branch, picked = launch.block_forward(q, k, k, columns, picks, layout)
        launch.block_backward(q, branch, picks, picked, layout, q)
        launch.block_decode(empty(1, heads, dim), k, k, columns, picks, step)


def transposed_products(ttir):
    """How many inputs of products are transposes of anything but a load."""
    made_by, count = {}, 0
    for name, op, inputs in re.findall(r"(%\w+) = ([\w.]+) ([^:\n]*)", ttir):
        sources = [made_by.get(x) for x in re.findall(r"%\w+", inputs)]
        made_by[name] = "transposed result" if op == "tt.trans" and sources != ["tt.load"] else op
        count += op == "tt.dot" and "transposed result" in sources
    return count


def describe(built):
    if os.environ.get("DISABLE_PTXAS_OPT"):  # its machine code would say nothing
        return dict(kernel=built.name, shared=built.metadata.shared, mma=len(re.findall(r"\bmma\.", built.asm["ptx"])))
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(built.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", cubin.name]
        text = subprocess.check_output(dump, text=True, stderr=subprocess.DEVNULL)
    registers, stack = (int(re.search(rf"{name}:(\d+)", text)[1]) for name in ("REG", "STACK"))
    counts = {name: len(re.findall(pattern, text)) for name, pattern in INSTRUCTIONS.items()}
    tiles_ahead = len(re.findall(r"async_copy_global_to_local.*tensor<\d+x\d+x!tt.ptr", built.asm["ttgir"]))
    return dict(
        kernel=built.name,
        registers=registers,
        stack=stack,
        shared=built.metadata.shared,
        tiles_ahead=tiles_ahead,
        transposed_products=transposed_products(built.asm["ttir"]),
        **counts,
    )


def main(arch, shape, dtype, *lengths):
    """One JSON line for each distinct binary, with the length that first needed it and its largest grid."""
    launches, reports = pretend_card(int(arch)), {}
    launch_some = launch_blockwise if shape.startswith("blockwise ") else launch_all
    shape = shape.removeprefix("blockwise ")
    for length in map(int, lengths or [8192]):
        launch_some([int(size) for size in shape.split("/")], getattr(torch, dtype), 2, length)
        for built, grid, seconds in launches:
            if built.hash not in reports:
                reports[built.hash] = describe(built) | dict(seconds=round(seconds, 1), length=length, grid=[1, 1])
            report = reports[built.hash]
            report["grid"] = [max(sides) for sides in zip(report["grid"], (*grid, 1), strict=False)]
        launches.clear()
    for report in reports.values():
        print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
