"""Time each attention as an op, a layer and a step, beside the fastest dense kernel. Results are checked first.

python scripts/benchmark.py
python scripts/benchmark.py attentions=[dense,nsa] levels=[op] shapes=[12/3/64] lengths=[4096,16384]
python scripts/benchmark.py suite=goals
"""

import json
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from skimlm.conf import attention_settings
from skimlm.errors import UserError
from skimlm.evaluation.benchmark.config import BenchmarkConfig, Sweep
from skimlm.paths import check_destination, unused, user_path, write_text
from skimlm.scripts.command import run_command
from skimlm.terminal import progress_bar


def benchmark_command(settings: dict[str, Any]) -> None:
    config = BenchmarkConfig(**settings)
    names = {"nsa", *(name for sweep in config.sweeps() for name in sweep.attentions)}
    attentions = {name: attention_settings(name, config.block_sizes) for name in names}
    out = user_path(config.out or unused(Path("benchmarks", time.strftime("%Y%m%d-%H%M%S"))))
    check_destination(out, "out=", ["results.json", "time.png"])

    from skimlm.evaluation.benchmark import goals, report
    from skimlm.evaluation.benchmark.runner import OURS, TUNED, Runner
    from skimlm.hardware import provenance
    from skimlm.model.ops.backend import describe_backend

    runner = Runner(config, attentions)
    if config.tune and runner.backend != "fused":
        raise UserError("only the Triton kernels can be tuned, and they need a GPU: set tune=[]")
    about = provenance(runner.device) | {
        "dtype": str(runner.dtype),
        "backend": describe_backend(config.backend, runner.device),
    }
    title = f"{about['hardware']}, {about['dtype']}, torch {about['torch']}"
    print(f"{title}; back end {about['backend']}", flush=True)
    rows: list[dict[str, Any]] = []
    tuning: list[str] = []

    def save() -> None:
        found = {**about, "settings": config.model_dump(), "rows": rows, "tuning": tuning}
        write_text(out / "results.json", json.dumps(found, indent=1))

    def measure(cases: list[tuple[Sweep, str, int, str]], kernel: str) -> None:
        with progress_bar("timing", sum(length for _, _, length, _ in cases)) as bar:
            for sweep, shape, length, attention in cases:
                for row in runner.measure(sweep, shape, length, attention, kernel):
                    rows.append(row)
                    report.add_speedups(rows)
                    save()
                bar.update(length)

    with runner.default_tiles() if config.tune else nullcontext():
        measure(runner.cases(), OURS)
    if config.tune and not runner.is_out_of_time():
        from skimlm.evaluation.benchmark.tuning import tune

        for line in tune(runner):
            print(line, flush=True)
            tuning.append(line)
            save()
        failed = {(r["shape"], r["length"], r["attention"]) for r in rows if r["kernel"] == OURS and "failure" in r}
        tuned = [case for case in runner.cases() if case[1] in config.tune and case[3] != "dense"]
        measure([case for case in tuned if case[1:] not in failed], TUNED)
    elif config.tune:
        print("Nothing was tuned, as max_minutes had passed.")
    print(report.describe(rows))
    if config.goals:
        print(f"\n{goals.judge(rows, config.goals, config)}")
    print(f"\nWrote {out / 'results.json'}" + (" and time.png" if report.draw(out / "time.png", rows, title) else ""))
    if any(row.get("our_fault") for row in rows):
        sys.exit("One of our results was wrong or failed, and was not timed.")


def main() -> None:
    run_command("benchmark", __doc__, benchmark_command, ("out", "checkpoint"))


if __name__ == "__main__":
    main()
