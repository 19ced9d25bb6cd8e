"""Build the token store ahead of training, with the same settings. It needs no GPU, and continues if interrupted.

python scripts/prepare.py experiment=small
python scripts/prepare.py data=hub data.path=HuggingFaceFW/fineweb-edu data.name=sample-10BT data.max_tokens=1e9
"""

import sys
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.training.config import RunConfig
from skimlm.training.launch import PATHS, Launch


def prepare_command(settings: dict[str, Any]) -> None:
    if settings["init_from"] or settings["resume"]:
        raise UserError("prepare reads no model: name its tokenizer with data.tokenizer= instead")
    launch = Launch.take_from(settings)
    data = RunConfig.parse(settings).data

    from skimlm.data.forecast import forecast_stores
    from skimlm.data.mixture import Mixture
    from skimlm.data.store import plan_stores
    from skimlm.runs.tokenizers import load_tokenizer

    tokenizer = load_tokenizer(data.tokenizer, launch.trust_code)
    if launch.dry_run:
        print(*forecast_stores(data, lambda: plan_stores(data, tokenizer)), sep="\n")
        return
    mixture = Mixture(data, tokenizer)
    for line, store in zip(mixture.describe(), mixture.stores, strict=True):
        print(f"{line}\nstored in {store.folder}")


def main() -> None:
    run_command("prepare", __doc__, prepare_command, PATHS)


if __name__ == "__main__":
    main()
