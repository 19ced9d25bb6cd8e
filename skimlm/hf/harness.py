"""Scoring a model with EleutherAI's lm-evaluation-harness."""

import copy
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers.processors import TemplateProcessing

from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.hf.export import as_transformers
from skimlm.hf.tokenizer import transformers_twin
from skimlm.runs.loaded_model import LoadedModel


class _CheckingLengths(HFLM):
    """lm-eval would stop at a bare assertion."""

    def _loglikelihood_tokens(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        self._check(max((len(answer) for _, _, answer in requests), default=0))
        return super()._loglikelihood_tokens(requests, *args, **kwargs)

    def generate_until(self, requests: list[Any], *args: Any, **kwargs: Any) -> Any:
        for _, options in (request.args for request in requests):
            self._check(1 + options.get("max_gen_toks", options.get("max_new_tokens", self.max_gen_toks)))
        return super().generate_until(requests, *args, **kwargs)

    def _check(self, tokens: int) -> None:
        if tokens > self.max_length:
            raise UserError(f"a task's answers do not fit in {self.max_length} tokens: raise max_length")


def _never_ending_a_text(tokenizer: Tokenizer) -> Any:
    """lm-eval takes whatever follows the question's tokens for the answer, so an appended EOS would be scored."""
    theirs = copy.deepcopy(transformers_twin(tokenizer))
    if hasattr(theirs, "backend_tokenizer"):
        start = [(f"start{place}", index) for place, index in enumerate(tokenizer.start_ids)]
        template = " ".join([*(name for name, _ in start), "$A"])
        theirs.backend_tokenizer.post_processor = TemplateProcessing(single=template, special_tokens=start)
    return theirs


def score(
    loaded: LoadedModel, tasks: list[str], include_path: str | None, batch_size: int, max_length: int, **options: Any
) -> dict[str, Any]:
    """`options` go to lm-eval's `simple_evaluate`."""
    manager = TaskManager(include_path=include_path)
    if unknown := set(tasks) - set(manager.all_tasks):
        raise UserError(f"lm-eval has no task {min(unknown)}: check its spelling, or set include_path")
    model = _CheckingLengths(
        as_transformers(loaded),
        backend="causal",
        tokenizer=_never_ending_a_text(loaded.tokenizer),
        batch_size=batch_size,
        max_length=max_length,
    )
    return simple_evaluate(model, tasks=tasks, task_manager=manager, **options)
