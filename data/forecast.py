"""How large a run's token stores will be, judged without reading their text."""

import math
from collections.abc import Callable

from skimlm.data.config import DataConfig
from skimlm.data.sources import builtin_prose
from skimlm.data.store import StorePlan
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.system.terminal import size


def tokens_per_char(tokenizer: Tokenizer) -> float:
    """On English prose."""
    sample = builtin_prose()[:20_000]
    return len(tokenizer.encode(sample)) / len(sample)


def _stored_and_missing(plan: StorePlan, budget: int | None) -> tuple[int, int]:
    progress = plan.progress()
    if progress.covers(budget):
        return progress.tokens, 0
    expected = min(plan.corpus.size * tokens_per_char(plan.tokenizer), budget or math.inf)
    return progress.tokens, max(int(expected) - progress.tokens, 1)


def tokens_to_store(config: DataConfig, plans: list[StorePlan]) -> int:
    return sum(missing for _, missing in map(_stored_and_missing, plans, config.token_budgets(config.max_tokens)))


def forecast_stores(config: DataConfig, plan_stores: Callable[[], list[StorePlan]]) -> list[str]:
    """A line for each source."""
    try:
        plans = plan_stores()
    except UserError as error:  # a run may be planned before its files are there
        return [f"unknown, because {error}"]
    lines = []
    for plan, budget in zip(plans, config.token_budgets(config.max_tokens), strict=True):
        stored, missing = _stored_and_missing(plan, budget)
        total = f"{size((stored + missing) * plan.dtype.itemsize)} for {stored + missing:,} tokens"
        if not missing:
            lines.append(f"{total}, already in {plan.folder}")
        elif stored + missing == budget:
            lines.append(f"up to {total}, in {plan.folder.parent}")
        else:
            lines.append(f"about {total}, in {plan.folder.parent}; more if the files are compressed")
    return lines
