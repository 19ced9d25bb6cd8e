"""Score a model with EleutherAI's lm-evaluation-harness. It needs `pip install ".[harness]"`.

python scripts/harness.py checkpoint=runs/mine tasks=[hellaswag]
"""

import json
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

if not __package__:  # run from a checkout that is not installed
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import Field, NonNegativeInt, PositiveInt

from skimlm.errors import UserError
from skimlm.evaluation.loading import Loading
from skimlm.paths import check_destination, unused, user_path, write_text
from skimlm.scripts.command import run_command


class Request(Loading):
    tasks: Annotated[list[str], Field(min_length=1)]
    include_path: str | None
    num_fewshot: NonNegativeInt | None
    limit: PositiveInt | None
    batch_size: PositiveInt
    max_length: PositiveInt | None
    out: str | None


def harness_command(settings: dict[str, Any]) -> None:
    request = Request(**settings)
    if not find_spec("lm_eval"):
        raise UserError('lm-eval is not installed: run pip install ".[harness]" in the checkout')
    if request.out and user_path(request.out).exists():
        raise UserError(f"{request.out} exists, and nothing is overwritten: name a new JSON file with out=")

    from skimlm.evaluation.subject import Subject

    subject = Subject.load(request)  # before lm-eval, which is slow to load
    home = subject.folder.path if subject.folder else Path("runs")
    out = user_path(request.out or unused(home / "harness" / "-".join(request.tasks)[:100]) / "results.json")
    check_destination(out.parent, "out=")

    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager
    from lm_eval.utils import make_table

    from skimlm.export import as_transformers, prompting_tokenizer

    manager = TaskManager(include_path=request.include_path and str(user_path(request.include_path)))
    if unknown := set(request.tasks) - set(manager.all_tasks):
        raise UserError(f"lm-eval has no task {min(unknown)}: check its spelling, or set include_path")
    limits = dict(batch_size=request.batch_size, max_length=request.max_length or subject.training_length)
    model = HFLM(as_transformers(subject), backend="causal", tokenizer=prompting_tokenizer(subject.tokenizer), **limits)
    try:
        results = simple_evaluate(
            model, tasks=request.tasks, num_fewshot=request.num_fewshot, limit=request.limit, task_manager=manager
        )
    except AssertionError as error:  # lm-eval checks lengths with assertions, some of which have no message
        if not any(name in traceback.format_tb(error.__traceback__)[-1] for name in ("max_length", "max_ctx_len")):
            raise
        raise UserError(f"a task's answers do not fit in {model.max_length} tokens: raise max_length") from None
    write_text(out, json.dumps(results, indent=1, default=str))
    print(f"{make_table(results)}\nWrote {out}")


def main() -> None:
    run_command("harness", __doc__, harness_command, ("checkpoint", "include_path", "out"), any_attention=True)


if __name__ == "__main__":
    main()
