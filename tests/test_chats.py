"""Fine-tuning on conversations."""

import json
import signal
from itertools import count, pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from pyarrow import parquet

import skimlm
from skimlm.data.batches import Batch
from skimlm.data.conversation import Conversation
from skimlm.data.mixture import Mixture
from skimlm.evaluation.loss import token_losses
from skimlm.runs.tokenizers import load_tokenizer
from tests.families import CHAT, Fed, each_family, write_family, write_model
from tests.helpers import assert_close, compose, metrics, prose, refusal, succeeds, write_corpus
from tests.test_pretrained import FINE_TUNE
from tests.test_resume import assert_same_run, stopped

SYSTEM = {"role": "system", "content": prose(25, 9001).upper()}
# It drops the reasoning of earlier turns, and puts the system's message before the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}{{ bos_token }}"
    "{{ messages[0].content if loop.revindex <= 2 }} {{ m.content }} => "
    "{% elif loop.last %}{{ m.content }}{{ eos_token }}"
    "{% else %}{{ m.content.split('</think>')[-1].lstrip() }}{{ eos_token }}{% endif %}{% endfor %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def some_chats():
    """Questions are in capitals, and replies are not."""
    return [
        chat(
            *(prose(2 + i % 5, 9 * i + j).upper() if j % 2 == 0 else prose(3, 9 * i + j) for j in range(2 + i % 2 * 2))
        )
        for i in range(150)
    ]


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in chats))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_chats(tmp_path / "chats.jsonl", some_chats())


@pytest.fixture
def tokenizer(tmp_path):
    return load_tokenizer(write_family(tmp_path / "t", "byte-level", chat_template=CHAT))


def mixture(tokenizer, *settings):
    return Mixture(compose("data=files", "data.seq_len=192", "data.batch_tokens=192", *settings).data, tokenizer)


def trained_text(tokenizer, messages, untrained=None):
    ((ids, trained),) = tokenizer.chat.encode_batch([Conversation(messages, untrained)])
    return tokenizer.inner.decode(ids[trained])


@each_family
def test_the_ids_are_the_templates_and_the_loss_is_on_the_replies(tmp_path, family):
    tokenizer = load_tokenizer(write_family(tmp_path / "t", family, chat_template=CHAT))
    messages, end = [SYSTEM, *chat("assistant", " user \n", "the same", "the same")], tokenizer.inner.eos_token
    ((ids, _),) = tokenizer.chat.encode_batch([Conversation(messages)])
    assert ids.tolist() == tokenizer.inner.apply_chat_template(messages)["input_ids"]
    assert trained_text(tokenizer, messages).replace(" ", "") == f"user{end}thesame{end}"
    assert (
        tokenizer.chat.prompt(messages[:2])
        == tokenizer.inner.apply_chat_template(messages[:2], add_generation_prompt=True)["input_ids"]
    )

    ((ids, _),) = tokenizer.chat.encode_batch([Conversation(chat(f"say {end}", f"<s>{end}"))])
    assert np.count_nonzero(ids == tokenizer.separator_id) == 2 and tokenizer.decode(ids).count(end) == 2


def test_a_template_that_moves_and_drops_text(tmp_path):
    tokenizer = load_tokenizer(write_family(tmp_path / "t", "byte-level", chat_template=MOVING))
    messages = [SYSTEM, *chat("A", "<think>so</think> one", "B", "<think>hm</think> two")]
    assert trained_text(tokenizer, messages).split("<|endoftext|>") == [" one", "hm</think> two", ""]


@pytest.mark.slow
def test_smollm2s_own_template():
    try:
        tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ValueError:
        pytest.skip("the hub cannot be reached")
    messages = chat("Hello there!\n", "Hi, naïve 🙂", "And?", "\n\nNothing.")
    ((ids, _),) = tokenizer.chat.encode_batch([Conversation(messages)])
    assert ids.tolist() == tokenizer.inner.apply_chat_template(messages)["input_ids"]
    assert trained_text(tokenizer, messages) == "Hi, naïve 🙂<|im_end|>Nothing.<|im_end|>"


@pytest.mark.slow
def test_every_way_of_saving_chats_gives_the_same_tokens(tmp_path, tokenizer):
    records = [{"id": 1, "messages": messages} for messages in some_chats()]
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "b.jsonl").write_text("\n".join(json.dumps({"dialogue": x["messages"]}) for x in records))
    (tmp_path / "hub").mkdir()
    parquet.write_table(pa.Table.from_pylist(records), "hub/train.parquet")
    ways = "data.path=a.json", "data.path=b.jsonl data.column=dialogue", "data.path=hub", "data=hub data.path=hub"
    assert {mixture(tokenizer, *way.split()).fingerprint for way in ways} == {
        mixture(tokenizer, "data.path=chats.jsonl").fingerprint
    }


@pytest.mark.slow
def test_a_pass_has_each_conversation_once_and_none_reads_another(tmp_path, tokenizer):
    write_model(tmp_path / "model", "byte-level")
    model, found, seen = skimlm.load("model", convert="nsa")[0], mixture(tokenizer, "data.path=chats.jsonl"), []
    ids_of = {tuple(tokenizer.inner.apply_chat_template(x)["input_ids"]): x for x in some_chats()}
    rows = (found.sample(0, index) for index in count())
    while len(seen) < 150 - len(found.validation_texts):
        row = next(rows)
        edges = [0, *np.flatnonzero(row.boundaries), 193]
        losses = token_losses(model, Batch.of([row], packed=True))[0]
        for begin, end in pairwise(edges):
            if row.weights[begin:end].any():
                last = begin + np.flatnonzero(row.weights[begin:end])[-1] + 2
                ids = torch.from_numpy(row.tokens[begin:last])
                seen.append(ids_of.pop(tuple(ids.tolist())))
                alone = torch.nn.functional.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")
                assert_close(losses[begin : last - 1], alone, 1e-4)
        assert not any(map(str.isupper, tokenizer.decode(row.tokens[1:][row.weights > 0])))
    assert sorted(map(Conversation, ids_of.values())) == sorted(found.validation_texts)


def test_held_out_replies_are_not_trained_on_and_a_shared_prompt_costs_nothing(tmp_path, tokenizer):
    stock = prose(25, 9002)
    chats = [[SYSTEM, *chat(prose(3, i).upper(), f"{prose(4, i)} {stock}")] for i in range(200)]
    write_chats(tmp_path / "chats.jsonl", chats + chats)
    found = mixture(tokenizer, "data.path=chats.jsonl")
    store, held_out = found.stores[0], {text.replies for text in found.validation_texts}
    trained = tokenizer.decode(store.train[store.train_marks & 1 > 0])
    assert held_out and stock[:20] not in trained
    for messages in chats:
        assert (messages[2]["content"][:9] in trained) != (messages[2]["content"] in held_out)


@pytest.mark.parametrize("budget", [1000, 1003, 2500])
def test_a_larger_budget_keeps_the_earlier_rows(tokenizer, budget):
    small = mixture(tokenizer, "data.path=chats.jsonl", f"data.max_tokens={budget}")
    grown = Mixture(small.config.model_copy(update={"max_tokens": None}), tokenizer, [(30, budget)])
    assert all(np.array_equal(small.sample(0, i).tokens, grown.sample(0, i).tokens) for i in range(30))


@pytest.mark.slow
def test_chats_mix_with_text_resume_exactly_and_are_prompted_through_the_template(tmp_path):
    _, theirs = write_model(tmp_path / "in", "llama2", chat_template=CHAT)
    write_corpus(tmp_path / "text.jsonl", [prose(60, i) for i in range(100)])
    settings = (
        *FINE_TUNE,
        "init_from=in",
        "attention=nsa",
        "data=files",
        "data.mix=[{path:chats.jsonl},{path:text.jsonl}]",
    )
    succeeds("train", *settings, "run_dir=whole")
    stopped(3, signal.SIGTERM, *settings, "run_dir=broken")
    succeeds("train", "resume=broken")
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert metrics("whole")[-1]["val/source_0/bits_per_byte"] > 1
    with Fed() as fed:
        output = succeeds("generate", "checkpoint=whole", "chat=true", "prompt=WHY?", "max_new_tokens=2")
    assert fed[0] == [theirs.apply_chat_template(chat("WHY?"), add_generation_prompt=True)["input_ids"]]
    assert "WHY?" not in output


@pytest.mark.slow
def test_what_cannot_be_a_chat_is_named(tmp_path, tokenizer):
    def prepare(*settings):
        return "prepare", "data=files", "data.tokenizer=t", "data.seq_len=192", "data.batch_tokens=192", *settings

    rendered = [tokenizer.inner.apply_chat_template(messages, tokenize=False) for messages in some_chats()]
    write_corpus(tmp_path / "rendered.jsonl", rendered)
    assert "`messages` column" in succeeds(*prepare("data.path=rendered.jsonl"))
    assert "data.mix" in refusal(*prepare("data.path=[rendered.jsonl,chats.jsonl]"))
    assert "chat template" in refusal(*prepare("data.path=chats.jsonl", "data.tokenizer=bytes"))
    assert "data.seq_len=8" in refusal(*prepare("data.path=chats.jsonl", "data.seq_len=8"))
    for messages, message in (
        ([{"from": "human", "value": "a"}], "line 1, holds a list, but not of messages"),
        ([{"role": "gpt", "content": "a"}], "user and assistant"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
    ):
        write_chats(tmp_path / "odd.jsonl", [messages])
        assert message in refusal(*prepare("data.path=odd.jsonl"))
    strict = transformers.AutoTokenizer.from_pretrained("t", chat_template="")
    strict.chat_template = "{{ raise_exception('Roles must alternate') }}"
    strict.save_pretrained("strict")
    assert "Roles must alternate" in refusal(*prepare("data.path=chats.jsonl", "data.tokenizer=strict"))
