"""Time each attention as an op, a layer and a step, beside the fastest dense kernel. Results are checked first.

python scripts/benchmark.py
python scripts/benchmark.py attentions=[dense,nsa] levels=[op] shapes=[12/3/64] lengths=[4096,16384]
python scripts/benchmark.py suite=goals
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from hydra.core.hydra_config import HydraConfig

from skimlm.conf import attention_settings
from skimlm.errors import UserError
from skimlm.evaluation.benchmark.config import BenchmarkConfig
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
    from skimlm.evaluation.benchmark.runner import OURS, Runner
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
    for shape in config.tune:
        from skimlm.evaluation.benchmark.tuning import tune

        for line in tune(runner, shape):
            print(line, flush=True)

    rows: list[dict[str, Any]] = []
    with progress_bar("timing", sum(length for _, _, length, _ in runner.cases())) as bar:
        for case in runner.cases():
            rows += runner.measure(*case)
            report.add_speedups(rows)
            write_text(
                out / "results.json", json.dumps({**about, "settings": config.model_dump(), "rows": rows}, indent=1)
            )
            bar.update(case[2])
    print(report.describe(rows))
    if HydraConfig.get().runtime.choices["suite"] == "goals":
        print(f"\n{goals.judge(rows)}")
    print(f"\nWrote {out / 'results.json'}" + (" and time.png" if report.draw(out / "time.png", rows, title) else ""))
    if any(row["kernel"] == OURS and row.get("failure", "").startswith("WRONG") for row in rows):
        sys.exit("One of our results was wrong, and was not timed.")


def main() -> None:
    run_command("benchmark", __doc__, benchmark_command, ("out", "checkpoint"))


if __name__ == "__main__":
    main()
