from importlib.util import find_spec

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
each_backend = pytest.mark.parametrize("backend", ["reference", pytest.param("fused", marks=needs_triton)])


def boundaries_of(*rows):
    """Boundaries for rows that are given as lists of document lengths."""
    return torch.stack([torch.cat([torch.arange(n) == 0 for n in row]) for row in rows]).to(DEVICE)


def assert_close(got, want, tolerance=2e-5, what=""):
    """The largest error, against the largest value or 1. NaN fails."""
    assert got.shape == want.shape, what
    if want.numel():
        error = (got.double().cpu() - want.double().cpu()).abs().max() / want.abs().max().clamp(min=1).cpu()
        assert error <= tolerance, f"{what} is off by {error:.1e}"


def with_gradients(function, inputs, dtype=None):
    """The output, then the gradient of each input under a fixed random dout."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    out = function(*leaves)
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, leaves, dout, allow_unused=True, materialize_grads=True)]
