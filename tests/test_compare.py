import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from skimlm.comparison import findings
from skimlm.comparison.runs import Run, best_of_each, group
from tests.helpers import QUICK, metrics, prose, refusal, run, succeeds, write_corpus

GRID = "needle.samples=2", "needle.depths=[0,1]", "needle.lengths=[64,200]"


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.slow
def test_a_comparison_trains_continues_and_reports(tmp_path):
    command = (
        *QUICK,
        *GRID,
        "attentions=[nsa,dense]",
        "attention.select_count=5",
        "match_parameters=true",
        "model.mlp_dim=128",
        f"out={tmp_path}",
    )
    succeeds("compare", *command, "needle.samples=1")
    first = metrics(tmp_path / "nsa-seed0")
    output = succeeds("compare", *command, "seeds=[0,1]")
    assert metrics(tmp_path / "nsa-seed0") == first and "spread over seeds" in output
    dense, nsa = table(tmp_path / "summary.csv")
    assert (dense["attention"], nsa["seeds"]) == ("dense", "2") and float(nsa["cache kB"]) > float(
        dense["cache kB"]
    ) > 0
    assert float(nsa["parameters"]) == pytest.approx(float(dense["parameters"]), rel=0.02)
    assert re.findall(r"Unequal: (\S+):", output) == ["model.mlp_dim"]
    assert len({json.loads(path.read_text())["data_fingerprint"] for path in tmp_path.glob("*/run.json")}) == 1
    assert {path.stem for path in tmp_path.glob("*.pdf")} == {"loss", "loss_by_position", "needle_single", "costs"}
    assert len(table(tmp_path / "needles.csv")) == 16 and all(
        row["torch"] and row["hardware"] for row in table(tmp_path / "runs.csv")
    )
    assert not re.search(r'(src|href)="(?!data:)', (tmp_path / "report.html").read_text())


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    corpus = write_corpus(folder / "<script>alert(1)<b> $x$.jsonl", [prose(60, i) for i in range(100)])
    common = (
        *QUICK,
        *GRID,
        "data=files",
        f"data.path={corpus}",
        f"run_dir={folder}/runs/${{hydra:job.num}}",
        f"hydra.sweep.dir={folder}",
    )
    succeeds("train", "--multirun", *common, "attention=dense,window", "optimizer.lr=1e-5,1e-2")
    return folder / "runs"


@pytest.mark.slow
def test_a_sweep_shows_each_attentions_best_and_text_stays_text(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sweep, "=sweep")
    succeeds("compare", "runs==sweep", "out=report")
    rows = table(tmp_path / "report/runs.csv")
    assert [(row["optimizer.lr"], row["shown"]) for row in rows] == [("1e-05", "False"), ("0.01", "True")] * 2
    assert rows[0]["folder"] == "'=sweep/0"
    tags, page, parser = set(), (tmp_path / "report/report.html").read_text(), HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.feed(page)
    assert (
        not tags & {"script", "b"}
        and "&lt;script&gt;" in page
        and "Nothing but the attention" in page
        and "One seed" in page
    )


def test_unequal_runs_are_named(sweep):
    unequal = list(findings.inequalities(best_of_each(group([Run.read(sweep / name) for name in "03"]))))
    assert unequal == ["optimizer.lr: dense has 1e-05, window has 0.01"]


@pytest.mark.parametrize(
    ("losses", "verdict", "inconclusive"),
    [
        ((2.0, 2.2, 2.15, 2.2), "above dense's. That lies within", True),
        ((2.0, 2.05, 2.15, 2.2), "above dense's. That lies outside", False),
        ((2.15, 2.2, 2.0, 2.05), "below dense's. That lies outside", True),
    ],
)
def test_the_windows_loss_is_set_against_the_spread(sweep, losses, verdict, inconclusive):
    runs = [Run.read(sweep / name) for name in "1133"]
    for seed, (one, loss) in enumerate(zip(runs, losses, strict=True)):
        one.config["seed"], one.rows[-1]["val/loss"], one.decoding = seed % 2, loss, {"decoding tokens/s": 1}
    first, *others = findings.verdicts(group(runs))
    assert verdict in first and [line.partition(":")[0] for line in others] == ["Inconclusive"] * inconclusive


@pytest.mark.slow
def test_bad_requests_are_refused(sweep, tmp_path):
    assert "use attentions=" in refusal("compare", "attention=nsa")
    assert "not a setting of dense" in refusal("compare", "attentions=[dense]", "attention.window=4")
    assert "at least 3" in refusal("compare", "attention.select_count=2")
    assert "holds no run" in refusal("compare", f"runs={tmp_path}")
    assert "no effect" in refusal("compare", f"runs={sweep}", "trainer.max_steps=9")
    assert run("train", *QUICK, f"run_dir={tmp_path}", "trainer.max_minutes=1e-9")[0] == 124
    assert "has not finished" in refusal("compare", f"runs={tmp_path}")
