"""A model's loss on a text: by position, and on what could be copied from far back, at several lengths.

python scripts/score.py checkpoint=runs/mine
python scripts/score.py checkpoint=runs/mine text=austen.txt lengths=[512,1024,4096]
"""

import sys
from pathlib import Path
from typing import Annotated, Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import Field, PositiveInt

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.runs.load_settings import LoadSettings
from skimlm.system.paths import check_destination, user_path


class Request(LoadSettings):
    text: str | None
    lengths: Annotated[list[Annotated[int, Field(ge=8)]], Field(min_length=1)] | None
    far_distance: PositiveInt | None
    max_chars: PositiveInt
    batch_tokens: PositiveInt
    out: str | None


def score_command(settings: dict[str, Any]) -> None:
    request = Request(**settings)

    from skimlm.data.sources import read_text
    from skimlm.evaluation.context import score_text, usual_distance
    from skimlm.evaluation.context_report import OUTPUTS, publish
    from skimlm.runs.loaded_model import LoadedModel

    text = read_text(request.text, "text", request.max_chars + 1) if request.text else None
    loaded = LoadedModel.load(request)
    if text is None and not (loaded.folder and loaded.folder.validation_file.exists()):
        raise UserError("this model comes without held-out text: name some with text=FILE")
    whole = loaded.folder.read_validation() if loaded.folder and text is None else text or ""
    text = whole[: request.max_chars]
    trained = loaded.config["data"]["seq_len"] if loaded.config else min(loaded.training_length, 2048)
    lengths = sorted(set(request.lengths or [max(trained // 2, 8), max(trained, 8)]))
    loaded.model.check_length(lengths[-1])
    if (count := len(loaded.tokenizer.encode(text))) <= lengths[-1]:
        raise UserError(
            f"the text has {count:,} tokens, too few for a length of {lengths[-1]:,}: "
            "lower the lengths, or give more with text= and max_chars="
        )
    name = request.variant_name(loaded.folder is not None, request.text and Path(request.text).name)
    out = user_path(request.out) if request.out else (loaded.folder.path if loaded.folder else Path("runs")) / "score"
    out /= "" if request.out else name
    ours = (out / "score.csv").is_file() and (out / "score.csv").read_bytes().startswith(b"length,loss,bits per")
    check_destination(out, "out=", () if ours else OUTPUTS)

    cut = f", its first max_chars={request.max_chars} characters" if len(whole) > len(text) else ""
    print(f"{loaded.title}, on {count:,} tokens of {request.text or 'held-out text'}{cut}\n", flush=True)
    scores = {
        length: score_text(
            loaded.model,
            loaded.tokenizer,
            text,
            length,
            request.far_distance or usual_distance(length),
            request.batch_tokens,
        )
        for length in lengths
    }
    print(publish(scores, loaded.training_length, loaded.title, out))


def main() -> None:
    run_command("score", __doc__, score_command, ("checkpoint", "text", "out"), any_attention=True)


if __name__ == "__main__":
    main()
