"""The project's speed goals on an H100, read off the rows of `suite=goals`."""

from typing import Any

from skimlm.evaluation.benchmark.runner import OURS
from skimlm.run_folder import Row
from skimlm.terminal import table

USUAL = dict(shape="16/4/64", inputs="random", documents=1, level="op", phase="train", attention="nsa")
GROUP_SHAPES = "16/16/64", "16/8/64", "12/4/64", "20/4/64", "14/2/64", "16/2/64"


def judge(rows: list[Row]) -> str:
    def figure(measure: str, length: int, peers: bool = False, **where: Any) -> float | None:
        where = USUAL | where | {"length": length}
        alike = [row for row in rows if measure in row and all(row[key] == value for key, value in where.items())]
        return min((row[measure] for row in alike if (row["kernel"] != OURS) == peers), default=None)

    def ratio(a: float | None, b: float | None) -> float | None:
        return a / b if a and b else None

    def lead(length: int, **where: Any) -> float | None:
        return ratio(figure("ms", length, peers=True, **where), figure("ms", length, **where))

    goals: list[tuple[str, float | None, float]] = []  # each figure must reach its number
    for inputs in ("random", "text"):
        for shape, wanted in (("16/4/64", {8192: 1, 16384: 1.5, 65536: 4}), ("64/4/128", {65536: 5})):
            for length, times in wanted.items():
                label = f"NSA {shape} at {length:,}, {inputs}, against"
                goals.append((f"{label} dense", figure("against_dense", length, shape=shape, inputs=inputs), times))
                goals.append(
                    (f"{label} the fastest peer", lead(length, shape=shape, inputs=inputs), 2 if len(wanted) > 1 else 1)
                )
    rates = {shape: figure("tflops", 16384, shape=shape) for shape in GROUP_SHAPES}
    rates |= {"16,381 tokens": figure("tflops", 16381), "4 documents in 65,536": figure("tflops", 65536, documents=4)}
    goals += [
        (f"FLOP rate at {name}, over 16/4/64's", ratio(rate, figure("tflops", 16384)), 1 / 1.5)
        for name, rate in rates.items()
    ]
    sbla = figure("ms", 65536, attention="sbla")
    goals.append(
        ("PyTorch's fastest window, over SBLA", ratio(figure("ms", 65536, True, attention="window"), sbla), 1 / 1.15)
    )
    goals.append(("NSA decoding at 65,536, against dense", figure("against_dense", 65536, phase="decode"), 8))
    short, long = (figure("ms", length, attention="sbla", phase="decode") for length in (8192, 65536))
    goals.append(("SBLA decoding at 8,192, over 65,536", ratio(short, long), 0.8))
    peak = figure("peak_bytes", 262144, level="layer")
    goals.append(("12 GB, over a layer and its input at 262,144", ratio(12e9, peak and peak + 262144 * 1024 * 4), 1))
    lines = [
        [
            name,
            "not measured" if value is None else "met" if value >= least else "MISSED",
            f"{value:.2f}" if value else "",
            f"{least:.2f}",
        ]
        for name, value, least in goals
    ]
    return table([["goal", "", "got", "needs"], *lines], text_columns=2)
