"""What can be known of the kernels on a card without having it: they compile, fit, and use the fast paths."""

import json
import os
import subprocess
import sys
from functools import cache

import pytest

from tests.helpers import ROOT, needs_compiler

pytestmark = [needs_compiler, pytest.mark.slow]

SHARED_MEMORY = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}
MATRIX_KERNELS = {
    "band_forward",
    "block_scores",
    "far_forward",
    "band_query_gradient",
    "band_key_gradients",
    "far_backward",
}
KERNELS = MATRIX_KERNELS | {"pick_blocks", "combine_branches", "nsa_decode", "band_decode"}


@cache
def build(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | variables
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    command = [sys.executable, "-W", "error::UserWarning:triton.knobs", "-m", "tests.offline", *map(str, arguments)]
    return [json.loads(line) for line in subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()]


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("shape", ["16/4/64", "64/4/128"])
def test_the_usual_shapes_fit_and_take_the_fast_paths(arch, shape):
    kernels = build(arch, shape, "bfloat16")
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[arch] and kernel["stack"] <= 64, kernel
        decoding = kernel["kernel"] == "band_forward" and kernel["grid"][1] > 1
        if kernel["kernel"] in MATRIX_KERNELS:
            assert kernel["tiles_ahead"], f"its loads are not pipelined: {kernel}"
            assert kernel["wgmma" if arch == 90 and not decoding else "mma"], kernel
            assert kernel["wgmma_waits"] <= kernel["wgmma"] / 2, f"its products run one by one: {kernel}"


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ("64/4/128", "float16"),
        ("14/2/80", "bfloat16"),
        ("4/4/192/128", "bfloat16"),
        ("4/2/32", "float32"),
        ("8/2/128", "float32"),
    ],
)
def test_other_shapes_fit_a_consumer_card(shape, dtype):
    """Neither figure depends on the assembler's optimising, which is most of the time."""
    for kernel in build(86, shape, dtype, DISABLE_PTXAS_OPT="1"):
        assert kernel["shared"] <= SHARED_MEMORY[86], kernel
        assert dtype != "float32" or not kernel["mma"], "float32 products must be IEEE"


def test_the_blockwise_kernels_fit_and_a_new_length_compiles_none():
    kernels = build(90, "blockwise 12/3/64", "bfloat16", 8192, 17, 65_537)
    names = {kernel["kernel"] for kernel in kernels}
    assert {"best_blocks", "block_maxima", "combine_blocks", "block_decode", "far_backward"} < names
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[90] and kernel["stack"] <= 64 and kernel["length"] == 8192, kernel
        assert not kernel["transposed_products"], kernel


def test_a_new_length_compiles_nothing_and_grids_stay_in_bounds():
    """The layout is on the meta device, so no grid can depend on it: this holds for 70,000 documents as for one."""
    kernels = build(90, "16/4/64", "bfloat16", 8192, 1, 17, 1023, 16381, 65536, 262_144, 1_000_001)
    assert {kernel["length"] for kernel in kernels} == {8192}
    assert all(kernel["grid"][0] < 2**31 and kernel["grid"][1] <= 65_535 for kernel in kernels)


def test_no_product_takes_a_transposed_product():
    """Triton 3.4 to 3.7.0 can miscompile that on Hopper."""
    assert [kernel["kernel"] for kernel in build(90, "16/4/64", "bfloat16") if kernel["transposed_products"]] == []
