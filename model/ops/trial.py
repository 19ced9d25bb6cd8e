"""A small, really sparse input on which the Triton path must give what the PyTorch path gives in float64."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple, Self

import torch
from torch import Tensor

from skimlm.model.ops import reference
from skimlm.model.ops.geometry import Band, Blocks, Layout, NsaKeys, Picks, Ranking, Rule
from skimlm.model.ops.kernels import fused
from skimlm.model.ops.kernels.launch import precision_of
from skimlm.model.ops.kernels.rows import Shape

# Of a tensor's error over its norm: about three times what rounding costs.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}
TF32_TOLERANCE = 5e-3
ROW_ALLOWANCE = 10  # one head of one token may be this many times further off, so a rare fault shows too
MOST_TOKENS = 1 << 16  # however far a window or a selection reaches


class Usage(NamedTuple):
    """What decides which binaries an op runs. Lengths do not."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    band: Band  # for NSA, its window
    rule: Rule | None

    @property
    def shape(self) -> Shape:
        return Shape(self.kv_heads, self.heads // self.kv_heads, self.dim, self.value_dim, precision_of(self.dtype))

    @property
    def reach(self) -> int:
        """Up to this many tokens, it reads every key."""
        if isinstance(self.rule, Picks):
            return self.rule.block_size * (self.rule.slots + 1)
        return max(self.band.units * self.band.unit, self.rule.sparse_from if self.rule else 0)

    def __str__(self) -> str:
        names: dict[type, str] = {Blocks: "NSA", Picks: "block attention", Ranking: "the search for blocks"}
        kind = names.get(type(self.rule), "band attention")
        return f"{kind} at {self.heads}/{self.kv_heads}/{self.dim} in {str(self.dtype).removeprefix('torch.')}"


@contextmanager
def _apart_from_the_caller(device: torch.device) -> Iterator[None]:
    """A trial may run in the middle of a user's pass, under inference mode, autocast or activation checkpointing."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x),
    ):
        yield


@dataclass
class Trial:
    usage: Usage
    inputs: dict[str, Tensor]  # in the order of the op's arguments
    layout: Layout
    dout: Tensor
    counted: Tensor  # [B, T, KH]: false where rounding could flip one of the group's picks
    far: Tensor | None  # for block attention, the first columns of the picks
    decode_rows: int  # the decoding kernels share out their keys by the size of the batch

    @classmethod
    def of(cls, usage: Usage, queries: int, decode_rows: int = 2) -> Self:
        """The last `queries` tokens of two rows: one left-padded, and one that ends in a short document."""
        device, dtype, heads, kv_heads, dim, value_dim, window, rule = usage
        blocks = rule if isinstance(rule, Blocks) else None
        length = max(min(2 * usage.reach, MOST_TOKENS), 80 * window.stride) + queries + 3
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int, scale: float = 1) -> Tensor:
            # Every dtype holds these values exactly, and so does TF32.
            values = torch.randn(2, *shape, generator=generator, device="cpu") * scale
            if isinstance(rule, Ranking):  # whole numbers have exact products, so no rounding flips a pick
                values = values.round()
            return values.bfloat16().to(device, dtype)

        with _apart_from_the_caller(device):
            inputs = {"q": draw(queries, heads, dim, scale=2)}
            branches = {"_cmp": blocks.compressed, "_slc": Band(), "_win": window} if blocks else {"": window}
            for suffix, band in branches.items():
                inputs[f"k{suffix}"] = draw(band.key_count(length), kv_heads, dim)
                inputs[f"v{suffix}"] = draw(band.key_count(length), kv_heads, value_dim)
            starts = torch.tensor([[3], [length - queries // 3]], device=device)
            whole = Layout.packed(torch.arange(length, device=device) == starts)
            layout = Layout(whole.positions[:, -queries:], whole.starts[:, -queries:])
            counted = torch.ones(2, queries, kv_heads, dtype=torch.bool, device=device)
            if blocks:
                inputs["gates"] = draw(queries, heads, 3).sigmoid()
                counted = _clear_picks(inputs["q"].double(), inputs["k_cmp"].double(), blocks, layout)
            far = None
            if isinstance(rule, Picks):
                shape = 2, queries, rule.pickers, rule.slots
                listed = torch.randint(-1, length // rule.block_size + 1, shape, generator=generator, device="cpu")
                far = rule.columns(listed.to(device), layout)
            return cls(usage, inputs, layout, draw(queries, heads, value_dim), counted, far, decode_rows)

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        with _apart_from_the_caller(self.usage.device):
            return self._results(reference, torch.float64)

    def fused_results(self) -> dict[str, Tensor]:
        with _apart_from_the_caller(self.usage.device):
            return self._results(fused, self.usage.dtype)

    def mismatch(self) -> str | None:
        """Runs the kernels, and names the first result that is wrong."""
        found = self.fused_results()
        tolerance = TF32_TOLERANCE if self.usage.shape.precision == "tf32" else TOLERANCES[self.usage.dtype]
        if isinstance(self.usage.rule, Ranking):
            tolerance = 0
        for name, expected in self.expected.items():
            overall, worst_row = errors(found[name], expected)
            if not overall <= tolerance:
                return f"{name} is off by {overall:.2g} of its size, where rounding explains {tolerance:.2g}"
            if not worst_row <= ROW_ALLOWANCE * tolerance:
                return f"{name} is off by {worst_row:.2g} of its size at one token"
        return None

    def _results(self, path: ModuleType, dtype: torch.dtype) -> dict[str, Tensor]:
        usage = self.usage
        rule = usage.rule
        layout = self.layout
        leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in self.inputs.items()}
        counted = self.counted.repeat_interleave(usage.heads // usage.kv_heads, 2)[..., None]

        def attend(rows: Tensor, tokens: slice) -> Tensor:
            here = Layout(layout.positions[rows, tokens], layout.starts[rows, tokens])
            q, *rest = (x[rows] for x in leaves.values())
            q = q[:, tokens]
            if isinstance(rule, Blocks):
                *kv, gates = rest
                out = path.nsa_attention(q, NsaKeys(*kv), gates[:, tokens], rule, usage.band.units, here)
                return out * counted[rows, tokens]
            k, v = rest
            if isinstance(rule, Ranking):
                return path.best_blocks(q.detach(), k.detach(), rule, here).sort().values.double()
            if self.far is not None:
                return path.block_attention(q, k, v, self.far[rows, tokens], usage.band.unit, here)
            return path.band_attention(q, k, v, usage.band, here)

        out = attend(torch.arange(2, device=usage.device), slice(None))
        results = {"the output": out.detach()}
        if out.requires_grad:
            gradients = torch.autograd.grad(out, list(leaves.values()), self.dout.to(dtype))
            results |= {f"the gradient of {name}": x for name, x in zip(leaves, gradients, strict=True)}
        with torch.no_grad():
            rows = torch.arange(self.decode_rows, device=usage.device) % 2
            return results | {"a decoding step's output": attend(rows, slice(-1, None))}


def _clear_picks(q: Tensor, k_cmp: Tensor, blocks: Blocks, layout: Layout) -> Tensor:
    """Where a slightly softer and a slightly sharper softmax pick the same blocks, no rounding picks others."""
    softer, sharper = (reference.far_blocks(q * scale, k_cmp, blocks, layout).sort().values for scale in (0.99, 1.01))
    return (softer == sharper).all(-1)


def errors(found: Tensor, expected: Tensor) -> tuple[float, float]:
    """Relative errors: of the whole tensor, and of its worst row. NaN if anything is not finite."""
    off = (found - expected).norm(dim=-1)
    size = expected.norm(dim=-1)
    typical = size.square().mean().sqrt() + 0.05  # some gradients are zero throughout
    return float(off.square().mean().sqrt() / typical), float((off / (size + typical)).max())
