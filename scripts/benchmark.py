"""Time each attention as an op, a layer and a step, beside the fastest dense kernel. Results are checked first.

python scripts/benchmark.py
python scripts/benchmark.py attentions=[dense,nsa] levels=[op] shapes=[12/3/64] lengths=[4096,16384]
python scripts/benchmark.py suite=goals
"""

import sys
import time
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from skimlm.benchmark.config import BenchmarkConfig
from skimlm.cli.command import run_command
from skimlm.conf import attention_settings
from skimlm.system.paths import check_destination, unused, user_path


def benchmark_command(settings: dict[str, Any]) -> None:
    config = BenchmarkConfig(**settings)
    names = {"nsa", *(name for sweep in config.sweeps() for name in sweep.attentions)}
    attentions = {name: attention_settings(name, config.block_sizes) for name in names}
    out = user_path(config.out or unused(Path("benchmarks", time.strftime("%Y%m%d-%H%M%S"))))
    check_destination(out, "out=", ["results.json", "time.png"])

    from skimlm.benchmark.run import run_benchmark

    if any(row.our_fault for row in run_benchmark(config, attentions, out)):
        sys.exit("One of our results was wrong or failed, and was not timed.")


def main() -> None:
    run_command("benchmark", __doc__, benchmark_command, ("out", "checkpoint"))


if __name__ == "__main__":
    main()
