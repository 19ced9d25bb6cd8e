"""What every attention must do. A new one, in conf/attention or under SKIMLM_CONFIG_DIR, is tested with no edit."""

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from skimlm.errors import UserError
from skimlm.model import stepping
from skimlm.model.flops import parameter_count, parameters_in_use, work_against_dense
from skimlm.model.generation import generate, prefill
from tests.helpers import (
    WITH_THE_USERS,
    assert_close,
    boundaries_of,
    compose,
    each_backend,
    needs_gpu,
    needs_triton,
    random_ids,
    small_model,
)

pytestmark = pytest.mark.parametrize("attention", WITH_THE_USERS)

LENGTH = 170  # past the 128 tokens at which tiny NSA begins to choose, and five of tiny SBLA's blocks
TOLERANCE = {"reference": 1e-10, "fused": 1e-4}


def sized_for(backend):
    return ["model.layers=1", "model.heads=2", "model.kv_heads=1"] if backend == "fused" else []


def objective(model, ids, boundaries=None):
    """A loss on the logits, and whatever the attentions add."""
    weights = torch.full(ids.shape, 1 / ids.numel(), device=ids.device, dtype=model.head.weight.dtype)
    hidden, added = model.training_pass(ids, weights, boundaries=boundaries)
    return model.head(hidden).square().mean() + (0 if added is None else added)


def gradients_of(loss, model):
    """Zeros for the parameters that only an attention's own loss reaches."""
    return torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def through_cache(model, ids, sizes, cache, boundaries=None):
    marks = [None] * len(sizes) if boundaries is None else boundaries.split(sizes, 1)
    with torch.no_grad():
        return torch.cat(
            [model(x, boundaries=m, cache=cache) for x, m in zip(ids.split(sizes, 1), marks, strict=True)], 1
        )


@each_backend
@pytest.mark.parametrize("scale", [1, 3000])
def test_later_tokens_change_no_earlier_logit(attention, backend, scale, monkeypatch):
    """The larger scale puts attention logits above 1e4, where a finite mask would leak."""
    # Later picks move a query within its tile. That changes nothing on a card, but it changes how numpy rounds.
    matmul = numpy.matmul
    monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype: matmul(a, b, dtype="float64").astype(dtype))
    model, _ = small_model(attention, *sized_for(backend), backend=backend)
    with torch.no_grad():
        for layer in model.attentions():
            layer.q.norm.weight *= scale
        ids = random_ids(1, LENGTH)
        before = model(ids)
        for cut in (1, 33, 127, 150):
            after = model(torch.cat([ids[:, :cut], (ids[:, cut:] + 1) % 50], 1))
            assert_close(after[:, :cut], before[:, :cut], 1e-12 if backend == "reference" else 1e-6)
            assert (after[:, cut:] - before[:, cut:]).abs().max() > 0.01


@pytest.mark.slow
@given(st.lists(st.one_of(st.just(1), st.integers(1, 70)), min_size=1, max_size=8), st.sampled_from([None, 0, 37]))
def test_any_chunking_gives_the_full_pass(attention, sizes, spare):
    model, _ = small_model(attention)
    sizes = [*sizes, max(LENGTH - sum(sizes), 1), 1, 1]
    ids, cache = random_ids(2, sum(sizes)), model.new_cache(None if spare is None else sum(sizes) + spare)
    assert_close(through_cache(model, ids, sizes, cache), model(ids), 1e-10)


def test_token_by_token_gives_the_full_pass_and_its_blocks(attention):
    model, _ = small_model(attention)
    ids, cache = random_ids(1, LENGTH), model.new_cache()
    with torch.no_grad():
        steps, (hidden, insights) = [model.inspect(x, cache=cache) for x in ids.split(1, 1)], model.inspect(ids)
    assert_close(torch.cat([step[0] for step in steps], 1), hidden, 1e-10)
    for layer, insight in insights.items():
        for branch, gate in insight.gates.items():
            assert_close(torch.cat([step[1][layer].gates[branch] for step in steps], 1), gate, 1e-10)
        if insight.selection:
            blocks = torch.cat([step[1][layer].selection.blocks for step in steps], 1)
            assert torch.equal(blocks, insight.selection.blocks)


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize("capacity", [None, 200])
def test_fused_chunks_give_the_reference_pass(attention, capacity):
    model, _ = small_model(attention, *sized_for("fused"), backend="fused")
    ids, boundaries = random_ids(2, LENGTH), boundaries_of([LENGTH], [13, LENGTH - 13])
    got = through_cache(model, ids, [1, 100, 3, 40, 1, 24, 1], model.new_cache(capacity), boundaries)
    model.backend = "reference"
    assert_close(got, model(ids, boundaries=boundaries), 1e-4)


@each_backend
def test_packed_documents_give_the_outputs_and_gradients_of_each_alone(attention, backend):
    model, _ = small_model(attention, *sized_for(backend), backend=backend)
    lengths = [1, 31, 781, 1267] if backend == "reference" else [1, 31, 171, 37]
    ids = random_ids(1, sum(lengths))
    packed = model(ids, boundaries=boundaries_of(lengths))
    model.backend = "reference"
    alone = torch.cat([model(x) for x in ids.split(lengths, 1)], 1)
    assert_close(packed, alone, TOLERANCE[backend])
    gradients = (gradients_of(out.square().mean(), model) for out in (packed, alone))
    for (name, _), a, b in zip(model.named_parameters(), *gradients, strict=True):
        assert_close(a, b, TOLERANCE[backend], name)


@pytest.mark.parametrize("sizes", [[1] * LENGTH, [50, 3, 64, 53]], ids=["tokens", "chunks"])
def test_documents_may_start_inside_a_cache(attention, sizes):
    model, _ = small_model(attention)
    ids, boundaries = random_ids(2, LENGTH), boundaries_of([17, 2, 151], [150, 20])
    assert_close(
        through_cache(model, ids, sizes, model.new_cache(), boundaries), model(ids, boundaries=boundaries), 1e-10
    )


def test_unequal_prompts_give_what_each_gives_alone(attention, monkeypatch):
    monkeypatch.setattr("skimlm.model.generation.CHUNK_ACTIVATIONS", 0)
    monkeypatch.setattr("skimlm.model.generation.SHORTEST_CHUNK", 64)
    model, _ = small_model(attention)
    prompts = [random_ids(length, seed=length).tolist() for length in (1, 150, 31, 93)]
    logits = prefill(model, prompts, model.new_cache())
    assert_close(logits, torch.cat([model(torch.tensor([p], device=model.device))[:, -1] for p in prompts]), 1e-10)
    assert generate(model, prompts, 40) == [generate(model, [prompt], 40)[0] for prompt in prompts]


@pytest.mark.parametrize("rows", [[2, 0, 0], [1, 1, 0, 2]])
def test_reordered_rows_continue_their_own_text(attention, rows):
    model, _ = small_model(attention)
    ids, boundaries, cache = random_ids(3, LENGTH), boundaries_of([LENGTH], [5, 165], [18, 152]), model.new_cache()
    through_cache(model, ids[:, :130], [130], cache, boundaries[:, :130])
    cache.reorder(torch.tensor(rows, device=ids.device))
    want = model(ids, boundaries=boundaries)[rows, 130:]
    assert_close(through_cache(model, ids[rows, 130:], [1, 39], cache), want, 1e-10)


def test_a_fixed_cache_keeps_its_buffers_and_needs_no_host_state(attention):
    """As a CUDA graph replays a step: the same addresses, and a host-side length that no longer moves."""
    model, _ = small_model(attention)
    ids, cache = random_ids(1, LENGTH), model.new_cache(LENGTH)
    outs = [through_cache(model, ids[:, :20], [20], cache)]
    addresses = [x.data_ptr() for layer in cache.layers for x in layer.tensors.values()]
    for token in ids[:, 20:].split(1, 1):
        cache.cursor.length = 20
        outs.append(through_cache(model, token, [1], cache))
    assert_close(torch.cat(outs, 1), model(ids), 1e-10)
    assert addresses == [x.data_ptr() for layer in cache.layers for x in layer.tensors.values()]
    with pytest.raises(UserError, match="capacity=170"):
        model(ids, cache=cache)


@needs_gpu
@needs_triton
@pytest.mark.gpu
def test_a_decoding_step_replays_in_a_cuda_graph(attention):
    model, _ = small_model(attention, backend="fused")
    ids, cache = random_ids(2, LENGTH), model.new_cache(LENGTH)
    through_cache(model, ids[:, :120], [119, 1], cache)
    token, graph, outs = ids[:, :1].clone(), torch.cuda.CUDAGraph(), []
    with torch.no_grad(), torch.cuda.graph(graph):
        logits = model(token, cache=cache)
    for next_token in ids[:, 120:].split(1, 1):
        token.copy_(next_token)
        graph.replay()
        outs.append(logits.clone())
    assert_close(torch.cat(outs, 1), model(ids)[:, 120:], 1e-4)


@needs_gpu
@needs_triton
@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_generation_under_a_graph_gives_the_reference_tokens(attention, compiled):
    prompts = [random_ids(length, seed=length).tolist() for length in (150, 31)]
    fused, reference = (small_model(attention, backend=name)[0] for name in ("fused", "reference"))
    assert generate(fused, prompts, 20, compile=compiled) == generate(reference, prompts, 20)


@each_backend
def test_one_token_gives_every_parameter_a_finite_gradient(attention, backend):
    """DDP fails on a parameter that gets none."""
    model, _ = small_model(attention, *sized_for(backend), backend=backend)
    objective(model, random_ids(1, 1)).backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.slow
def test_every_short_length_is_finite(attention):
    model, _ = small_model(attention, "model.layers=1", dtype=torch.float32)
    for length in range(1, 131):
        loss = objective(model, random_ids(1, length))
        assert all(x.isfinite().all() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))), length


@pytest.mark.parametrize("mode", ["autocast", "cast"])
def test_bfloat16_stays_near_float32_in_training_and_decoding(attention, mode):
    model, _ = small_model(attention, dtype=torch.float32)
    ids = random_ids(1, 90)
    want = model(ids)
    model.to(torch.bfloat16 if mode == "cast" else torch.float32)
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=mode == "autocast"):
        logits, cached = model(ids), through_cache(model, ids, [60, 1, 29], model.new_cache())
    logits.float().square().mean().backward()
    for got in (logits, cached):
        assert (got - want).norm() / want.norm() < 0.05


@pytest.mark.slow
@needs_triton
def test_the_fused_model_compiles_to_one_graph_for_any_documents(attention):
    torch._dynamo.reset()
    model, _ = small_model(attention, *sized_for("fused"), backend="fused")
    compiled, ids = torch.compile(objective, fullgraph=True, backend="aot_eager"), random_ids(1, 150)
    compiled(model, ids, boundaries_of([150]))
    with torch._dynamo.config.patch(error_on_recompile=True):
        losses = [run(model, ids, boundaries_of([7, 143])) for run in (compiled, objective)]
    for a, b in zip(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses), strict=True):
        assert_close(a, b, 1e-5)


@pytest.mark.slow
@needs_triton
def test_a_compiled_step_gives_the_full_pass_from_at_most_two_graphs(attention, monkeypatch):
    """The steps take in some that complete a block in one row only, and some that complete none."""
    torch._dynamo.reset()
    compiler = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(stepping._run, fullgraph=True, backend=compiler)
    monkeypatch.setattr(stepping, "_compiled_run", lambda: compiled)
    model, _ = small_model(attention, *sized_for("fused"), backend="fused")
    ids, padding = random_ids(2, 162), 1
    stepper = stepping.Stepper(model, 162, compiled=True)
    with torch.no_grad():
        model.backend = "reference"
        want = model(ids, boundaries=boundaries_of([162], [padding, 162 - padding]))[:, 157:]
        prefill(model, [ids[0, :157].tolist(), ids[1, padding:157].tolist()], stepper.cache)
        model.backend = "fused"
        assert_close(torch.cat([stepper(token).clone() for token in ids[:, 157:].split(1, 1)], 1), want, 1e-4)
    assert compiler.frame_count == 1 + bool(stepper.cache.cursor.pooled_bands)


def test_exactly_the_idle_parameters_get_no_gradient(attention):
    model, _ = small_model(attention)
    objective(model, random_ids(2, 257)).backward()
    idle = sum(int((p.grad == 0).sum()) for p in model.layers.parameters())
    assert idle == parameter_count(model) - parameters_in_use(model, 257)


def test_an_added_loss_changes_no_output_and_is_the_same_in_any_batch(attention):
    (model, _), ids = small_model(attention), random_ids(3, LENGTH)
    weights, boundaries = torch.rand(3, LENGTH).to(model.head.weight), boundaries_of([LENGTH], [9, 161], [80, 90])
    hidden, added = model.training_pass(ids, weights, boundaries=boundaries)
    assert torch.equal(hidden, model.hidden_states(ids, boundaries=boundaries))
    if added is not None:
        model.train().recompute = True
        rows = sum(model.training_pass(ids[[i]], weights[[i]], boundaries=boundaries[[i]])[1] for i in (2, 0, 1))
        for a, b in zip(*((x, *gradients_of(x, model)) for x in (rows, added)), strict=True):
            assert_close(a, b, 1e-10)


def test_work_is_counted_and_an_unknown_setting_is_refused(attention):
    assert 0 < work_against_dense(small_model(attention)[0], 4096) <= 1
    assert (
        compose(f"attention={attention}", "block_sizes=paper").attention.keys()
        == compose(f"attention={attention}").attention.keys()
    )
    with pytest.raises(UserError, match=r"attention\.colour is not a setting"):
        small_model(attention, "+attention.colour=red")
