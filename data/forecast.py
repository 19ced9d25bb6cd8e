"""How large a run's token stores will be, judged without reading their text."""

import math

from skimlm.data.config import DataConfig, Source
from skimlm.data.mixture import token_budgets
from skimlm.data.sources import builtin_prose
from skimlm.data.store import Location
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.terminal import size


def tokens_per_char(tokenizer: Tokenizer) -> float:
    """On English prose."""
    sample = builtin_prose()[:20_000]
    return len(tokenizer.encode(sample)) / len(sample)


def _stored_and_missing(source: Source, tokenizer: Tokenizer, budget: int | None) -> tuple[Location, int, int]:
    location = Location.of(source, tokenizer)
    progress = location.progress()
    if progress.covers(budget):
        return location, progress.tokens, 0
    expected = min(location.corpus.size * tokens_per_char(tokenizer), budget or math.inf)
    return location, progress.tokens, max(int(expected) - progress.tokens, 1)


def tokens_to_store(config: DataConfig, tokenizer: Tokenizer) -> int:
    return sum(_stored_and_missing(source, tokenizer, budget)[2] for source, budget in token_budgets(config))


def forecast_stores(config: DataConfig, tokenizer: Tokenizer) -> list[str]:
    """A line for each source."""
    lines = []
    for source, budget in token_budgets(config):
        try:
            location, stored, missing = _stored_and_missing(source, tokenizer, budget)
        except UserError as error:  # a run may be planned before its files are there
            lines.append(f"unknown, because {error}")
            continue
        total = f"{size((stored + missing) * location.dtype.itemsize)} for {stored + missing:,} tokens"
        if not missing:
            lines.append(f"{total}, already in {location.folder}")
        elif stored + missing == budget:
            lines.append(f"up to {total}, in {location.folder.parent}")
        else:
            lines.append(f"about {total}, in {location.folder.parent}; more if the files are compressed")
    return lines
