"""Continue a prompt, or a batch of them. The text streams to standard output.

python scripts/generate.py checkpoint=runs/mine prompt='def '
python scripts/generate.py checkpoint=runs/mine prompts='["def ","import "]' temperature=0
"""

import sys
import time
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import PositiveInt

from skimlm.errors import UserError
from skimlm.evaluation.loading import Loading
from skimlm.scripts.command import run_command
from skimlm.terminal import RowPrinter


class Request(Loading):
    prompt: str
    prompts: list[str]
    max_new_tokens: PositiveInt


def generate_command(settings: dict[str, Any]) -> None:
    request = Request(**{key: settings.pop(key) for key in Request.model_fields})
    if request.prompt and request.prompts:
        raise UserError("prompt and prompts are both set: use one of them")

    from skimlm.evaluation.subject import Subject
    from skimlm.model.generation import Sampling, stream
    from skimlm.model.ops.backend import describe_backend

    sampling, subject = Sampling(**settings), Subject.load(request)
    model, tokenizer = subject.model, subject.tokenizer
    prompts = [[tokenizer.separator_id, *tokenizer.encode(text)] for text in request.prompts or [request.prompt]]
    printer, started, count = RowPrinter(prompts, tokenizer.decode), time.perf_counter(), 0
    for tokens in stream(model, prompts, request.max_new_tokens, sampling, tokenizer.separator_id):
        printer.add(tokens)
        count += sum(token is not None for token in tokens)
    printer.finish()
    rate = count / (time.perf_counter() - started)
    print(
        f"{count:,} tokens at {rate:,.0f} a second; back end {describe_backend(model.backend, model.device)}",
        file=sys.stderr,
    )


def main() -> None:
    run_command("generate", __doc__, generate_command, ("checkpoint", "prompt"), any_attention=True)


if __name__ == "__main__":
    main()
