"""The needle tasks, their scoring, and their lessons."""

import json
import math
import os
import re
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skimlm.data.config import NeedleLessons
from skimlm.data.lessons import Lessons
from skimlm.data.puzzles import Question, draw_puzzle
from skimlm.data.sources import builtin_prose
from skimlm.data.tokenizer import ByteTokenizer
from skimlm.errors import UserError
from skimlm.evaluation.needle.grid import Grid
from skimlm.evaluation.needle.scoring import NeedleTest, Reply, reply, wilson_interval
from skimlm.model.build import build_model
from skimlm.model.generation import generate
from skimlm.runs.loaded_model import LoadedModel
from skimlm.runs.tokenizers import load_tokenizer
from tests.helpers import (
    SMALL_SHAPE,
    compose,
    each_attention,
    metrics,
    prose,
    refusal,
    run,
    succeeds,
    train,
    write_tokenizer,
)

TASKS = ["single", "multi_key", "multi_value", "multi_query", "passkey", "variable_tracking"]
BYTES, HAYSTACK = ByteTokenizer(), prose(3000)
CHAT = "{{ bos_token }}user: {{ messages[0].content }}{{ eos_token }}assistant: "
each_task = pytest.mark.parametrize("task", TASKS)


def search(task="single", length=400, tokenizer=BYTES, attention="window", haystack=HAYSTACK, samples=6, **options):
    config = compose(f"attention={attention}", *SMALL_SHAPE)
    model = build_model(config.model, config.attention, len(tokenizer), backend="reference").double().eval()
    grid = Grid(tasks=[task], lengths=[length], depths=[0], samples=samples)
    return NeedleTest(LoadedModel(model, tokenizer, config.attention, 512), grid, haystack, **options)


def reader(tokenizer):
    """An oracle that sees only the prompt's text, so it also checks that the task can be solved."""

    def answer(episode):
        text = tokenizer.decode(episode.ids[: episode.answers[0].start])
        links = re.findall(r"\[(\d{5}|[A-Z]{3})([A-Z]{3})\]", text)
        if links := links + [link[::-1] for link in re.findall(r"Let ([A-Z]{3}) = (\w+)\.", text)]:
            equal = re.findall(r"\d{5}$|\d{5}(?= are$)", text)
            for source, name in links:  # in the order of the text, so none may copy a later one
                equal += [name] * (source in equal)
            return Reply(tokenizer.encode(", ".join(equal[1:]) + "."), 0)
        facts = re.findall(r"\[([a-z]{4})(\d{5})\]", text) + re.findall(r"code of (.+?) is (\d{5})\.", text)
        asked = text[max(text.rfind("{"), text.rfind("The secret code"), text.rfind("The three")) :]
        values = [value for _, value in sorted((asked.index(key), value) for key, value in facts if key in asked)]
        return Reply(tokenizer.encode(", ".join(values) + "."), 0)

    return lambda _, episodes, __: list(map(answer, episodes))


@pytest.fixture(scope="module", params=["bytes", "bpe", "chat"])
def tokenizer(request, tmp_path_factory):
    options = {"chat_template": CHAT} if request.param == "chat" else {}
    return (
        BYTES if request.param == "bytes" else load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("t"), **options))
    )


@each_task
@pytest.mark.parametrize("wording", ["compact", "natural"])
def test_an_oracle_scores_everything_and_a_parrot_nothing(task, wording, tokenizer):
    grid = search(task, 500, tokenizer, wording=wording)
    cheats = {
        "constant": lambda episode, n: tokenizer.encode("12345,12345,12345"),
        "copies the start": lambda episode, n: episode.ids[:n].tolist(),
        "copies the prompt": lambda episode, n: episode.ids[: episode.answers[0].start].tolist(),
        "copies the end": lambda episode, n: episode.ids[: episode.answers[0].start][-n:].tolist(),
    }
    for depth in (0, 0.5, 1):
        assert grid.score(task, 500, depth, reader(tokenizer)).accuracy == 1
        for name, cheat in cheats.items():
            cell = grid.score(
                task, 500, depth, lambda _, episodes, n, cheat=cheat: [Reply(cheat(x, n), 0) for x in episodes]
            )
            assert cell.accuracy == 0, name
    for episode, question in grid.problems(task, 500, 0):
        assert question.is_answered_by(tokenizer.decode(episode.ids[500:]))
        assert tokenizer is BYTES or np.flatnonzero(episode.ids == 0).tolist() == [0], "a stray BOS"


@each_task
@pytest.mark.parametrize("wording", ["compact", "natural"])
def test_every_length_is_exact_or_refused(task, wording):
    grid, refused = search(task, 999, wording=wording, haystack="a short haystack ", samples=1), []
    for length in range(64, 450):
        try:
            ((episode, question),) = grid.problems(task, length, 0.5)
        except UserError:
            refused.append(length)
            continue
        assert episode.answers[0].start == length and all(
            x in BYTES.decode(episode.ids[:length]) for x in question.values
        )
    assert refused == list(range(64, 64 + len(refused))) and 449 not in refused
    assert wording == "natural" or len(refused) == 8 * (task == "variable_tracking")


@pytest.mark.slow
@given(st.floats(0, 1), st.integers(64, 2000))
def test_the_needle_lies_at_its_depth(depth, length):
    ((episode, question),) = search(length=length, samples=1).problems("single", length, depth)
    assert BYTES.decode(episode.ids[episode.needle]) == question.values[0]
    assert abs(episode.needle.start - 6 - depth * (length - 19)) <= 0.5


@pytest.mark.parametrize(
    ("text", "ordered", "right"),
    [("12,34]", True, True), (' "12" and "34".', True, True), ("34,12", True, False), ("34,12", False, True),
     ("12,345", True, False), ("112,34", True, False), ("12,12", False, False),
     ("99,12,34", False, False), ("1234", True, False)],
)  # fmt: skip
def test_exact_match(text, ordered, right):
    assert Question([], ["12", "34"], ordered).is_answered_by(text) == right


def test_evaluation_needles_are_seeded_and_never_trained_on():
    def facts(held_out):
        puzzles = [draw_puzzle("multi_key", "compact", Random(i), held_out) for i in range(5000)]
        return {part for puzzle in puzzles for fact in puzzle.facts for part in fact}

    assert not facts(True) & facts(False)
    a, b, c = (next(search(**x).problems("single", 400, 0.5))[0].ids for x in ({}, {"attention": "nsa"}, {"seed": 1}))
    assert np.array_equal(a, b) and not np.array_equal(a, c)


@each_attention
def test_replies_are_greedy_generation_and_teacher_forcing(attention):
    grid = search("multi_key", 200, attention=attention, samples=3)
    model, episodes = grid.loaded.model, [episode for episode, _ in grid.problems("multi_key", 200, 0.3)]
    for episode, got in zip(episodes, reply(model, episodes, 7), strict=True):
        ids = torch.from_numpy(episode.ids[None])
        assert got.generated == generate(model, [episode.ids[:200].tolist()], 7)[0]
        want = model(ids)[0, 199:-1].log_softmax(-1).gather(1, ids[0, 200:, None]).sum()
        assert got.log_probability == pytest.approx(want.item(), abs=1e-4)
        picks = {layer: x.selection for layer, x in model.inspect(ids)[1].items() if x.selection}
        reads = {i: (x.blocks[0, 199] == episode.needle.start // x.block_size).any().item() for i, x in picks.items()}
        assert got.selected == reads and (reads or attention != "nsa")


@pytest.mark.slow
def test_an_unmarked_cell_is_really_out_of_the_windows_reach():
    grid, outcomes = search(length=200, samples=1), set()
    for depth in np.linspace(0.6, 0.8, 37):
        ((episode, _),) = grid.problems("single", 200, depth)
        ids = torch.from_numpy(episode.ids[None, :200]).repeat(2, 1)
        ids[1, episode.needle] = 0
        reached = not torch.equal(*grid.loaded.model(ids)[:, -1])
        assert grid.score("single", 200, depth, reader(BYTES)).within_window_reach == reached
        outcomes.add(reached)
    assert outcomes == {False, True}


@pytest.mark.slow
def test_a_pretrained_model_solves_the_natural_task_through_transformers():
    """This checks the task itself, with none of our model's code."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip("the hub cannot be reached")

    def answer(_, episodes, count):
        ids = torch.from_numpy(np.stack([episode.ids[:200] for episode in episodes]))
        new = theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)[:, 200:]
        return [Reply(row, 0) for row in new.tolist()]

    grid = search(length=200, tokenizer=load_tokenizer(name), haystack=builtin_prose(), samples=8)
    assert grid.score("single", 200, 0.25, answer).accuracy >= 0.75


def test_the_confidence_interval():
    assert wilson_interval(8, 10) == pytest.approx((0.490, 0.943), abs=1e-3)
    assert wilson_interval(0, 32) == pytest.approx((0, 0.107), abs=1e-3)


@given(st.sampled_from(TASKS[:-1]), st.integers(0, 99), st.integers(0, 1000))
def test_lessons_weight_answers_that_their_own_episode_gives(task, step, seed):
    config = NeedleLessons(fraction=1, tasks=[task], answer_weight=5, start_length=96, curriculum_fraction=0.5)
    lessons, tokens = Lessons(config, BYTES, 400, 100), np.array(BYTES.encode(HAYSTACK[:401]))
    weights, boundaries = np.ones(400), np.ones(400, bool)
    lessons.rewrite(tokens, weights, boundaries, step, Random(seed))
    text = BYTES.decode(tokens)
    answers = list(re.finditer(r"\{\*?([a-z]{4})[a-z,]*(\d{5})([\d,]*)\}", text))
    assert answers and np.flatnonzero(weights == 5).tolist() == [
        i - 1 for x in answers for i in range(x.start(2), x.end(3))
    ]
    for answer in answers:
        fact = text.rindex(f"[{answer[1]}{answer[2]}]", 0, answer.start())
        assert not boundaries[fact : answer.end()].any() and answer.end() - fact <= lessons.episode_length(step)
    assert [lessons.episode_length(n) for n in (0, 25, 50)] == [96, round(math.sqrt(96 * 400)), 400]


@given(st.integers(0, 99), st.integers(0, 1000))
def test_a_variable_tracking_lesson_weights_one_whole_chain_of_two(step, seed):
    settings = dict(fraction=1, tasks=["variable_tracking"], answer_weight=5, start_length=96, curriculum_fraction=0.5)
    tokens, weights = np.full(401, ord(".")), np.ones(400)
    Lessons(NeedleLessons(**settings), BYTES, 400, 100).rewrite(tokens, weights, np.ones(400, bool), step, Random(seed))
    text = BYTES.decode(tokens)
    chains = re.findall(r"\[(\d{5})(\w{3})\](?=.*\[\2(\w{3})\].*\[\3(\w{3})\].*\{\*\1\2,\3,\4\})", text)
    assert 6 * len(chains) == text.count("[") > 0
    assert BYTES.decode(tokens[1:][weights == 5]) == "".join(",".join(chain[1:]) for chain in chains)
    question = Question(["1"], ["AB", "CD"], ordered=False)
    assert [question.is_answered_by(x) for x in (" CD and AB.", "AB,EF,CD", "AB,CDE")] == [True, False, False]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("run"), "needle.samples=2", "needle.depths=[0,1]", "needle.every_n_steps=4")
    return folder


def cells(folder):
    return json.loads((folder / "results.json").read_text())["cells"]


@pytest.mark.slow
def test_the_command_writes_results_and_pictures(trained):
    output = succeeds("needle", f"checkpoint={trained}", f"tasks=[{','.join(TASKS)}]")
    found = cells(trained / "needle")
    assert len(found) == 36 and "experiment=needle teaches it" in output
    assert {(x["length"], x["past_training_length"]) for x in found} == {(96, False), (192, False), (384, True)}
    assert {x["within_window_reach"] for x in found} == {False, True} and set(found[0]["selected_by_layer"]) == {
        "0",
        "1",
    }
    assert {f"{name}.png" for name in (*TASKS, "selection")} | {"results.csv"} < set(os.listdir(trained / "needle"))
    assert "more than the length 20" in refusal(
        "needle", f"checkpoint={trained}", "tasks=[multi_key]", "lengths=[20,64]"
    )
    assert "depths=2 is not allowed" in refusal("needle", f"checkpoint={trained}", "depths=[2]")


def test_needles_during_training(trained):
    assert [step for step, value in metrics(trained, "step", "needle/single/log_probability") if value] == [4, 6]
    assert len(cells(trained / "needle/step_000004")) == 6


@pytest.mark.slow
def test_an_interrupted_grid_keeps_its_finished_cells(trained, tmp_path, monkeypatch):
    scored, score = [], NeedleTest.score

    def counting(self, *place):
        scored.append(place)
        if len(scored) == 4:
            raise KeyboardInterrupt
        return score(self, *place)

    monkeypatch.setattr(NeedleTest, "score", counting)
    assert run("needle", f"checkpoint={trained}", f"out={tmp_path}")[0] == 130 and len(cells(tmp_path)) == 3
    succeeds("needle", f"checkpoint={trained}", f"out={tmp_path}")
    assert len(cells(tmp_path)) == 6 and len(scored) == 7
    succeeds("needle", f"checkpoint={trained}/checkpoints/step_000002.ckpt", f"out={tmp_path}")
    assert len(scored) == 13


@pytest.mark.slow
def test_changed_attention_settings_and_haystacks_change_the_scores(trained, tmp_path):
    (tmp_path / "mine.txt").write_text("my own words " * 9)
    changes = "seed=0", "attention.select_count=3", "attention.branches=[window]", f"haystack={tmp_path / 'mine.txt'}"
    scores = set()
    for change in changes:
        output = succeeds("needle", f"checkpoint={trained}", "lengths=[256]", f"out={tmp_path / 'out'}", change)
        scores.add(cells(tmp_path / "out")[0]["log_probability"])
    assert len(scores) == 4 and "so it repeats" in output
    assert "do not fit attention.compress_block" in refusal(
        "needle", f"checkpoint={trained}", "attention.compress_block=4"
    )
    assert "attention.size is not a setting" in refusal("needle", f"checkpoint={trained}", "attention.size=4")


@given(st.integers(0, 10**6), st.integers(96, 383))
def test_dense_lessons_hold_more_facts_and_weight_each_key_after_its_first_letter(seed, length):
    settings = dict(answer_weight=5, key_weight=3, tokens_per_fact=32, start_length=length, curriculum_fraction=0)
    lessons = Lessons(NeedleLessons(fraction=1, tasks=["multi_key"], **settings), BYTES, length, 100)
    tokens, weights = np.full(length + 1, ord(".")), np.ones(length)
    lessons.rewrite(tokens, weights, np.zeros(length, bool), 0, Random(seed))
    asked = re.findall(r"\{[a-z]([a-z]{3})(\d{5})\}", BYTES.decode(tokens))
    assert len(asked) == length // 32
    assert [BYTES.decode(tokens[1:][weights == weight]) for weight in (3, 5)] == list(
        map("".join, zip(*asked, strict=True))
    )
