"""The benchmark's checks and arithmetic. No test looks at a speed."""

import json

import pytest
import torch

from skimlm.evaluation.benchmark import goals, report, timing
from skimlm.evaluation.benchmark.calls import Call, Recorder
from skimlm.evaluation.benchmark.peers import Rival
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


def test_every_level_and_phase_is_timed(tmp_path):
    output = succeeds("benchmark", *SMALL, "lengths=[64,160]", f"out={tmp_path}")
    ours = [row for row in rows(tmp_path) if row["kernel"] == "skimlm"]
    assert len(ours) == 4 * 2 * 15 and all(
        row["ms"] > 0 and row["peak_bytes"] > 0 and row["against_dense"] for row in ours
    )
    assert sum(row["kernel"] == "transformers" and "ms" in row for row in rows(tmp_path)) == 4
    decoding = [row for row in ours if (row["level"], row["phase"], row["attention"]) == ("op", "decode", "dense")]
    assert [round(row["tflops"] * row["ms"] * 1e9) for row in decoding] == [2 * 2 * 4 * 16 * n for n in (64, 160)]
    assert "dense (sdpa flash)" in output and "nsa at 160, by kernel" in output and (tmp_path / "time.png").exists()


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
    assert text in report.crossover([{"length": n, "against_dense": x} for n, x in enumerate(speedups, 1)])


def test_the_baseline_is_the_fastest_dense_kernel_and_goals_follow_it():
    case = goals.USUAL | {"length": 16384, "batch": 1, "kernel": "skimlm"}
    found = [
        case | {"attention": "dense", "ms": 9},
        case | {"attention": "dense", "kernel": "peer", "ms": 4},
        case | {"ms": 3},
    ]
    report.add_speedups(found)
    verdicts = [
        line.split("dense")[1].split()
        for line in goals.judge(found).splitlines()
        if "16,384, random, against dense" in line
    ]
    assert verdicts == [["MISSED", "1.33", "1.50"]]


def test_the_goals_suite_has_a_case_for_every_goal(tmp_path, monkeypatch):
    def pretend(self, sweep, shape, length, attention):
        case = dict(
            shape=shape, length=length, attention=attention, inputs=sweep.inputs, documents=sweep.documents, batch=1
        )
        for kernel in ("skimlm", "peer")[: 1 + sweep.with_peers]:
            yield case | dict(level=sweep.levels[0], phase=sweep.phases[0], kernel=kernel, ms=1, tflops=1, peak_bytes=1)

    monkeypatch.setattr("skimlm.evaluation.benchmark.runner.Runner.measure", pretend)
    output = succeeds("benchmark", "suite=goals", "tune=[]", f"out={tmp_path}")
    assert "needs" in output and "not measured" not in output


def test_flops_count_the_pairs():
    layout, inputs = Layout.plain(1, 2048, 2048, DEVICE), nsa_inputs(2048, PAPER, heads=2, kv_heads=1)
    window = Call(band_attention, [inputs[i] for i in (0, 5, 6)], (Band.window(10),), {"layout": layout})
    assert window.forward_flops() == (55 + 2038 * 10) * 4 * 2 * 16
    flops = Call(nsa_attention, inputs, (), PAPER._asdict() | {"window": 512, "layout": layout}).kernel_flops()
    assert flops["far_forward"] == 1024 * 14 * 64 * 4 * 2 * 16


def test_peak_memory_on_a_cpu():
    """It reads the profiler's raw events, which are not a public interface."""
    assert timing.peak_bytes(lambda: [len(torch.empty(n)) for n in (1000, 5000, 2000)], torch.device("cpu")) == 20_000


@needs_triton
def test_tuning_saves_tiles_that_later_launches_use(tmp_path, monkeypatch):
    from skimlm.evaluation.benchmark import tuning
    from skimlm.model.ops.kernels import tiles
    from skimlm.model.ops.kernels.rows import Shape

    faster, like = tiles.Tile(64, 16, 4, 2), torch.empty(0, device=DEVICE)
    monkeypatch.setenv("SKIMLM_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "LENGTH", 150)
    monkeypatch.setattr(
        tiles,
        "CANDIDATES",
        {"far_backward": [faster, tiles.Tile(32, 16, 4, 2)], "nsa_decode": [tiles.Tile(16, 16, 4, 2)]},
    )
    monkeypatch.setattr(timing, "milliseconds", lambda *_: 2 - (faster in tiles.tuned_tiles(like.device).values()))
    tiles.tuned_tiles.cache_clear()
    try:
        only = "attentions=[window]", "lengths=[8]", "levels=[op]", "phases=[forward]", "precision=fp32"
        succeeds("benchmark", *SMALL, *only, "backend=fused", "tune=[2/1/16]", f"out={tmp_path}")
        tiles.tuned_tiles.cache_clear()
        assert tiles.tile_for("far_backward", Shape(1, 2, 16, 16, "ieee"), like) == faster
    finally:
        tiles.tuned_tiles.cache_clear()
