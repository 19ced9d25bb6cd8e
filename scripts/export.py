"""Write a model's safetensors, config and tokenizer, for transformers.

python scripts/export.py checkpoint=runs/mine out=exported
"""

import sys
import textwrap
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.runs.load_settings import LoadSettings
from skimlm.system.paths import check_destination, user_path


class Request(LoadSettings):
    out: str


def export_command(settings: dict[str, Any]) -> None:
    request = Request.model_validate({"device": "cpu"} | settings)
    out = user_path(request.out)
    check_destination(out, "out=")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty, and nothing is overwritten: choose another out=")

    from skimlm.hf.export import export
    from skimlm.hf.model_card import loading_code
    from skimlm.runs.loaded_model import LoadedModel

    loaded = LoadedModel.load(request)
    kind = export(loaded, out)
    print(f"Wrote a {kind} model to {out}. To load it:\n")
    print(textwrap.indent(loading_code(loaded, kind, str(out)), "  "))


def main() -> None:
    run_command("export", __doc__, export_command, ("checkpoint", "out"), any_attention=True)


if __name__ == "__main__":
    main()
