"""Continue a prompt, or a batch of them. The text streams to standard output.

python scripts/generate.py checkpoint=runs/mine prompt='def '
python scripts/generate.py checkpoint=runs/mine prompts='["def ","import "]' temperature=0
"""

import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import yaml
from pydantic import PositiveInt, field_validator

from skimlm.cli.command import run_command
from skimlm.errors import UserError
from skimlm.runs.load_settings import LoadSettings
from skimlm.settings import Switch
from skimlm.system.terminal import RowPrinter


class Request(LoadSettings):
    prompt: str
    prompts: list[str]
    chat: bool
    max_new_tokens: PositiveInt
    batch_tokens: PositiveInt
    compile: Switch

    @field_validator("prompt", mode="before")
    @classmethod
    def _read_text(cls, typed: str) -> str:
        return _as_utf8(typed)

    @field_validator("prompts", mode="before")
    @classmethod
    def _read_list(cls, typed: str) -> Any:
        try:
            items = yaml.load(_as_utf8(typed), yaml.BaseLoader)  # it leaves every item as text
            # JSON writes an emoji as two escapes, which YAML does not join.
            return json.loads(json.dumps(items))
        except yaml.YAMLError:
            raise UserError('prompts cannot be read: write a list, as in prompts=\'["def ","class "]\'') from None

    @field_validator("prompts")
    @classmethod
    def _whole_characters(cls, prompts: list[str]) -> list[str]:
        if re.search("[\ud800-\udfff]", "".join(prompts)):
            raise UserError("prompts escapes half of a character: mend or remove it")
        return prompts


def _as_utf8(argument: str) -> str:
    """In an ASCII locale, Python leaves an argument's other bytes undecoded."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise UserError("the prompt is not UTF-8 text: type it again, or use a UTF-8 locale") from None


def batches(prompts: list[list[int]], new_tokens: int, most_tokens: int) -> Iterator[list[list[int]]]:
    """In order. A batch's rows are all as long as its longest."""
    batch: list[list[int]] = []
    for prompt in prompts:
        if batch and (len(batch) + 1) * (max(map(len, [*batch, prompt])) + new_tokens) > most_tokens:
            yield batch
            batch = []
        batch.append(prompt)
    yield batch


def generate_command(settings: dict[str, Any]) -> None:
    request = Request(**{key: settings.pop(key) for key in Request.model_fields})
    if request.prompt and request.prompts:
        raise UserError("prompt and prompts are both set: use one of them")

    from skimlm.model.generation import Sampling, compiles, stream
    from skimlm.model.ops.backend import describe_backend
    from skimlm.model.stepping import WARM_STEPS
    from skimlm.runs.loaded_model import LoadedModel

    sampling = Sampling(**settings)
    loaded = LoadedModel.load(request)
    model = loaded.model
    tokenizer = loaded.tokenizer
    prompts = [
        tokenizer.chat.prompt([{"role": "user", "content": text}]) if request.chat else tokenizer.prompt(text)
        for text in request.prompts or [request.prompt]
    ]
    count = 0
    seconds = 0.0
    batched = list(batches(prompts, request.max_new_tokens, request.batch_tokens))
    compiled = compiles(request.compile, model, len(batched) * request.max_new_tokens)
    for index, batch in enumerate(batched):
        shown = [[] if request.chat else prompt for prompt in batch]
        printer = RowPrinter(shown, tokenizer.decode, follows=index > 0)
        previous = 0.0
        reseeded = sampling.model_copy(update={"seed": sampling.seed + index})  # or equal prompts would repeat
        steps = stream(model, batch, request.max_new_tokens, reseeded, tokenizer.stop_ids, compiled)
        for step, tokens in enumerate(steps):
            printer.add(tokens)
            now = time.perf_counter()
            if step > WARM_STEPS:  # the first tokens wait for the prefill and the compiler
                count = count + sum(token is not None for token in tokens)
                seconds = seconds + now - previous
            previous = now
        printer.finish()
    rate = f"decoded {count / seconds:,.1f} tokens a second; " if count else ""
    backend = describe_backend(model.backend, model.device) + (", compiled" if compiled else "")
    print(f"{rate}back end {backend}", file=sys.stderr)


def main() -> None:
    run_command(
        "generate",
        __doc__,
        generate_command,
        ["checkpoint"],
        any_attention=True,
        texts=["prompt", "prompts"],
        only_prints=True,
    )


if __name__ == "__main__":
    main()
