"""A sparse export under transformers' Trainer and peft behaves as a dense one does."""

import pytest
import torch

from tests.helpers import ATTENTIONS, assert_close, succeeds, train

transformers = pytest.importorskip("transformers", minversion="5.26")
peft = pytest.importorskip("peft")

import skimlm.hf  # noqa: E402, F401

each_attention = pytest.mark.parametrize("attention", ATTENTIONS)
ROWS = [torch.randint(256, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in (150, 9, 70, 31)]
# An added loss is drawn row by row, so only if it takes every query is packing the same as padding.
EVERY_QUERY = {"nsa": ["attention.selector_queries=999"], "msa": ["attention.index_queries=999"]}
IDS = torch.tensor(ROWS[:1])


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    home = tmp_path_factory.mktemp("exports")

    def load(attention):
        if not (home / attention).exists():
            train(
                home / f"{attention}-run",
                f"attention={attention}",
                "optimizer.lr=0.03",
                *EVERY_QUERY.get(attention, []),
            )
            succeeds("export", f"checkpoint={home}/{attention}-run", f"out={home / attention}")
        return transformers.AutoModelForCausalLM.from_pretrained(home / attention)

    return load


def first_step(model, folder, size, accumulation=1, collator=None, rows=None, **settings):
    """The loss and the gradient's norm."""

    def pad(rows):
        columns = {key: [torch.tensor(row[key]) for row in rows] for key in rows[0]}
        padding = {"labels": -100}
        return {k: torch.nn.utils.rnn.pad_sequence(x, True, padding.get(k, 0)) for k, x in columns.items()}

    settings |= dict(per_device_train_batch_size=size, gradient_accumulation_steps=accumulation, max_steps=1)
    settings |= dict(report_to=[], logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    rows = rows or [dict(input_ids=row, labels=row, attention_mask=[1] * len(row)) for row in ROWS]
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **settings), collator or pad, train_dataset=rows
    )
    trainer.train()
    return [trainer.state.log_history[0][key] for key in ("loss", "grad_norm")]


@pytest.mark.slow
@each_attention
def test_accumulation_packing_and_checkpointing_give_one_padded_batchs_step(load, attention, tmp_path):
    want = pytest.approx(first_step(load(attention), tmp_path, 4), rel=1e-3)
    assert first_step(load(attention), tmp_path, 1, 4) == want
    for options in ({}, dict(return_flash_attn_kwargs=True, return_seq_idx=True)):
        assert first_step(load(attention), tmp_path, 4, 1, transformers.DataCollatorWithFlattening(**options)) == want
    packed = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in ROWS])
    assert first_step(load(attention), tmp_path, 1, rows=[{key: x[0].tolist() for key, x in packed.items()}]) == want

    model, passes = load(attention), []
    next(x for name, x in model.named_modules() if name.endswith("0.mlp")).register_forward_pre_hook(
        lambda *_: passes.append(1)
    )
    assert first_step(model, tmp_path, 4, gradient_checkpointing=True) == want and len(passes) == 2


@each_attention
@pytest.mark.parametrize("targets", ["all-linear", None])
def test_lora_trains_every_adapter_and_merges_to_the_same_model(load, attention, targets, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(load(attention), config).train()
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert [name for name, p in model.named_parameters() if p.requires_grad and not p.grad.any()] == []
    first_step(model, tmp_path, 2, gradient_checkpointing=True, learning_rate=0.01)
    logits, reply = model.eval()(input_ids=IDS).logits, model.generate(input_ids=IDS, max_new_tokens=3)
    merged = model.merge_and_unload()
    assert_close(merged(IDS).logits, logits, 1e-4)
    assert torch.equal(merged.generate(IDS, max_new_tokens=3), reply)


@pytest.mark.slow
@pytest.mark.parametrize("attention", EVERY_QUERY)
def test_an_attentions_loss_is_added_in_training_alone_and_accumulates(load, attention, tmp_path):
    def sampling():
        model = load(attention)
        for layer in model.decoder.attentions():
            layer.selector_queries = layer.index_queries = 16
        return model

    model = sampling()
    training, evaluating = (model.train(mode)(IDS, labels=IDS) for mode in (True, False))
    assert training.aux_loss > 0 and evaluating.aux_loss is None
    assert_close(training.loss - training.aux_loss, evaluating.loss)
    assert first_step(sampling(), tmp_path, 1, 4) == pytest.approx(first_step(sampling(), tmp_path, 4), rel=1e-3)


@pytest.mark.parametrize("mean_resizing", [True, False])
def test_a_resized_vocabulary_keeps_the_old_logits_and_is_saved(load, tmp_path, mean_resizing):
    model = load("nsa")
    model.config.shape["vocab_size"] = 257  # as an import has it
    before = model(IDS).logits
    model.resize_token_embeddings(300, mean_resizing=mean_resizing)
    model.save_pretrained(tmp_path)
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    assert after.shape[2] == 300 and model.decoder.head.weight is model.decoder.embedding.weight
    assert_close(after[..., :257], before)
    assert model.decoder.embedding.weight[257:].abs().max() < 0.5


def test_embeddings_stand_in_for_ids_and_what_would_be_ignored_is_refused(load):
    model = load("nsa")
    assert torch.equal(model(inputs_embeds=model.get_input_embeddings()(IDS)).logits, model(IDS).logits)
    for name in ("output_attentions", "past_key_values", "seq_idx"):
        with pytest.raises(ValueError, match=f"does not take {name}"):
            model(IDS, **{name: True})
