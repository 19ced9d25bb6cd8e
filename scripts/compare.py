"""Train variants of attention on the same tokens, evaluate them, and write one report. Run it again to continue.

python scripts/compare.py experiment=needle
python scripts/compare.py experiment=small attentions=[dense,window,nsa] seeds=[0,1,2] match_parameters=true
python scripts/compare.py variants.paper='attention=nsa attention.selector_loss=0' learning_rates=[1e-3,3e-3,1e-2]
python scripts/compare.py runs=runs/sweep
"""

import sys
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from hydra.core.hydra_config import HydraConfig

from skimlm.cli.command import run_command
from skimlm.comparison.command import run_comparison
from skimlm.training.launch import PATHS


def compare_command(settings: dict[str, Any]) -> None:
    run_comparison(settings, list(HydraConfig.get().overrides.task), HydraConfig.get().runtime.choices["experiment"])


def main() -> None:
    literal = *PATHS, "runs", "out", "baseline"
    run_command("compare", __doc__, compare_command, literal, any_attention=True, texts=["variants"])


if __name__ == "__main__":
    main()
