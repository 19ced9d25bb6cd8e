"""The benchmark's checks and arithmetic. No test looks at a speed."""

import json
import re
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from skimlm.benchmark import calls, report, timing
from skimlm.benchmark.calls import Call, Recorder
from skimlm.benchmark.peers import Rival
from skimlm.benchmark.rows import Timing
from skimlm.benchmark.runner import Runner
from skimlm.model.ops import Band, Layout, band_attention, nsa_attention
from tests.helpers import DEVICE, needs_triton, refusal, run, succeeds, train
from tests.test_ops import PAPER, nsa_inputs

SMALL = "block_sizes=tiny", "shapes=[2/1/16]", "seconds=1e-6", "decode_batch=2", "layers=1"


def rows(folder):
    return json.loads((folder / "results.json").read_text())["rows"]


def test_an_op_counts_the_same_work_however_its_arguments_are_passed():
    x, layout, band = torch.randn(1, 64, 2, 16), Layout.plain(1, 64, 64, torch.device("cpu")), Band.window(8)
    with Recorder(with_gradients=False) as recorder:
        band_attention(x, x, x, band, layout=layout)
        band_attention(x, k=x, v=x, band=band, layout=layout)
    assert [call.forward_flops() for call in recorder.calls] == [band.pairs(64) * 2 * 4 * 16] * 2


@pytest.mark.slow
def test_every_level_and_phase_is_timed(tmp_path):
    output = succeeds("benchmark", *SMALL, "lengths=[64,160]", f"out={tmp_path}")
    ours = [row for row in rows(tmp_path) if row["kernel"] == "skimlm"]
    assert len(ours) == 4 * 2 * 15 and all(
        row["ms"] > 0 and row["peak_bytes"] > 0 and row["against_dense"] for row in ours
    )
    assert sum(row["kernel"] == "transformers" and "ms" in row for row in rows(tmp_path)) == 6
    decoding = [row for row in ours if (row["level"], row["phase"], row["attention"]) == ("op", "decode", "dense")]
    assert [round(row["tflops"] * row["ms"] * 1e9) for row in decoding] == [2 * 2 * 4 * 16 * n for n in (64, 160)]
    assert "dense (sdpa flash)" in output and "nsa at 160, by kernel" in output and (tmp_path / "time.png").exists()


@pytest.mark.slow
def test_picks_are_timed_with_their_attention_and_are_not_counted_as_its_flops(tmp_path):
    succeeds("benchmark", *SMALL, "lengths=[160]", "attentions=[moba,msa]", f"out={tmp_path}")
    assert len(rows(tmp_path)) == 2 * 15 and all(row["ms"] > 0 for row in rows(tmp_path))
    pairs = sum(min(t // 16, 7) * 16 + t % 16 + 1 for t in range(160))
    forward = [row for row in rows(tmp_path) if (row["level"], row["phase"]) == ("op", "forward")]
    assert [round(row["tflops"] * row["ms"] * 1e9) for row in forward] == [pairs * 2 * 4 * 16] * 2


@pytest.mark.slow
def test_packed_text_and_a_trained_model(tmp_path):
    train(tmp_path / "run")
    for setting in ("inputs=text", f"checkpoint={tmp_path / 'run'}"):
        out = tmp_path / setting.partition("=")[0]
        succeeds(
            "benchmark",
            *SMALL,
            "lengths=[200]",
            "preset=tiny",
            "documents=3",
            "levels=[op]",
            "phases=[train]",
            setting,
            f"out={out}",
        )
        assert [row["inputs"] for row in rows(out) if "ms" in row] == ["text"] * 4
    assert rows(out)[0]["shape"] == "4/2/8"


def right_and_wrong(call):
    def wrong_gradient(q, *rest):
        return call.function(q.detach() + 2 * (q - q.detach()), *rest, **call.options)

    yield Rival("right", call, call)
    yield Rival("wrong", Call(wrong_gradient, call.tensors, call.constants), call)


def test_a_wrong_peer_is_not_timed(tmp_path):
    only = "attentions=[window]", "lengths=[64]", "levels=[op]", "phases=[train]", f"out={tmp_path}"
    output = succeeds("benchmark", *SMALL, *only, "peers=[tests.test_benchmark.right_and_wrong]")
    assert {row["kernel"]: "ms" in row for row in rows(tmp_path)}.items() >= {"right": True, "wrong": False}.items()
    assert "window (wrong) at 64: WRONG" in output


def test_a_wrong_result_of_ours_fails_the_benchmark(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, k, v, **_: q + (k + v).sum())
    code, _ = run("benchmark", *SMALL, "attentions=[dense]", "lengths=[64]", "phases=[train]", f"out={tmp_path}")
    assert "wrong" in code and not any("ms" in row for row in rows(tmp_path))


def test_bad_settings_are_refused():
    assert "multiple of" in refusal("benchmark", "shapes=[6/4/64]")
    assert "no attention named sparse" in refusal("benchmark", "attentions=[sparse]")
    assert "PYTHONPATH" in refusal("benchmark", "peers=[nowhere.peer]")
    assert "only the Triton kernels" in refusal("benchmark", "tune=[16/4/64]", "backend=reference")


@pytest.mark.parametrize(
    ("speedups", "text"),
    [
        ([0.5, 1.2, 0.9, 2], "overtakes dense by 4 tokens, and loses at 1, 3"),
        ([2, 0.5], "does not overtake dense: it loses at 2"),
        ([2], "every length"),
    ],
)
def test_the_crossover_names_every_loss(speedups, text):
    assert text in report.crossover([SimpleNamespace(length=n, against_dense=x) for n, x in enumerate(speedups, 1)])


def verdicts(output):
    lines = output[output.index("\ngoal ") :].split("\n\n")[0].splitlines()[2:]
    return {name: rest for name, *rest in (re.split(r"  +", line) for line in lines)}


@pytest.mark.slow
def test_the_goals_suite_has_a_case_for_every_goal_and_takes_the_fastest_baseline(tmp_path, monkeypatch):
    def made_up(self, case, kernel):
        sweep, shape, length, attention = case
        row = Timing(shape, sweep.inputs, sweep.documents, 1, length, attention, sweep.levels[0], sweep.phases[0])
        yield replace(row, ms=9.0 if attention == "dense" else 3.0, tflops=1.0, peak_bytes=1)
        if sweep.with_peers and attention != "nsa":
            yield replace(row, kernel="sdpa", ms=4.0, peak_bytes=1)

    monkeypatch.setattr(Runner, "measure", made_up)
    found = verdicts(succeeds("benchmark", "suite=goals", "tune=[]", f"out={tmp_path}"))
    assert found["NSA 16/4/64 at 16k against dense"] == ["MISSED", "1.33", "1.50"]
    assert found["NSA 16/4/64 at 8k against dense"] == ["met", "1.33", "1.00"]
    assert len(found) == 28 and all(len(x) == 3 for name, x in found.items() if "peer" not in name)


@pytest.mark.parametrize(("suite", "count"), [("model", 2), ("cpu", 5), ("tiny", 2)])
def test_the_other_suites_have_a_case_for_every_goal(tmp_path, monkeypatch, suite, count):
    def made_up(self, case, kernel):
        sweep, shape, length, attention = case
        row = Timing(shape, sweep.inputs, sweep.documents, 1, length, attention, sweep.levels[0], sweep.phases[0])
        yield replace(row, ms=9.0 if attention == "dense" else 1.0)
        if sweep.with_peers and attention == "dense":
            yield replace(row, kernel="transformers", ms=18.0)

    monkeypatch.setattr(Runner, "measure", made_up)
    found = verdicts(succeeds("benchmark", f"suite={suite}", f"out={tmp_path}"))
    assert [verdict for verdict, *_ in found.values()] == ["met"] * count


@pytest.mark.slow
@pytest.mark.skipif(find_spec("fla") is not None, reason="fla-core is installed")
def test_a_goal_says_when_no_peer_takes_its_shape(tmp_path):
    goals = [f"{{name:G{n},case:{{shape:{n}/1/16,length:64}},peers_only:true,at_least:2}}" for n in (4, 16)]
    only = "attentions=[nsa]", "lengths=[64]", "levels=[op]", "phases=[train]", "shapes=[4/1/16,16/1/16]"
    fla = "peers=[skimlm.benchmark.peers.fla]"
    output = succeeds("benchmark", *SMALL, *only, fla, f"goals=[{','.join(goals)}]", f"out={tmp_path}")
    assert verdicts(output) == {"G4": ["no peer takes this shape", "2.00"], "G16": ["no peer was timed", "2.00"]}
    assert "fla-core is not installed" in output


def test_a_reference_is_computed_once_for_all_peers_and_phases(tmp_path, monkeypatch):
    exact, computed = calls.Call.exact, []
    monkeypatch.setattr(calls.Call, "exact", lambda call: computed.append(call) or exact(call))
    only = "attentions=[dense]", "lengths=[64]", "levels=[op]", "phases=[forward,train]"
    succeeds("benchmark", *SMALL, *only, f"out={tmp_path}")
    assert len(rows(tmp_path)) >= 4 and len(computed) == 1


def test_a_crash_costs_only_its_own_row(tmp_path, monkeypatch):
    monkeypatch.setattr("skimlm.model.ops.reference.nsa_attention", lambda *_: 1 / 0)
    only = "attentions=[nsa,window]", "lengths=[64]", "levels=[op]", "phases=[train]", "backend=reference"
    assert "failed" in run("benchmark", *SMALL, *only, "with_peers=false", f"out={tmp_path}")[0]
    assert [row.get("failure") for row in rows(tmp_path)] == ["division by zero", None]


@pytest.mark.parametrize(("preset", "vocabulary"), [("mini", 49152), ("tiny", 257), ("null", 257)])
def test_a_preset_has_the_vocabulary_that_the_docs_give_it(tmp_path, monkeypatch, preset, vocabulary):
    def size_only(self, case, kernel):
        sizes.append(self.workload(*case).model.head.out_features)
        return []

    sizes = []
    monkeypatch.setattr(Runner, "measure", size_only)
    succeeds("benchmark", f"preset={preset}", "attentions=[dense]", "lengths=[8]", f"out={tmp_path}")
    assert sizes == [vocabulary]


def test_flops_count_the_pairs():
    layout, inputs = Layout.plain(1, 2048, 2048, DEVICE), nsa_inputs(2048, PAPER, heads=2, kv_heads=1)
    window = Call(band_attention, [inputs[i] for i in (0, 5, 6)], (Band.window(10),), {"layout": layout})
    assert window.forward_flops() == (55 + 2038 * 10) * 4 * 2 * 16
    flops = Call(nsa_attention, inputs, (), PAPER._asdict() | {"window": 512, "layout": layout}).kernel_flops()
    assert flops["far_forward"] == 1024 * 14 * 64 * 4 * 2 * 16


def test_peak_memory_on_a_cpu():
    """It reads the profiler's raw events, which are not a public interface."""
    assert timing.peak_bytes(lambda: [len(torch.empty(n)) for n in (1000, 5000, 2000)], torch.device("cpu")) == 20_000


@pytest.mark.slow
@needs_triton
def test_tuning_passes_over_wrong_tiles_and_saves_the_fastest_right_one(tmp_path, monkeypatch):
    from skimlm.benchmark import tuning
    from skimlm.model.ops.kernels import launch, tiles
    from skimlm.model.ops.kernels.rows import Shape

    faster, wrong, broken = tiles.Tile(64, 16, 4, 2), tiles.Tile(32, 16, 4, 2), tiles.Tile(24, 16, 4, 2)
    like, backward = torch.empty(0, device=DEVICE), launch.nsa_backward

    def in_use(tile):
        return tile in tiles.tuned_tiles(like.device).values()

    def sometimes_wrong(*arguments):
        gradients = backward(*arguments)
        gradients[0][0, -1, 0] *= 1.05 if in_use(wrong) else 1
        return gradients

    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "LENGTH", 150)
    monkeypatch.setattr(tuning, "TRIAL_QUERIES", 16)
    monkeypatch.setattr(tuning, "_worker_count", lambda _: 1)
    monkeypatch.setattr(launch, "nsa_backward", sometimes_wrong)
    monkeypatch.setattr(
        tiles, "CANDIDATES", {"far_backward": [broken, wrong, faster], "nsa_decode": [tiles.Tile(16, 16, 4, 2)]}
    )
    monkeypatch.setattr(timing, "milliseconds", lambda *_: 3.0 - in_use(faster) - 2 * in_use(wrong))
    tiles.tuned_tiles.cache_clear()
    try:
        only = "attentions=[nsa]", "lengths=[8]", "levels=[op]", "phases=[forward]", "precision=fp32"
        output = succeeds("benchmark", *SMALL, *only, "backend=fused", "tune=[2/1/16]", f"out={tmp_path}")
        tiles.tuned_tiles.cache_clear()
        assert tiles.tile_for("far_backward", Shape(1, 2, 16, 16, "ieee"), like) == faster
    finally:
        tiles.tuned_tiles.cache_clear()
    assert "passed over (32, 16, 4, 2): WRONG: the gradient of q" in output and "passed over (24, 16, 4, 2)" in output
    assert [(row["kernel"], row["ms"]) for row in rows(tmp_path) if "ms" in row] == [("skimlm", 3), ("tuned tiles", 2)]
