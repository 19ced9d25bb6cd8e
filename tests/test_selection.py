"""The losses that teach a selector, the yardsticks for its picks, and our layers outside our model."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

import skimlm
from skimlm.errors import UserError
from skimlm.model.attention.queries import Lottery
from skimlm.model.cache import Buffers
from skimlm.model.flops import work_against_dense
from skimlm.model.ops import Layout
from tests import oracle
from tests.helpers import (
    DEVICE,
    assert_close,
    assert_same_weights,
    boundaries_of,
    checkpoint_path,
    compose,
    each_attention,
    metrics,
    random_ids,
    refusal,
    small_model,
    succeeds,
    train,
)
from tests.test_ops import Largest

each_chooser = pytest.mark.parametrize("attention", ["nsa", "moba", "msa"])


def first_layer(*settings):
    model, config = small_model(*settings, "attention.select_count=4")
    return model.cpu(), next(model.attentions()), config


@pytest.mark.parametrize("attention", oracle.LOSSES)
@pytest.mark.parametrize("lengths", [[150], [21, 129]], ids=str)
def test_a_loss_and_its_gradients_match_the_equations(attention, lengths):
    model, layer, config = first_layer(attention)
    x, ids = torch.randn(150, 32, dtype=torch.float64, requires_grad=True), random_ids(1, 150).cpu()
    lottery = Lottery.of(torch.rand(1, 150, dtype=torch.float64), ids)
    context = model.context(ids, boundaries_of(lengths).cpu() if len(lengths) > 1 else None, None, lottery=lottery)
    layer(x[None], context, Buffers())
    each = torch.cat(
        [oracle.LOSSES[attention](layer, part, config.model, config.attention) for part in x.split(lengths)]
    )
    want = each[lottery.draw(64, context.layout)[0].tokens].mean() * lottery.weights.sum()
    found = [(y, *torch.autograd.grad(y, [x, *layer.parameters()], allow_unused=True)) for y in (*context.losses, want)]
    taught = set()
    for name, a, b in zip(["loss", "x", *dict(layer.named_parameters())], *found, strict=True):
        assert (a is None) == (b is None), name
        if a is not None:
            assert_close(a, b, 1e-9, name)
            taught.add(name.partition(".")[0])
    assert taught == {"nsa": {"loss", "x", "kv_cmp", "compress_k"}, "msa": {"loss", "index_q", "index_k"}}[attention]


def test_queries_are_drawn_by_weight_without_replacement():
    weights, layout = torch.tensor([1.0, 0, 2, 5]).expand(20_000, -1), Layout.plain(20_000, 4, 4, "cpu")
    lottery = Lottery.of(weights, torch.randint(50_000, (20_000, 4), generator=torch.Generator().manual_seed(0)))
    tokens = lottery.draw(2, layout)[0].tokens
    assert (tokens[:, 0].bincount() / 20_000).tolist() == pytest.approx([1 / 8, 0, 2 / 8, 5 / 8], abs=0.01)
    assert (tokens[tokens[:, 0] == 3, 1] == 2).float().mean() == pytest.approx(2 / 3, abs=0.015)
    assert lottery.draw(9, layout)[1][0].tolist() == pytest.approx([8 / 3] * 3 + [0])
    assert not Lottery.of(weights * 0, None).draw(2, layout)[1].any()


def test_msa_picks_what_transformers_indexer_picks():
    theirs = pytest.importorskip("transformers.models.minimax_m3_vl.modeling_minimax_m3_vl")
    pytest.importorskip("transformers", minversion="5.27")
    model, layer, config = first_layer("msa")
    sizes = dict(index_head_dim=16, index_n_heads=2, index_block_size=16, index_topk_blocks=4, index_local_blocks=1)
    rest = dict(hidden_size=32, rms_norm_eps=config.model.norm_eps, _attn_implementation="kernel")
    indexer = theirs.MiniMaxM3VLIndexer(SimpleNamespace(**sizes, **rest), 0).double()
    state = {f"{x}_proj.weight": getattr(layer, f"index_{x}").proj.weight for x in "qk"}
    indexer.load_state_dict(state | {f"{x}_norm.weight": getattr(layer, f"index_{x}").norm.weight - 1 for x in "qk"})
    angles = (torch.arange(150.0)[:, None] * config.model.rope_theta ** (-torch.arange(8) / 8)).repeat(1, 1, 2).double()
    x, insights = torch.randn(1, 150, 32, dtype=torch.float64), {}
    want, _ = indexer(x, (angles.cos(), angles.sin()), torch.arange(151)[None])
    layer(x, model.context(random_ids(1, 150).cpu(), None, None, insights), Buffers())
    assert torch.equal(insights[layer].selection.blocks.sort().values, want.transpose(1, 2).sort().values.long())


@pytest.mark.parametrize("attention", ["moba", "msa"])
def test_no_score_or_loss_makes_a_quadratic_tensor(attention):
    sizes = "model.layers=1", "model.heads=1", "model.kv_heads=1", "attention.select_count=3"
    model, ids = small_model(attention, *sizes, dtype=torch.float32)[0], random_ids(1, 8192)
    with Largest() as largest:
        model.training_pass(ids, torch.ones_like(ids).float())
    assert 0 < largest.size <= 8192**2 // 64


def test_msas_indexer_counts_as_work():
    wide, narrow = (work_against_dense(small_model("msa", f"attention.index_dim={n}")[0], 4096) for n in (16, 8))
    assert wide - narrow == pytest.approx(8 / (2 * 2 * 8))


@each_chooser
def test_the_mass_in_the_picks_the_best_and_random_blocks(attention):
    model, layer, config = first_layer(attention)
    x, found = torch.randn(1, 300, 32, dtype=torch.float64), {}
    for model.picker in ("own", "best", "random"):
        insights = {}
        layer(x, model.context(random_ids(1, 300).cpu(), None, None, insights), Buffers())
        found[model.picker] = insights[layer].selection
    own, measured = found["own"].mass, found["own"].mass["picked"][0].isfinite()
    dense = oracle.dense_weights(layer, x[0], config.model).unflatten(0, (found["own"].blocks.shape[2], -1)).mean(1)
    for selection in found.values():
        want = (dense * oracle.block_mask(selection.blocks[0], 16)).sum(2).mean(0)
        assert_close(selection.mass["picked"][0, measured], want[measured], 1e-10)
        assert torch.equal(selection.blocks >= 0, found["own"].blocks >= 0), "a yardstick has the same budget"
        assert attention != "nsa" or (selection.blocks[0, -1, 0, [0, 2, 3]] == torch.tensor([0, 17, 18])).all()
    assert measured.sum() > 40 and not measured[:64].any()
    assert_close(found["best"].mass["picked"][0, measured], own["best"][0, measured], 1e-10)
    assert all((own["best"] + 1e-12 >= x.mass["picked"])[0, measured].all() for x in found.values())
    assert found["random"].mass["picked"].nanmean().item() == pytest.approx(own["random"].nanmean().item(), abs=0.03)


@each_chooser
def test_a_yardstick_changes_only_the_picks_and_decodes(attention):
    (model, _), ids = small_model(attention), random_ids(2, 170)
    own, model.picker = model(ids), "best"
    best, cache = model(ids), model.new_cache(200)
    assert_close(best[:, :128], own[:, :128], 1e-10)
    assert (best - own).abs().max() > 1e-3
    with torch.no_grad():
        assert_close(torch.cat([model(x, cache=cache) for x in ids.split([150, 1, 19], 1)], 1), best, 1e-10)


@pytest.mark.slow
def test_a_run_logs_the_added_loss_apart_and_judges_its_picks(tmp_path):
    assert "the selector loss is skimlm's addition" in (said := train(tmp_path / "with", "optimizer.lr=1e-9"))
    assert "addition" not in train(tmp_path / "without", "optimizer.lr=1e-9", "attention.selector_loss=0")
    taught, plain = metrics(tmp_path / "with"), metrics(tmp_path / "without")
    assert all(row["train/attention_loss"] > 0 for row in taught) and "train/attention_loss" not in plain[0]
    for key in ("train/loss", "val/loss"):
        assert taught[-1][key] == pytest.approx(plain[-1][key], rel=1e-6)
    picked, best, random = (taught[-1][f"selection/layer_1/{name}"] for name in ("picked", "best", "random"))
    assert 0 < min(picked, random) <= max(picked, random) < best < 1 and "of dense attention's mass" in said

    def scores(picks, out):
        grid = "lengths=[300]", "depths=[0.5]", "samples=2", f"out={tmp_path / out}"
        succeeds("needle", f"checkpoint={tmp_path / 'with'}", f"attention.picks={picks}", *grid)
        return json.loads((tmp_path / out / "results.json").read_text())["cells"][0]["log_probability"]

    assert scores("random", "a") == scores("random", "b") != scores("best", "c")
    assert "use own, best, random" in refusal("needle", f"checkpoint={tmp_path / 'with'}", "attention.picks=worst")
    with pytest.raises(UserError, match="needs an attention that chooses blocks"):
        skimlm.load(tmp_path / "with", convert="window", attention={"picks": "best"})


@pytest.mark.slow
def test_a_run_from_before_the_selector_loss_goes_on_without_it(tmp_path):
    whole, old = tmp_path / "whole", tmp_path / "old"
    for folder in (whole, old):
        train(folder, "attention.selector_loss=0")
    checkpoint_path(old, 6).unlink()
    content = torch.load(checkpoint_path(old, 4))
    del content["config"]["attention"]["selector_loss"], content["config"]["attention"]["selector_queries"]
    torch.save(content, checkpoint_path(old, 4))
    (old / "config.yaml").write_text(yaml.safe_dump(content["config"]))
    assert "cannot change" in refusal("train", f"resume={old}", "attention.selector_loss=0.5")
    assert "from step 4" in train(old)
    assert_same_weights(old, whole)
    assert "addition" not in succeeds(
        "train", f"resume={old}", "attention=nsa", "block_sizes=tiny", "trainer.max_steps=7"
    )


def test_the_sparse_needle_preset_is_sparse():
    config = compose("experiment=needle_sparse")
    model = skimlm.model.build.build_model(config.model, config.attention, 257)
    assert config.data.seq_len >= 1024 and work_against_dense(model, config.data.seq_len) <= 0.4


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["moba", "msa"])
def test_a_converted_model_is_dense_until_it_must_choose(attention, tmp_path):
    train(tmp_path, "attention=dense", "optimizer.lr=0.03")
    (dense, _), (converted, _) = skimlm.load(tmp_path), skimlm.load(tmp_path, convert=attention)
    ids = random_ids(1, 170).cpu()
    assert_close(converted(ids)[:, :128], dense(ids)[:, :128])
    assert not torch.equal(converted(ids), dense(ids))


def test_conversion_fits_msas_indexer():
    (model, layer, config), x = first_layer("msa"), torch.randn(1, 150, 32, dtype=torch.float64)
    before = oracle.msa_losses(layer, x[0], config.model, config.attention).mean()
    with torch.no_grad():
        layer.imitate(x, model.context(random_ids(1, 150).cpu(), None, None), x)
    assert oracle.msa_losses(layer, x[0], config.model, config.attention).mean() < 0.8 * before


@each_attention
def test_a_layer_works_from_a_few_sizes_in_anothers_model(attention):
    torch.manual_seed(0)
    layer, x = skimlm.attention_layer(attention, 32, 4, kv_heads=2).to(DEVICE), torch.randn(2, 400, 32).to(DEVICE)
    out, loss = layer(x, return_loss=True)
    (out.square().mean() + loss).backward()
    assert torch.equal(out, layer(x)) and (loss > 0) == (attention in oracle.LOSSES)
    assert all(p.grad.isfinite().all() for p in layer.parameters())
    with torch.no_grad():
        cache = layer.new_cache()
        assert_close(torch.cat([layer(part, cache=cache) for part in x.split([150, 1, 249], 1)], 1), out)
        assert_close(layer(x, boundaries=boundaries_of([50, 350], [400]))[0, 50:], layer(x[:1, 50:])[0])


def test_a_layer_has_the_papers_sizes_and_names_a_mistake():
    nsa = skimlm.attention_layer("nsa", dim=64, heads=4, select_count=8).attention
    assert (*nsa.blocks, nsa.window, nsa.config.head_dim) == (32, 16, 64, 8, 512, 16)
    assert skimlm.attention_layer("sbla", 64, 4, block_size=1024).attention.local_reach == 1024
    assert not np.array_equal(*(skimlm.attention_layer("dense", 8, 1).attention.out.weight.detach() for _ in range(2)))
    for name, settings, message in (("nsb", {}, "no attention named"), ("nsa", {"widow": 3}, "widow is not a setting")):
        with pytest.raises(UserError, match=message):
            skimlm.attention_layer(name, 64, 4, **settings)
    with pytest.raises(UserError, match=r"\[batch, time, 64\]"):
        skimlm.attention_layer("moba", 64, 4)(torch.zeros(5, 64))
