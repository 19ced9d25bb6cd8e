"""The benchmark's tables and picture."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from skimlm.benchmark.config import SETTING
from skimlm.benchmark.rows import OURS, TUNED, Timing
from skimlm.system.plots import picture, short_number
from skimlm.system.terminal import table


def grouped(rows: Iterable[Timing], *keys: str) -> dict[tuple[object, ...], list[Timing]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(getattr(row, key) for key in keys)].append(row)
    return groups


def add_speedups(rows: list[Timing]) -> None:
    """Against the fastest dense kernel of the same case, whether it is ours or a peer's."""
    for case in grouped((row for row in rows if row.ms), *SETTING, "length").values():
        if dense := [row.ms for row in case if row.attention == "dense" and row.ms]:
            for row in case:
                row.against_dense = row.ms and min(dense) / row.ms


def _name(row: Timing) -> str:
    return row.attention if row.kernel == OURS else f"{row.attention} ({row.kernel})"


def _title(row: Timing) -> str:
    packed = f", {row.documents} documents" if row.documents > 1 else ""
    return f"{row.level} {row.phase}, {row.shape}, batch {row.batch}, {row.inputs} inputs{packed}"


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def crossover(rows: list[Timing]) -> str:
    """For one kernel over its lengths."""
    rows = sorted(rows, key=lambda row: row.length)
    losing = [row.length for row in rows if (row.against_dense or 0) <= 1]
    ahead = [row.length for row in rows if row.length > max(losing, default=0)]
    lost = f"loses at {', '.join(f'{length:,}' for length in losing)}"
    if not losing:
        return f"is ahead of dense at every length, from {ahead[0]:,}"
    return f"overtakes dense by {ahead[0]:,} tokens, and {lost}" if ahead else f"does not overtake dense: it {lost}"


def describe(rows: list[Timing]) -> str:
    parts = []
    for case in grouped(rows, *SETTING).values():
        timed = [row for row in case if row.ms]
        lines = [["", "length", "ms", "× dense", "TFLOP/s", "peak MB"]] + [
            [
                _name(r),
                f"{r.length:,}",
                *map(_number, (r.ms, r.against_dense, r.tflops, (r.peak_bytes or 0) / 1e6)),
            ]
            for r in timed
        ]
        parts += [f"\n{_title(case[0])}", *([table(lines)] if timed else [])]
        for failed in grouped((row for row in case if row.failure), "attention", "kernel", "failure").values():
            lengths = " and ".join(f"{row.length:,}" for row in failed)
            parts.append(f"{_name(failed[0])} at {lengths}: {failed[0].failure}")
        for series in grouped((row for row in timed if row.against_dense), "attention", "kernel").values():
            if series[0].attention != "dense":
                parts.append(f"{_name(series[0])} {crossover(series)}")
        for series in grouped((row for row in timed if row.kernels), "attention", "kernel").values():
            row = max(series, key=lambda row: row.length)
            shares = [
                [k["name"], f"{k['share']:.0%}", _number(k["ms"]), _number(k["tflops"])]
                for k in row.kernels
                if k["share"] >= 0.01
            ]
            parts.append(
                "\n" + table([[f"{_name(row)} at {row.length:,}, by kernel", "share", "ms", "TFLOP/s"], *shares])
            )
    return "\n".join(parts)


def draw(path: Path, rows: list[Timing], title: str) -> bool:
    """A panel for each setting that has several lengths. Returns whether there was any."""
    from matplotlib.ticker import LogLocator

    cases = [c for c in grouped((row for row in rows if row.ms), *SETTING).values() if len(grouped(c, "length")) > 1]
    if not cases:
        return False
    cases.sort(key=lambda case: ("op", "layer", "step").index(case[0].level))
    attentions = list(grouped(rows, "attention"))
    columns = min(len(cases), 4)
    with picture(path, rows=-(-len(cases) // columns), columns=columns, size=(4, 3)) as grid:
        for axes, case in zip(grid.flat, cases, strict=False):
            for (attention, kernel), series in grouped(
                sorted(case, key=lambda r: r.length), "attention", "kernel"
            ).items():
                style = dict(
                    color=f"C{attentions.index((attention,))}",
                    linestyle={OURS: "-", TUNED: "--"}.get(str(kernel), ":"),
                    marker=".",
                )
                axes.loglog(
                    *zip(*((row.length, row.ms) for row in series), strict=True), label=_name(series[0]), **style
                )
            lengths = sorted({row.length for row in case})
            axes.set_xticks(lengths, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in lengths])
            axes.set_xticks([], minor=True)
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axes.yaxis.set_major_formatter(short_number)
            axes.set_yticks([], minor=True)
            axes.set(xlabel="length (tokens)", ylabel="ms")
            axes.set_title(_title(case[0]), fontsize=9)
            axes.legend(fontsize=7)
        for axes in grid.flat[len(cases) :]:
            axes.set_axis_off()
        axes.figure.suptitle(title, fontsize=9, wrap=True)
    return True
