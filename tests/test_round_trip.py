"""Import, fine-tuning and export keep all that was not changed."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
import yaml

import skimlm
from skimlm.model.generation import generate
from tests.families import CHAT, FAMILIES, write_model
from tests.helpers import assert_close, prose, succeeds, train, write_corpus
from tests.test_pretrained import FINE_TUNE, IDS, MODELS, load_theirs, needs_sparse_exports, save_theirs

TEXT = "the naive <s> text, 2 of 3"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "a.jsonl", [prose(60, i) for i in range(100)])


def read(path):
    with open(path) as file:
        return json.load(file)


def fine_tune(source, folder, *settings):
    data = "data=files", "data.path=a.jsonl"
    return succeeds(
        "train", *FINE_TUNE, *data, "trainer.max_steps=1", f"init_from={source}", f"run_dir={folder}", *settings
    )


@pytest.mark.slow
@pytest.mark.parametrize("attention", ["dense", "nsa"])
def test_stop_tokens_and_the_context_length_outlive_two_fine_tunings(tmp_path, attention):
    needs_sparse_exports()
    generation = dict(eos_token_id=[1, 300], do_sample=True, temperature=0.6, repetition_penalty=1.1, pad_token_id=7)
    write_model(tmp_path / "in", "byte-level", generation, max_position_embeddings=8192, eos_token_id=[1, 300])
    fine_tune("in", "first", f"attention={attention}")
    succeeds("train", "resume=first", "trainer.max_steps=2")
    fine_tune("first", "second")
    succeeds("export", "checkpoint=second", "out=out")
    config = read("out/config.json")
    assert read("out/generation_config.json").items() >= (generation | {"bos_token_id": 0}).items()
    assert (config["max_position_embeddings"], config["eos_token_id"]) == (8192, [1, 300])
    assert skimlm.load("out")[1].stop_ids == skimlm.load("second")[1].stop_ids == {1, 300}


def test_generation_ends_at_any_stop_token(tmp_path):
    write_model(tmp_path / "free", "byte-level")
    model, tokenizer = skimlm.load("free")
    (free,) = generate(model, [tokenizer.prompt("the")], 12)
    stop = next(i for i in range(3, 12) if free[i] not in free[:i])
    write_model(tmp_path / "in", "byte-level", dict(eos_token_id=[1, free[stop]]))
    ended, cut = (
        succeeds("generate", f"checkpoint={name}", "prompt=the", "temperature=0", f"max_new_tokens={count}")
        for name, count in (("in", 12), ("free", stop))
    )
    assert ended.rsplit("\n", 2)[0] == cut.rsplit("\n", 2)[0]


def test_a_generation_config_that_transformers_would_not_save_is_kept(tmp_path):
    write_model(tmp_path / "in", "byte-level")
    (tmp_path / "in/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 1}')
    succeeds("export", "checkpoint=in", "out=out")
    assert read("out/generation_config.json")["temperature"] == 0.6


def test_the_inert_defaults_of_transformers_4_are_accepted(tmp_path):
    want = save_theirs(tmp_path / "in", "mistral")(IDS).logits
    defaults = dict(torchscript=False, pruned_heads={}, is_decoder=False, is_encoder_decoder=False, use_bfloat16=False)
    defaults |= dict(tf_legacy_loss=False, add_cross_attention=False, tie_encoder_decoder=False, finetuning_task=None)
    defaults |= dict(chunk_size_feed_forward=0, num_beams=1, top_k=50, repetition_penalty=1.0, output_scores=False)
    (tmp_path / "in/config.json").write_text(json.dumps(read("in/config.json") | defaults))
    assert_close(skimlm.load("in")[0](IDS), want)


@pytest.mark.slow
def test_an_export_is_as_readable_as_any_file_and_says_what_it_is(tmp_path):
    needs_sparse_exports()
    train("run", "attention=sbla", "data=files", "data.path=a.jsonl")
    succeeds("export", "checkpoint=run", "out=out")
    assert {path.stat().st_mode for path in (tmp_path / "out").iterdir()} == {(tmp_path / "a.jsonl").stat().st_mode}
    card = (tmp_path / "out/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "sbla attention" in card and "6 steps of 4 × 192" in card and str(tmp_path) not in card
    exec(card.split("```python")[1].split("```")[0], found := {})
    assert_close(found["model"](IDS).logits, skimlm.load("run")[0](IDS))


@pytest.mark.slow
def test_dense_exports_and_their_tokenizers_load_rightly_in_both_versions(tmp_path):
    """`.ci/run` installs transformers 4.57 into a folder, and names it in this variable."""
    if not (old := os.environ.get("SKIMLM_TRANSFORMERS_4")):
        pytest.skip("SKIMLM_TRANSFORMERS_4 is not set")
    wanted = {}
    for name in [*(name for name in MODELS if "window" not in name), *FAMILIES, "bytes"]:
        if name == "bytes":
            train(name, "attention=dense", "model.rope_theta=500")
            model, tokenizer = skimlm.load(name)
            wanted[name] = model(IDS), tokenizer.encode(TEXT)
        else:
            model = (
                write_model(tmp_path / name, name, chat_template=CHAT)[0]
                if name in FAMILIES
                else save_theirs(name, name)
            )
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
            wanted[name] = model(IDS).logits, tokenizer(TEXT).input_ids
        succeeds("export", f"checkpoint={name}", f"out=out/{name}")
    program = f"""if True:
        import os, torch, transformers
        assert transformers.__version__.startswith("4.57")
        found = {{}}
        for name in os.listdir("out"):
            model = transformers.AutoModelForCausalLM.from_pretrained(f"out/{{name}}")
            tokenizer = transformers.AutoTokenizer.from_pretrained(f"out/{{name}}")
            model.generate(**tokenizer("a", return_tensors="pt"), max_new_tokens=1)
            logits = model(torch.tensor({IDS.tolist()})).logits
            found[name] = logits, tokenizer({TEXT!r}).input_ids, tokenizer.chat_template
        torch.save(found, "found.pt")
    """
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": old}, check=True)
    found = torch.load("found.pt")
    for name, (logits, ids) in wanted.items():
        assert_close(found[name][0], logits, what=name)
        assert_close(load_theirs(f"out/{name}")(IDS).logits, logits, what=name)
        assert found[name][1] == transformers.AutoTokenizer.from_pretrained(f"out/{name}")(TEXT).input_ids == ids, name
        assert found[name][2] == (CHAT if name in FAMILIES else None)
