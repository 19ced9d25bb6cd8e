"""A benchmark from start to finish: time, tune, time again, report. Each finding is saved as it comes."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from skimlm.benchmark import goals, report
from skimlm.benchmark.config import BenchmarkConfig
from skimlm.benchmark.rows import OURS, TUNED, Timing
from skimlm.benchmark.runner import Case, Runner
from skimlm.errors import UserError
from skimlm.model.ops.backend import describe_backend
from skimlm.system.hardware import provenance
from skimlm.system.paths import write_text
from skimlm.system.terminal import progress_bar


def run_benchmark(config: BenchmarkConfig, attentions: dict[str, dict[str, Any]], out: Path) -> list[Timing]:
    runner = Runner(config, attentions)
    if config.tune and runner.backend != "fused":
        raise UserError("only the Triton kernels can be tuned, and they need a GPU: set tune=[]")
    about = provenance(runner.device)
    about |= {"dtype": str(runner.dtype), "backend": describe_backend(config.backend, runner.device)}
    title = f"{about['hardware']}, {about['dtype']}, torch {about['torch']}"
    print(f"{title}; back end {about['backend']}", flush=True)
    rows: list[Timing] = []
    tuning: list[str] = []

    def save() -> None:
        found = {**about, "settings": config.model_dump(), "rows": [row.plain() for row in rows], "tuning": tuning}
        write_text(out / "results.json", json.dumps(found, indent=1))

    def measure(cases: list[Case], kernel: str) -> list[Case]:
        """Returns those of which all our rows were timed."""
        timed = []
        with progress_bar("timing", sum(case.length for case in cases)) as bar:
            for case in cases:
                first = len(rows)
                for row in runner.measure(case, kernel):
                    rows.append(row)
                    report.add_speedups(rows)
                    save()
                if all(row.ms for row in rows[first:] if row.kernel == kernel):
                    timed.append(case)
                bar.update(case.length)
        return timed

    with runner.default_tiles() if config.tune else nullcontext():
        timed = measure(runner.cases(), OURS)
    if config.tune and runner.is_out_of_time():
        print("Nothing was tuned, as max_minutes had passed.")
    elif config.tune:
        from skimlm.benchmark.tuning import tune

        for line in tune(runner):
            print(line, flush=True)
            tuning.append(line)
            save()
        measure([case for case in timed if case.shape in config.tune and case.attention != "dense"], TUNED)

    print(report.describe(rows))
    if config.goals:
        print(f"\n{goals.judge(rows, config.goals, config)}")
    print(f"\nWrote {out / 'results.json'}" + (" and time.png" if report.draw(out / "time.png", rows, title) else ""))
    return rows
