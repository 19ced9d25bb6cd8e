import copy
import csv
import json
import os
import re
import shutil
import signal
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from skimlm.comparison import jobs, timing
from skimlm.comparison.fairness import inequalities
from skimlm.comparison.findings import Comparison, baseline_first
from skimlm.comparison.latex import escaped
from skimlm.comparison.rates import RateSearch
from skimlm.comparison.runs import Run, group
from skimlm.comparison.variants import Job
from skimlm.runs.code import changed_modules, code_digests
from tests.helpers import QUICK, compose, metrics, prose, refusal, run, small_model, succeeds, train, write_corpus

GRID = "needle.samples=2", "needle.depths=[0,1]", "needle.lengths=[64,200]"
BRIEF = *QUICK, "model.layers=1", "trainer.max_steps=2", "needle.samples=1", "needle.depths=[0]", "needle.lengths=[64]"
SUMMARY = (
    "attention,seeds,validation loss,spread,needles,needle spread,bits per byte,parameters,training tokens/s,peak MB,"
    "decoding tokens/s,cache kB"
)
OWN_ATTENTION = """
from helper_of_mine import SCALE
from skimlm.model.attention.dense import Dense

class Scaled(Dense):
    def forward(self, x, context, cache):
        return SCALE * super().forward(x, context, cache)
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.slow
def test_a_comparison_trains_continues_and_reports(in_one_process):
    settings = "attentions=[nsa,dense]", "attention.select_count=12", "match_parameters=true", "model.mlp_dim=128"
    command = *QUICK, *GRID, *settings, "out=out"
    succeeds("compare", *command, "needle.samples=1")
    first = metrics("out/nsa-seed0")
    output = succeeds("compare", *command, "seeds=[0,1]")
    assert metrics("out/nsa-seed0") == first and len(in_one_process) == 4 and "on 2 seeds" in output
    assert "No control" in output and "not sparse at 192 tokens: it reads every block" in output
    dense, nsa = table("out/summary.csv")
    assert ",".join(dense) == SUMMARY and (dense["attention"], nsa["seeds"]) == ("dense", "2")
    assert float(nsa["cache kB"]) > float(dense["cache kB"]) > 0
    assert float(nsa["parameters"]) == pytest.approx(float(dense["parameters"]), rel=0.02)
    assert re.findall(r"Unequal: (\S+):", output) == ["model.mlp_dim"]
    assert len({json.loads(path.read_text())["data_fingerprint"] for path in Path().glob("out/*/run.json")}) == 1
    assert len(table("out/needles.csv")) == 16 and all(x["torch"] and x["hardware"] for x in table("out/runs.csv"))
    assert not re.search(r'(src|href)="(?!data:)', Path("out/report.html").read_text())

    a, b = (metrics(f"out/nsa-seed{n}")[-1]["val/loss"] - metrics(f"out/dense-seed{n}")[-1]["val/loss"] for n in "01")
    loss = table("out/differences.csv")[0]
    assert float(loss["difference high"]) == pytest.approx((a + b) / 2 + 12.706 * abs(a - b) / 2, rel=1e-3)
    methods = table("out/methods.csv")[1]
    assert (methods["training tokens"], methods["attention.select_count"]) == (str(6 * 768), "12")
    assert int(methods["parameters without embeddings"]) == float(nsa["parameters"]) - 257 * 32
    assert {x.stem for x in Path().glob("out/*.tex")} == {x.stem for x in Path().glob("out/*.csv")}
    pictures = {path.stem: path.read_bytes() for path in Path().glob("out/*.pdf")}
    assert set(pictures) == {"differences", "loss", "loss_by_position", "needle_single", "costs"}
    assert all(b"/FontFile2" in x and b"/Type3" not in x and b"/MediaBox [ 0 0 234 " in x for x in pictures.values())


@pytest.mark.slow
def test_variants_of_one_attention_train_side_by_side_and_keep_their_own_rows():
    Path("mine/attention").mkdir(parents=True)
    Path("mine/attention/nsa_shared.yaml").write_text("defaults: [nsa, _self_]\nshared_kv: true\n")
    variants = "attentions=[nsa_shared]", "variants.few=attention=nsa attention.select_count=3"
    output = succeeds(
        "compare", "--config-dir=mine", *BRIEF, *variants, "attention.select_count=5", "jobs=2", "out=out"
    )
    assert (
        "printing to out/logs/few-seed0.log" in output
        and "validation loss" in Path("out/logs/few-seed0.log").read_text()
    )
    rows = [(x["attention"], x["attention.shared_kv"], x["attention.select_count"]) for x in table("out/methods.csv")]
    assert rows == [("nsa_shared", "True", "5"), ("few", "False", "3")]
    for row in table("out/summary.csv"):
        assert float(row["validation loss"]) == metrics(f"out/{row['attention']}-seed0")[-1]["val/loss"]


@pytest.mark.slow
def test_each_variant_gets_its_best_rate_and_is_judged_on_other_seeds(in_one_process):
    variants = "attentions=[dense]", "variants.window=optimizer.lr=0.002"
    command = *BRIEF, *variants, "out=out", "logger=wandb", "baseline=window"
    groups = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wandb.init", lambda **options: groups.append(options["group"]) or 1 / 0)
        assert "it is the highest tried" in succeeds("compare", *command, "learning_rates=[1e-6,1e-2]")
        output = succeeds("compare", *command, "learning_rates=[1e-6,1e-2,1e30]")
    assert "at the edge" not in output and len(in_one_process) == 5 and set(groups) == {"out"}
    assert [(x["seed"], x["outcome"]) for x in table("out/rates.csv")] == [
        ("1000", x) for x in ("", "chosen", "diverged")
    ]
    rows = [(x["attention"], x["learning rate"], x["seeds"]) for x in table("out/methods.csv")]
    assert rows == [("window", "0.002", "0"), ("dense", "0.01", "0")] and Path("out/rates.pdf").exists()
    succeeds("compare", "runs=out", "out=out")
    assert len(table("out/runs.csv")) == 2 and not list(Path().glob("out/rates.*"))


@pytest.mark.slow
def test_runs_whose_text_or_code_has_changed_are_not_passed_off_as_current(in_one_process, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("attention_of_mine.py").write_text(OWN_ATTENTION)
    Path("helper_of_mine.py").write_text("SCALE = 1\n")
    corpus = write_corpus(tmp_path / "corpus.jsonl", texts := [prose(60, i) for i in range(100)])
    own = "variants.mine=attention=dense attention._target_=attention_of_mine.Scaled"
    command = *BRIEF, "attentions=[window]", own, "trust_code=true", "data=files", f"data.path={corpus}", "out=out"
    succeeds("compare", *command)

    Path("helper_of_mine.py").write_text("SCALE = 2\n")
    assert "code of helper_of_mine changed after out/mine-seed0 trained" in refusal("compare", *command, "seeds=[0,1]")
    assert "Outdated: code has changed" in succeeds("compare", "runs=out/mine-seed0", "trust_code=true", "out=again")
    assert len(list(Path().glob("out/mine-seed0/needle/cells/*"))) == 2
    Path("helper_of_mine.py").write_text("SCALE  =  1  # as before\n")
    write_corpus(corpus, [*texts, "more"])
    assert "corpus.jsonl changed after out/window-seed0, out/mine-seed0" in refusal("compare", *command)
    write_corpus(corpus, texts)
    assert "trainer.max_steps=2, not 3: choose another out=" in refusal("compare", *command, "trainer.max_steps=3")
    assert "Outdated" not in succeeds("compare", *command) and len(in_one_process) == 2

    Path("helper_of_mine.py").write_text("SCALE = 2\n")
    succeeds("train", "resume=out/mine-seed0", "trainer.max_steps=3", "trust_code=true")
    assert Run.read(Path("out/mine-seed0")).about["code"]["helper_of_mine"] == "changed during the run"
    del sys.modules["attention_of_mine"], sys.modules["helper_of_mine"]


def test_a_models_code_is_its_own_attentions_and_what_they_import():
    dense, moba = (code_digests(small_model(name)[0]) for name in ("dense", "moba"))
    assert {"skimlm.model.attention.blockwise", "skimlm.model.ops.kernels.far", "skimlm.model.decoder"} < set(moba)
    assert changed_modules(dense, moba) == ["skimlm.model.attention.dense"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    corpus = write_corpus(folder / "<script>alert(1)<b> $x$.jsonl", [prose(60, i) for i in range(100)])
    where = f"run_dir={folder}/runs/${{hydra:job.num}}", f"hydra.sweep.dir={folder}"
    swept = "attention=dense,window", "optimizer.lr=1e-5,1e-2"
    succeeds("train", "--multirun", *QUICK, *GRID, "data=files", f"data.path={corpus}", *where, *swept)
    return folder / "runs"


@pytest.mark.slow
def test_a_sweep_shows_every_configuration_and_text_stays_text(sweep, in_one_process):
    shutil.copytree(sweep, "=sweep")
    shutil.copytree(sweep / "0", "=sweep/again")
    assert "=sweep/again is left out" in succeeds("compare", "runs==sweep", "out=report")
    names = ["dense lr=0.01", "dense lr=1e-05", "window lr=1e-05", "window lr=0.01"]
    assert [row["attention"] for row in table("report/summary.csv")] == names
    rows = [(row["folder"], row["optimizer.lr"], row["shown"]) for row in table("report/runs.csv")]
    assert rows[1:3] == [("'=sweep/0", "1e-05", "True"), ("'=sweep/again", "1e-05", "False")]
    tags, page, parser = set(), Path("report/report.html").read_text(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert not tags & {"script", "b"} and "&lt;script&gt;" in page and "One seed" in page
    assert r"\textless{}b\textgreater{} \$x\$.jsonl" in Path("report/methods.tex").read_text()


@given(st.text(st.sampled_from("\\{}$&#^_~%\n[*-1a ")))
def test_no_text_becomes_latex(text):
    assert not re.search(
        r"[\\{}$&#^_~%\n[*]", re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[\[*]\}|\$-\$", "", escaped(text))
    )


def test_unequal_runs_are_named(sweep):
    unequal = list(inequalities(group([Run.read(sweep / name) for name in "03"])))
    assert unequal == ["optimizer.lr: 1e-05 for dense; 0.01 for window"]


def comparison_of(runs):
    entries = baseline_first(group(runs), None)
    for entry in entries:
        entry.facts = {"work": 0.5, "not sparse": None, "changed code": []}
        entry.speeds = {timing.TRAINING: [1, 2, 4], timing.DECODING: [1, 1, 1]}
    return Comparison(entries, RateSearch(), "")


def with_losses(folder, losses, **attention):
    runs = [copy.deepcopy(Run.read(folder)) for _ in losses]
    for seed, (one, loss) in enumerate(zip(runs, losses, strict=True)):
        one.config["seed"], one.rows[-1]["val/loss"] = seed, loss
        one.config["attention"] |= attention
    return runs


@pytest.mark.parametrize(
    ("window", "verdict", "inconclusive"),
    [
        ((2.01, 2.211, 2.412), "+0.5% (+0.4% to +0.6%) against dense, on 3 seeds. It is worse", False),
        ((2.2, 2.4, 2.1), "Chance could explain that", True),
        ((1.9, 2.1, 2.31), "It is better", True),
        ((2.1,), "+5.0% against dense, on 1 seed. One seed cannot", False),
    ],
)
def test_losses_are_compared_seed_by_seed(sweep, window, verdict, inconclusive):
    comparison = comparison_of(with_losses(sweep / "3", window) + with_losses(sweep / "1", (2.0, 2.2, 2.4)))
    (found,) = comparison.verdicts()
    assert verdict in found and [x.partition(":")[0] for x in comparison.warnings()] == ["Inconclusive"] * inconclusive


def test_the_share_of_the_gain_over_the_window(sweep):
    runs = with_losses(sweep / "1", (2.0, 2.2)) + with_losses(sweep / "3", (2.4, 2.6))
    comparison = comparison_of(runs + with_losses(sweep / "3", (2.1, 2.3), _target_="mine.Sparse"))
    assert [comparison.gain_kept(x, "validation loss").value for x in comparison.entries] == pytest.approx([1, 0, 0.75])
    comparison.entries[1].speeds[timing.TRAINING] = [3, 4, 4]
    assert comparison.speed(comparison.entries[1], timing.TRAINING) == (2, 1, 3)


@pytest.mark.slow
def test_unequal_training_gets_no_verdict():
    for name, *changes in (
        ["dense"],
        ["window", "trainer.max_steps=3"],
        ["moba", "data.needles.fraction=0.5"],
        ["sbla"],
    ):
        train(name, "trainer.max_steps=4", f"attention={name}", *changes)
    comparison = comparison_of([Run.read(Path(name)) for name in ("dense", "window", "moba", "sbla")])
    window, moba, sbla = comparison.verdicts()
    assert "no verdict" in window and window.endswith("trainer.max_steps.") and moba.endswith("data.needles.fraction.")
    assert "validation loss" in sbla and comparison.control is None
    succeeds("train", "resume=window", "trainer.max_steps=4")
    (extended,) = comparison_of([Run.read(Path(name)) for name in ("dense", "window")]).verdicts()
    assert extended.endswith("They differ in optimizer.rates.")


def test_the_variants_take_turns():
    order = []
    fakes = [SimpleNamespace(device=torch.device("cpu"), take_turn=lambda x=x: order.append(x)) for x in "abc"]
    timing.time_in_turns(fakes, 0)
    assert "".join(order) == "abcbcacababcbca"


@pytest.mark.parametrize(
    ("cards", "ranks", "runs", "wanted", "shares"),
    [
        (0, 1, 99, None, ["1"] * 8),
        (0, 1, 3, None, ["2"] * 3),
        (0, 2, 99, None, ["1"] * 4),
        (0, 1, 99, 1, [""]),
        (1, 1, 99, None, [""]),
        (3, 1, 99, None, ["2 4", "2 5", "2 7"]),
        (4, 2, 99, None, ["2 4,5", "2 7,9"]),
        (1, 1, 99, 2, ["4 4", "4 4"]),
    ],
)
def test_runs_share_out_the_cores_or_the_gpus(monkeypatch, cards, ranks, runs, wanted, shares):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cards)
    monkeypatch.setattr(jobs, "memory_size", lambda _: 1 << 40)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,9")
    placement = SimpleNamespace(devices=ranks, micro_batch=1, device=torch.device("cuda" if cards else "cpu"))
    checked = [SimpleNamespace(config=compose(), parameters=1, placement=placement)]
    slots = jobs.slots_for(checked, runs, wanted)
    assert [f"{x.get('OMP_NUM_THREADS', '')} {x.get('CUDA_VISIBLE_DEVICES', '')}".strip() for x in slots] == shares
    monkeypatch.setattr(jobs, "memory_size", lambda _: 1 << 31)
    assert cards or len(jobs.slots_for(checked, runs, None)) == 1


@pytest.mark.parametrize(
    ("first", "code"), [("echo why; exit 3", 3), ("kill -USR1 $PPID; exec sleep 9", 128 + signal.SIGUSR1)]
)
def test_one_failure_or_signal_stops_every_run(monkeypatch, capfd, first, code):
    import subprocess

    started = []

    def start(overrides, variables, log=None):
        started.append(subprocess.Popen(["sh", "-c", *overrides], stdout=log, env=os.environ | variables))
        return started[-1]

    monkeypatch.setattr("skimlm.training.processes.start", start)
    commands = "exec sleep 9", f"sleep 0.1; {first}", "touch never"
    with pytest.raises(SystemExit) as stopped:
        jobs.train_all([Job("a", [x], Path(f"run{i}")) for i, x in enumerate(commands)], [{}, {}], Path("logs"))
    assert stopped.value.code == code and len(started) == 2 and started[0].returncode < 0
    assert ("run1 stopped.\nwhy" in capfd.readouterr().err) == (code == 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["attention=nsa"], "use attentions="),
        (["attentions=[dense]", "attention.window=4"], "not a setting of dense"),
        (["attention.select_count=2"], "nsa: select_count=2 must be at least 3"),
        (["attentions=[]"], "nothing to compare"),
        (["variants={a:b}"], "one setting for each"),
        (["variants.a/b=attention=nsa"], "cannot name a variant"),
        (["variants.NSA=attention=nsa"], "differ only in case"),
        (["variants.a=attention.window=3"], "names no attention"),
        (["variants.a=nsa"], "not key=value"),
        (["variants.a=attention=nsa seed=3"], "cannot set seed"),
        (["variants.a=attention=nsa attention.windo=3"], "did you mean attention.window"),
        (["attentions=[dense]", "variants.a=attention=nsa data=files data.path=gone.txt"], "gone.txt"),
        (["attentions=[dense]", "data.needles.fraction=1", "data.needles.start_length=9"], "lesson does not fit"),
        (["attentions=[dense,nsa]", "match_parameters=true", "model.mlp_dim=64"], "too large to match"),
        (["learning_rates=[1e-3]"], "two rates or more"),
        (["learning_rates=[1,2]", "seeds=[1000]"], "judged where it was chosen"),
        (["learning_rates=[1,2]", "optimizer.lr=3"], "optimizer.lr would have no effect"),
        (["attentions=[dense]", "baseline=nsa"], "not a variant here"),
        (["runs=."], "holds no run"),
        (["runs=.", "trainer.max_steps=9"], "no effect"),
        (["runs=.", "variants.a=attention=nsa"], "variants would have no effect"),
    ],
)
def test_bad_requests_are_refused_before_anything_trains(arguments, message):
    assert message in refusal("compare", *arguments) and not os.listdir()


@pytest.mark.slow
def test_an_unfinished_run_is_refused():
    assert run("train", *QUICK, "run_dir=run", "trainer.max_minutes=1e-9")[0] == 124
    assert "has not finished" in refusal("compare", "runs=run")
