"""The steps of an online softmax and of its gradient, which every attention kernel is made of."""

import triton
import triton.language as tl

from skimlm.model.ops.kernels.rows import LOG2E, LOWEST, load_rows, padded


@triton.jit
def start(M: tl.constexpr, SHAPE: tl.constexpr):
    """The state before any key: the weighted sum of values, the highest score and the sum of weights."""
    return tl.zeros((M, padded(SHAPE.E)), tl.float32), tl.full((M,), LOWEST, tl.float32), tl.zeros((M,), tl.float32)


@triton.jit
def absorb(out, top, mass, products, v, SHAPE: tl.constexpr):
    """Add a tile of keys, given their unscaled products with the queries."""
    scale: tl.constexpr = LOG2E * SHAPE.D**-0.5
    new_top = tl.maximum(top, tl.max(products, 1) * scale)
    weights = tl.exp2(products * scale - new_top[:, None])
    keep = tl.exp2(top - new_top)
    out = tl.dot(weights.to(v.dtype), v, out * keep[:, None], input_precision=SHAPE.precision)
    return out, new_top, mass * keep + tl.sum(weights, 1)


@triton.jit
def finish(out, top, mass):
    """The output and the log-sum-exp. A row that saw no key gives 0 and `LOWEST`."""
    mass = tl.where(mass == 0, 1.0, mass)
    return out * (1 / mass)[:, None], top + tl.log2(mass)


@triton.jit
def attend_once(products, v, SHAPE: tl.constexpr):
    """`start`, `absorb` and `finish` for a single tile, without the rescaling."""
    scale: tl.constexpr = LOG2E * SHAPE.D**-0.5
    top = tl.max(products, 1) * scale
    weights = tl.exp2(products * scale - top[:, None])
    return finish(tl.dot(weights.to(v.dtype), v, input_precision=SHAPE.precision), top, tl.sum(weights, 1))


@triton.jit
def absorb_parts(
    out, top, mass, Parts, PartLse, rows, live, COUNT: tl.constexpr, SHAPE: tl.constexpr, GAPS: tl.constexpr = False
):
    """Add finished partial results, `[groups, COUNT, G, E]`. With GAPS, one whose log-sum-exp is -inf is missing."""
    STEP: tl.constexpr = min(COUNT, 8 if out.shape[0] * out.shape[1] <= 2048 else 2)
    first = rows // SHAPE.G * (COUNT * SHAPE.G) + rows % SHAPE.G
    for begin in range(0, COUNT, STEP):
        # All of a step's loads come first, so that they are in flight together.
        parts = ()
        lses = ()
        new_top = top
        for i in tl.static_range(STEP):
            at = first + (begin + i) * SHAPE.G
            real = live & (begin + i < COUNT)
            lse = tl.load(PartLse + at, mask=real, other=float("-inf"))
            if GAPS:
                real = lse != float("-inf")
            parts += (load_rows(Parts, at, real, SHAPE.E),)
            lses += (lse,)
        for i in tl.static_range(STEP):
            new_top = tl.maximum(new_top, lses[i])
        keep = tl.exp2(top - new_top)
        out = out * keep[:, None]
        top = new_top
        mass = mass * keep
        for i in tl.static_range(STEP):
            weight = tl.exp2(lses[i] - top)
            out = out + weight[:, None] * parts[i]
            mass = mass + weight
    return out, top, mass


@triton.jit
def band_products(q, k, column, first, stop, partly_hidden, SHAPE: tl.constexpr):
    """Products of queries with the keys from `column` on, and -inf where a query's band does not cover a key."""
    products = tl.dot(q, k.T, input_precision=SHAPE.precision)
    if partly_hidden:  # the same for the whole program, and false for most tiles
        columns = column + tl.arange(0, k.shape[0])[None, :]
        products = tl.where((columns >= first[:, None]) & (columns < stop[:, None]), products, float("-inf"))
    return products


@triton.jit
def score_gradients(products, dweights, lse, delta, SHAPE: tl.constexpr):
    """The attention weights, and the gradient of the scaled scores."""
    weights = tl.exp2(products * (LOG2E * SHAPE.D**-0.5) - lse)
    return weights, weights * (dweights - delta)
