"""Each attention against its definition, and the decoder against transformers."""

import pytest
import torch

from skimlm.errors import UserError
from skimlm.model.build import build_model
from skimlm.model.cache import SPARE_ROWS, Buffers, Cache
from skimlm.model.flops import parameter_count, training_flops_per_token, work_against_dense
from skimlm.model.generation import Sampling, generate, prefill
from tests import oracle
from tests.helpers import ATTENTIONS, DEVICE, assert_close, compose, each_backend, random_ids, small_model

VARIANTS = [
    ["dense"],
    ["dense", "model.qk_norm=false"],
    ["window"],
    ["nsa"],
    ["nsa", "attention.compressor=pool", "attention.shared_kv=true"],
    ["sbla"],
    ["sbla", "attention.window=31"],
    ["sbla", "attention.mode=hybrid"],
    ["moba", "attention.select_count=4"],
    ["msa", "attention.select_count=4"],
]


@each_backend
@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_a_layer_matches_its_equations(variant, backend):
    (model, config), (exact, _) = small_model(*variant, backend=backend), small_model(*variant)
    layer, exact_layer = next(model.attentions()), next(exact.cpu().attentions())
    x = torch.randn(150, 32, dtype=torch.float64, requires_grad=True)
    want = oracle.LAYERS[variant[0]](exact_layer, x, config.model, config.attention)
    got = layer(x[None].to(DEVICE, model.head.weight.dtype), model.context(random_ids(1, 150), None, None), Buffers())[
        0
    ]
    tolerance, dout = 1e-10 if backend == "reference" else 3e-5, torch.randn_like(want)
    assert_close(got, want, tolerance)
    named = [{name: p for name, p in m.named_parameters() if "index_" not in name} for m in (layer, exact_layer)]
    gradients = (torch.autograd.grad(y, [x, *m.values()], dout.to(y)) for y, m in zip((got, want), named, strict=True))
    for name, a, b in zip(["x", *named[0]], *gradients, strict=True):
        assert b.abs().max() > 0, name
        assert_close(a, b, tolerance, name)


@pytest.mark.parametrize("tied", [False, True])
def test_dense_equals_transformers_llama(tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    model, _ = small_model("dense", "model.qk_norm=false", f"model.tie_embeddings={tied}", dtype=torch.float32)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=2, rms_norm_eps=1e-6, **sizes)).to(DEVICE)
    names = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
    in_layer = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    in_layer |= {f"mlp.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")}
    in_layer |= {
        f"attention.{a}": f"self_attn.{b}_proj"
        for a, b in zip(["q.proj", "kv.k.proj", "kv.v.proj", "out"], "qkvo", strict=True)
    }
    names |= {f"layers.{i}.{a}": f"model.layers.{i}.{b}" for i in range(2) for a, b in in_layer.items()}
    llama.load_state_dict({f"{names[key.removesuffix('.weight')]}.weight": x for key, x in model.state_dict().items()})
    ids = random_ids(2, 100)
    assert_close(model(ids), llama(ids).logits, 1e-5)


CHANGES = {
    "dense": "model.layers=1 model.dim=16 model.heads=2 model.kv_heads=1 model.head_dim=4 model.mlp_dim=8 "
    "model.qk_norm=false model.tie_embeddings=false model.rope_theta=100 model.norm_eps=0.1 model.qkv_bias=true "
    "model.out_bias=true model.mlp_bias=true model.rope_scaling={kind:linear,factor:2} +model.vocab_size=60",
    "window": "attention.window=31",
    "nsa": "attention.compress_block=16 attention.compress_stride=2 attention.select_block=8 attention.select_count=5 "
    "attention.window=31 attention.compressor=pool attention.shared_kv=true attention.branches=[compressed,window] "
    "attention.selector_loss=0.5 attention.selector_queries=9",
    "moba": "attention.select_block=8 attention.select_count=5",
    "msa": "attention.select_block=8 attention.select_count=5 attention.index_dim=8 attention.index_loss=0.5 "
    "attention.index_queries=9",
    "sbla": "attention.block_size=16 attention.latent_dim=8 attention.window=33 attention.mode=hybrid "
    "attention.dropout=0.5 attention.max_blocks=6",
}


@pytest.mark.slow
@pytest.mark.parametrize("attention", CHANGES)
def test_every_setting_changes_the_result(attention):
    (base, config), ids, changes = small_model(attention), random_ids(1, 170), CHANGES[attention].split()
    settings = config.model.model_dump() if attention == "dense" else config.attention.keys() - {"_target_"}
    assert {change.partition("=")[0].partition(".")[2] for change in changes} == set(settings)
    for change in changes:
        model, _ = small_model(attention, change)
        if "max_blocks" in change:
            with pytest.raises(UserError, match="193 tokens exceed SBLA's 6 blocks"):
                model(random_ids(1, 193))
        elif "_loss=" in change or "_queries=" in change:
            changed, usual = (x.training_pass(ids, torch.ones_like(ids) / 170)[1] for x in (model, base))
            assert (changed - usual).abs() > 1e-4, change
        else:
            assert (model.train()(ids)[..., :50] - base(ids)).abs().max() > 1e-4, change


def test_rotations_survive_casting_the_model():
    model, _ = small_model("dense", dtype=torch.bfloat16)
    x, rotate = (
        torch.randn(1, 65_536, 2, 8).to(DEVICE, torch.bfloat16),
        model.context(random_ids(1, 65_536), None, None).rotate,
    )
    want = oracle.rope(x[0, -1:].double().cpu(), [65_535], 10_000.0)
    assert ((rotate(x)[0, -1:].cpu() - want).abs() <= want.abs() * 2**-8).all()


def test_a_fresh_compressed_key_is_the_mean_of_the_rotated_keys(monkeypatch):
    config, seen = compose("attention=nsa", "attention.shared_kv=true"), []
    monkeypatch.setattr("skimlm.model.attention.nsa.nsa_attention", lambda *x, **_: seen.append(x) or x[0])
    build_model(config.model, config.attention, 50)(random_ids(1, 100).cpu())
    _, k_cmp, _, k_slc, *_ = seen[0]
    assert_close(k_cmp, k_slc.unfold(1, 8, 4).mean(-1), 1e-5)


@pytest.mark.slow
def test_shared_weights_start_the_same_for_a_seed():
    def start(attention, seed):
        config = compose(f"attention={attention}")
        return build_model(config.model, config.attention, 50, seed=seed).state_dict()

    dense = start("dense", 3)
    for attention in ATTENTIONS:
        other = start(attention, 3)
        for name, x in dense.items():
            # A norm after the output projection, as SBLA has, takes the depth scaling of 1/2 on its gain instead.
            scales = (1, 2) if name.endswith("attention.out.weight") else (1,)
            assert any(torch.equal(x * scale, other[name]) for scale in scales), (attention, name)
    assert not torch.equal(dense["embedding.weight"], start("dense", 4)["embedding.weight"])


@pytest.mark.parametrize(("preset", "millions"), [("mini", 31), ("small", 124), ("medium", 366), ("large", 1070)])
def test_preset_sizes(preset, millions):
    config = compose(f"model={preset}", "attention=dense")
    with torch.device("meta"):
        assert round(parameter_count(build_model(config.model, config.attention, 49_152)) / 1e6) == millions


def test_nsa_work_at_the_papers_settings():
    model, _ = small_model("nsa", "block_sizes=paper")
    assert [round(work_against_dense(model, n), 2) for n in (1024, 2048, 4096, 8192)] == [1.81, 1.25, 0.73, 0.42]


def test_dense_flops_are_the_usual_formula():
    model, _ = small_model("dense")
    matrices = sum(p.numel() for p in model.parameters() if p.ndim == 2)
    assert training_flops_per_token(model, 999) == 6 * matrices + 12 * 2 * 32 * 500


def test_sblas_cache_holds_little_more_than_its_window():
    (model, _), sizes = small_model("sbla", "model.layers=1", dtype=torch.float32), []
    for length in (640, 6400):
        with torch.no_grad():
            model(random_ids(1, length), cache=(cache := model.new_cache()))
        sizes.append(cache.nbytes)
    assert sizes[1] - sizes[0] == 180 * 2 * 32 * 4
    assert sizes[0] == (2 * 32 + 31 + 3 * SPARE_ROWS) * 16 * 4 + 22 * 2 * 32 * 4


@pytest.mark.parametrize("padding", [0, 5])
def test_a_step_that_completes_no_block_runs_no_compressor(padding):
    (model, _), ran = small_model("nsa", "model.layers=1"), []
    cache = model.new_cache()
    with torch.no_grad():
        prefill(model, [[1] * 20, [1] * (20 - padding)], cache)
        model.layers[0].attention.compress_v.register_forward_hook(lambda *_: ran.append(cache.length + 1))
        for token in random_ids(2, 9).split(1, 1):
            model(token, cache=cache)
    assert ran == ([21, 24, 25, 28, 29] if padding else [24, 28])


def test_a_cache_joins_biased_projections_and_leaves_wrapped_ones_alone():
    (model, _), ids = small_model("nsa", "model.qkv_bias=true", "model.mlp_bias=true"), random_ids(2, 40)
    model.layers[0].mlp.up = torch.nn.Sequential(model.layers[0].mlp.up, torch.nn.Tanh())
    with torch.no_grad():
        for name, bias in model.named_parameters():
            if name.endswith("bias"):
                bias.normal_()
        assert_close(model(ids, cache=(cache := Cache(2, joins=True))), model(ids), 1e-10)
    assert [{"qkv", "mlp"} & set(layer.constants) for layer in cache.layers] == [{"qkv"}, {"qkv", "mlp"}]


def test_a_step_cannot_be_compiled_on_the_pytorch_path():
    with pytest.raises(UserError, match="needs the fused path"):
        generate(small_model("nsa")[0], [[1]], 2, compile=True)


def test_a_growing_cache_seldom_moves():
    (model, _), addresses = small_model("dense", "model.layers=1"), []
    cache = model.new_cache()
    with torch.no_grad():
        for token in random_ids(1, 200).split(1, 1):
            model(token, cache=cache)
            addresses.append(cache.layers[0].tensors["k"].data_ptr())
    assert sum(a != b for a, b in zip(addresses, addresses[1:], strict=False)) == 8  # noqa: RUF007


def test_sbla_refuses_a_window_that_hides_the_past():
    with pytest.raises(UserError, match="at least 31"):
        small_model("sbla", "attention.window=30")


@pytest.mark.parametrize(
    ("settings", "want"),
    [
        ({}, [1, 0, 0, 0]),
        ({"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.685, 0.247, 0.062, 0.007]),
        ({"temperature": 1, "top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.81}, [0.526, 0.316, 0.158, 0]),
        ({"temperature": 1, "top_p": 0.01}, [1, 0, 0, 0]),
        ({"temperature": 1e-60}, [1, 0, 0, 0]),
    ],
)
def test_sampling_frequencies(settings, want):
    logits = torch.tensor([0.15, 0.5, 0.05, 0.3]).log().expand(20_000, -1)
    counts = Sampling(**settings).pick(logits, torch.Generator().manual_seed(0)).bincount(minlength=4)[[1, 3, 0, 2]]
    assert (counts / 20_000).tolist() == pytest.approx(want, abs=0.012)
    assert (counts == 0).tolist() == [share == 0 for share in want]


def test_generation_is_seeded_and_stops_row_by_row():
    (model, _), prompts, sampling = small_model("nsa"), [[1, 2], [3]], Sampling(temperature=2, seed=5)
    free = generate(model, prompts, 30, sampling)
    assert free == generate(model, prompts, 30, sampling) != generate(model, prompts, 30, Sampling(temperature=2))
    stop = free[0][7]
    assert generate(model, prompts, 30, sampling, stop) == [row[: [*row, stop].index(stop)] for row in free]


def test_bad_model_inputs_are_refused():
    model, _ = small_model("dense")
    with pytest.raises(UserError, match=r"\[batch, time\]"):
        model(random_ids(5))
    with pytest.raises(UserError, match="at least one token"):
        generate(model, [[1], []], 3)
    model(random_ids(2, 3), cache=(cache := model.new_cache()))
    with pytest.raises(UserError, match="holds 2 rows, not 1"):
        model(random_ids(1, 3), cache=cache)
