"""Importing, converting, extending and exporting."""

import json
import subprocess
import sys

import pytest
import torch
import transformers

import skimlm
from skimlm.data.sources import builtin_prose
from skimlm.errors import UserError
from skimlm.model.generation import generate
from skimlm.runs.folder import find_checkpoint
from tests import helpers
from tests.helpers import (
    QUICK,
    SMALL_SHAPE,
    assert_close,
    assert_same_weights,
    each_attention,
    metrics,
    prose,
    refusal,
    small_model,
    succeeds,
    train,
    weights,
    write_corpus,
    write_tokenizer,
)

SIZES = dict(vocab_size=410, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
SIZES |= dict(num_key_value_heads=2, max_position_embeddings=256)
SHORT = {"original_max_position_embeddings": 64, "rope_theta": 500.0, "factor": 4.0}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "llama3": (
        "llama",
        {"rope_parameters": SHORT | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral with a window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {}),
    "qwen2 with some windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16, "attention_bias": True}),
    "yarn": ("qwen3", {"head_dim": 16, "rope_parameters": SHORT | {"rope_type": "yarn"}}),
    "tuned yarn": (
        "llama",
        {"rope_parameters": SHORT | {"rope_type": "yarn", "beta_fast": 4.0, "beta_slow": 0.5, "attention_factor": 1.3}},
    ),
}
IDS = torch.randint(2, 250, (2, 150), generator=torch.Generator().manual_seed(0))
FINE_TUNE = [x for x in QUICK if x not in SMALL_SHAPE]
load_theirs = transformers.AutoModelForCausalLM.from_pretrained


def write_harness_task(folder):
    examples = [
        {"question": prose(3 + 6 * i, i)[:110].strip(), "choices": ["yes", "not at all"], "answer": i % 2}
        for i in range(5)
    ]
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    task = dict(
        task="local",
        dataset_path="json",
        dataset_kwargs={"data_files": {"test": str(folder / "examples.jsonl")}, "cache_dir": str(folder / "cache")},
    )
    task |= dict(
        test_split="test",
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target="answer",
    )
    (folder / "local.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))


def save_theirs(folder, name="llama"):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SIZES | settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model.eval()


def needs_sparse_exports():
    pytest.importorskip("transformers", minversion="5.26")


@pytest.fixture
def corpus(tmp_path):
    return "data=files", f"data.path={write_corpus(tmp_path / 'a.jsonl', [prose(60, i) for i in range(100)])}"


@pytest.mark.parametrize("name", MODELS)
def test_an_import_has_their_logits_and_so_has_its_export(tmp_path, name):
    want = save_theirs(tmp_path / "in", name)(IDS).logits
    assert_close(skimlm.load(tmp_path / "in")[0](IDS), want)
    if "window" in name:
        needs_sparse_exports()
    succeeds("export", f"checkpoint={tmp_path / 'in'}", f"out={tmp_path / 'out'}")
    assert_close(load_theirs(tmp_path / "out")(IDS).logits, want)
    assert (json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "skimlm") == ("window" in name)


@pytest.mark.slow
def test_smollm2_has_the_logits_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        theirs = load_theirs(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the hub cannot be reached")
    model, tokenizer = skimlm.load(name)
    ids = torch.tensor([tokenizer.encode("It is a truth universally acknowledged, that a single man in possession of")])
    with torch.no_grad():
        assert_close(model(ids), theirs(ids).logits, 1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "is a gpt2 model"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type=dynamic"),
        ({"rope_parameters": SHORT | {"rope_type": "yarn", "mscale": 2.0}}, "mscale=2"),
        ({"num_hidden_layers": 3}, "do not match its config"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(tmp_path, change, message):
    save_theirs(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(UserError, match=message):
        skimlm.load(tmp_path)


@pytest.mark.parametrize("name", ["llama", "qwen3", "yarn"])
def test_nsa_starts_as_dense_attention_but_for_its_gates(tmp_path, name):
    want = save_theirs(tmp_path, name)(IDS).logits
    model, _ = skimlm.load(tmp_path, convert="nsa")
    assert 1e-4 < (model(IDS) - want).norm() / want.norm() < 0.05
    for attention in model.attentions():
        attention.gates.bias.data *= 10
    assert_close(model(IDS), want, 1e-4)


def test_yarns_magnitude_applies_once_to_a_compressed_key(tmp_path, monkeypatch):
    save_theirs(tmp_path, "yarn")
    model, seen = skimlm.load(tmp_path, convert="nsa")[0], []
    monkeypatch.setattr("skimlm.model.attention.nsa.nsa_attention", lambda *x, **_: seen.append(x) or x[0])
    model(IDS)
    assert_close(seen[0][1], seen[0][3].unfold(1, 32, 16).mean(-1))


def test_sblas_fitted_start_beats_a_plain_copy(tmp_path, monkeypatch):
    theirs, (model, tokenizer) = save_theirs(tmp_path), skimlm.load(tmp_path, convert="sbla")
    ids = torch.tensor([tokenizer.encode(builtin_prose()[-5000:])[:256]])  # not the text that it was fitted on
    monkeypatch.delattr("skimlm.model.attention.sbla.SBLA.imitate")
    fitted, plain = ((x(ids) - theirs(ids).logits).norm() for x in (model, skimlm.load(tmp_path, convert="sbla")[0]))
    assert fitted < 0.8 * plain


@pytest.mark.slow
def test_training_the_new_parameters_alone_through_a_resume(tmp_path, corpus):
    theirs, run = save_theirs(tmp_path / "in"), tmp_path / "run"
    output = succeeds(
        "train",
        *FINE_TUNE,
        *corpus,
        f"init_from={tmp_path / 'in'}",
        "attention=nsa",
        "optimizer.only_new=true",
        f"run_dir={run}",
    )
    assert (
        "select_block=64" in output
        and "all frozen" in output
        and "kv_cmp, kv_win, compress_k, compress_v, gates" in output
    )
    (tmp_path / "in").rename(tmp_path / "gone")
    succeeds("train", f"resume={run}", "trainer.max_steps=8")
    after = weights(run)
    assert torch.equal(after["layers.1.attention.kv.k.proj.weight"], theirs.model.layers[1].self_attn.k_proj.weight)
    assert torch.equal(after["head.weight"], theirs.lm_head.weight) and after["layers.0.attention.gates.weight"].any()


@pytest.mark.slow
def test_init_from_refuses_what_it_cannot_change(tmp_path):
    save_theirs(tmp_path)
    for change in ("model.dim=64", "data.tokenizer=gpt2", "optimizer.only_new=true"):
        assert change.partition("=")[0] in refusal(
            "train", f"init_from={tmp_path}", change, f"run_dir={tmp_path / 'run'}"
        )
    assert "set data.seq_len above the model's own 256" in refusal(
        "train", "experiment=extend", "data.seq_len=256", f"init_from={tmp_path}"
    )


@pytest.mark.slow
def test_a_run_is_extended_as_a_new_run_on_its_own_data(tmp_path, corpus):
    train(tmp_path / "short", *corpus, "attention=sbla", "attention.latent_dim=8")
    succeeds(
        "train",
        *FINE_TUNE,
        "experiment=extend",
        f"init_from={tmp_path / 'short'}",
        "data.seq_len=768",
        f"run_dir={tmp_path / 'long'}",
    )
    short, long = (find_checkpoint(tmp_path / name) for name in ("short", "long"))
    assert long.config["model"]["rope_scaling"].items() >= {"kind": "yarn", "factor": 4, "original_length": 192}.items()
    assert (long.config["attention"], long.data_fingerprint) == (short.config["attention"], short.data_fingerprint)
    assert long.wandb_run_id != short.wandb_run_id and metrics(tmp_path / "long", "step")[0] == [1]
    assert_same_weights(tmp_path / "long", tmp_path / "short", 1e-3)


@pytest.mark.slow
def test_each_layer_can_have_its_own_attention():
    model, _ = small_model("nsa", "model.layers=5", "pattern=[nsa,sbla,same,dense]", "attention.window=9")
    assert [(type(x).__name__, x.local_reach) for x in model.attentions()] == [
        ("NSA", 8),
        ("SBLA", 32),
        ("NSA", 8),
        ("Dense", 0),
        ("NSA", 8),
    ]
    ids, cache = (IDS % 50).to(model.device), model.new_cache()
    assert_close(torch.cat([model(x, cache=cache) for x in ids.split([120, 1, 29], 1)], 1), model(ids), 1e-10)
    assert "add attention=sbla" in refusal("train", "pattern=[sbla,dense]")
    assert "shorten it" in refusal("train", "pattern=[nsa,nsa,dense]")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Trained at a high rate, so that the replies depend on the context."""
    made = {}

    def make(attention):
        if attention != "dense":
            needs_sparse_exports()
        if attention not in made:
            made[attention] = folder = tmp_path_factory.mktemp(attention)
            train(
                folder / "run",
                f"attention={attention}",
                "optimizer.lr=0.1",
                "model.tie_embeddings=" + str(attention != "sbla"),
            )
            succeeds("export", f"checkpoint={folder / 'run'}", f"out={folder / 'export'}")
        return made[attention] / "run", made[attention] / "export"

    return make


@pytest.mark.slow
def test_a_dense_export_loads_without_us(exported, tmp_path):
    run, export = exported("dense")
    program = f"""if True:
        import sys, torch, transformers
        sys.modules["skimlm"] = None
        model = transformers.AutoModelForCausalLM.from_pretrained("{export}")
        tokenizer = transformers.AutoTokenizer.from_pretrained("{export}")
        torch.save(model(**tokenizer("naïve 漢 text", return_tensors="pt")).logits, "logits.pt")
    """
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    model, tokenizer = skimlm.load(run)
    assert_close(torch.load(tmp_path / "logits.pt"), model(torch.tensor([tokenizer.encode("naïve 漢 text")])))
    assert "not empty" in refusal("export", f"checkpoint={run}", f"out={export}")


@pytest.mark.slow
@each_attention
def test_generate_in_transformers_gives_our_tokens(exported, attention):
    needs_sparse_exports()
    import skimlm.hf

    run, export = exported(attention)
    (ours, _), theirs = skimlm.load(run, dtype=torch.float64), load_theirs(export, dtype=torch.float64)
    assert_close(skimlm.load(export)[0](IDS), ours(IDS))
    texts, fed = [prose(25, 1), "short", prose(9, 2)], []
    batch = transformers.AutoTokenizer.from_pretrained(export, padding_side="left")(
        texts, padding=True, return_tensors="pt"
    )
    width, steps = batch.input_ids.shape[1], dict(max_new_tokens=20, eos_token_id=None)
    with theirs.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].shape[1])):
        greedy = theirs.generate(**batch, **steps, return_dict_in_generate=True, output_logits=True)
    assert fed == [width] + [1] * 19, "the cache was not used"
    assert greedy.sequences[:, width:].tolist() == generate(ours, [list(text.encode()) for text in texts], 20)
    for row, text in enumerate(texts):
        assert_close(greedy.logits[-1][row], ours(greedy.sequences[None, row, width - len(text) : -1])[0, -1], 1e-5)
    for options in ({"num_beams": 3}, {"do_sample": True}):
        outputs = []
        for use_cache in (True, False):
            torch.manual_seed(0)
            outputs.append(theirs.generate(**batch, **steps, **options, use_cache=use_cache))
        assert torch.equal(*outputs)


@pytest.mark.slow
@pytest.mark.parametrize("which", [0, 1], ids=["run", "export"])
def test_the_harness_has_our_log_likelihoods(exported, tmp_path, which):
    pytest.importorskip("lm_eval")
    write_harness_task(tmp_path)
    path = exported("nsa")[which]
    succeeds(
        "harness",
        f"checkpoint={path}",
        "tasks=[local]",
        f"include_path={tmp_path}",
        "device=cpu",
        f"out={tmp_path / 'out.json'}",
    )
    samples, model = json.loads((tmp_path / "out.json").read_text())["samples"]["local"], skimlm.load(path)[0]
    assert len(samples) == 5
    for sample in samples:
        for (context, choice), (score, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            ids = torch.tensor(list((context + choice).encode()))
            want = model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])[-len(choice) :].sum()
            assert score == pytest.approx(want.item(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["multiple_choice", "generate_until"])
def test_the_harness_says_when_an_answer_is_longer_than_the_context(exported, tmp_path, kind):
    pytest.importorskip("lm_eval")
    write_harness_task(tmp_path)
    task = tmp_path / "local.yaml"
    task.write_text(task.read_text().replace("multiple_choice", kind))
    settings = f"checkpoint={exported('nsa')[0]}", "tasks=[local]", f"include_path={tmp_path}", "max_length=4"
    code, output = helpers.run("harness", *settings)
    assert code == 2 and output.strip().endswith("do not fit in 4 tokens: raise max_length")
