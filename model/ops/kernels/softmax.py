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
    weights, keep = tl.exp2(products * scale - new_top[:, None]), tl.exp2(top - new_top)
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
def absorb_parts(out, top, mass, Parts, PartLse, rows, live, COUNT: tl.constexpr, SHAPE: tl.constexpr):
    """Add finished partial results, laid out as `[groups, COUNT, G, E]`."""
    first = rows // SHAPE.G * (COUNT * SHAPE.G) + rows % SHAPE.G
    part = tl.arange(0, padded(COUNT, 1))[None, :]
    lse = tl.load(PartLse + first[:, None] + part * SHAPE.G, mask=live[:, None] & (part < COUNT), other=float("-inf"))
    new_top = tl.maximum(top, tl.max(lse, 1))
    keep = tl.exp2(top - new_top)
    out, mass = out * keep[:, None], mass * keep
    # The weights do not depend on one another, so several parts are in flight at once.
    for i in tl.range(COUNT, loop_unroll_factor=4):
        weight = tl.exp2(tl.load(PartLse + first + i * SHAPE.G, mask=live, other=float("-inf")) - new_top)
        out += weight[:, None] * load_rows(Parts, first + i * SHAPE.G, live, SHAPE.E)
        mass += weight
    return out, new_top, mass


@triton.jit
def band_products(q, k, column, first, stop, partly_hidden, SHAPE: tl.constexpr):
    """Products of queries with the keys from `column` on, and -inf where a query's band does not cover a key."""
    products = tl.dot(q, k.T, input_precision=SHAPE.precision)
    if partly_hidden:  # the same for the whole program, and false for most tiles
        columns = column + tl.arange(0, k.shape[0])[None, :]
        products = tl.where((columns >= first[:, None]) & (columns < stop[:, None]), products, float("-inf"))
    return products


@triton.jit
def key_gradients(dk, dv, products, q, v, dout, lse, delta, SHAPE: tl.constexpr):
    """Add a tile of queries to dk, which is left unscaled, and dv. `products` and the returned dscores are keys first."""
    weights = tl.exp2(products * (LOG2E * SHAPE.D**-0.5) - lse[None, :])
    dv = tl.dot(weights.to(dout.dtype), dout, dv, input_precision=SHAPE.precision)
    dscores = (weights * (tl.dot(v, dout.T, input_precision=SHAPE.precision) - delta[None, :])).to(q.dtype)
    return tl.dot(dscores, q, dk, input_precision=SHAPE.precision), dv, dscores


@triton.jit
def load_query_side(Q, DOut, Lse, Delta, rows, live, SHAPE: tl.constexpr):
    """What `key_gradients` needs of some queries. Rows that are not live get no weight."""
    q, dout = load_rows(Q, rows, live, SHAPE.D), load_rows(DOut, rows, live, SHAPE.E)
    return q, dout, tl.load(Lse + rows, mask=live, other=float("inf")), tl.load(Delta + rows, mask=live, other=0)
