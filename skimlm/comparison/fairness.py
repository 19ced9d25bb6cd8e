"""What would keep a difference between two variants from being the attention's."""

from collections.abc import Iterator

from skimlm.comparison.runs import Entry, Run, differing
from skimlm.model.attention.dense import Dense
from skimlm.model.decoder import Decoder
from skimlm.model.flops import work_against_dense
from skimlm.runs.folder import Row

FACTS = "hardware", "devices", "commit", "skimlm", "python", "torch", "triton", "lightning", "transformers", "datasets"
# The peak rate is left out, as each variant should have its own best.
TRAINING = "data.", "optimizer.", "trainer.max_steps", "init_from"
PARAMETER_TOLERANCE = 1.02


def unequal_training(*entries: Entry) -> list[str]:
    """The settings in which these read other tokens, or learned from them in other ways."""
    keys = differing([run.settings for entry in entries for run in entry.runs])
    return [key for key in keys if key.startswith(TRAINING) and key != "optimizer.lr"]


def why_not_sparse(model: Decoder, length: int) -> str | None:
    """None for a model that saves work, and for one that is meant to be dense."""
    sparse = [attention for attention in model.attentions() if not isinstance(attention, Dense)]
    if not sparse or (work := work_against_dense(model, length)) < 1:
        return None
    reads_all = any(x.budget and x.budget.blocks * x.budget.block_size >= length for x in sparse)
    return (
        f"is not sparse at {length:,} tokens: it {'reads every block, and ' * reads_all}does {work:.2f} of dense "
        "attention's work. Raise data.seq_len, or lower its sizes."
    )


def inequalities(entries: list[Entry]) -> Iterator[str]:
    """Anything besides the attention that differs between the runs."""

    def facts(entry: Entry, run: Run) -> Row:
        shared = {key: value for key, value in run.settings.items() if not key.startswith("attention.")}
        about = {key: run.about.get(key) for key in FACTS}
        about["hardware"] = str(about["hardware"]).partition(",")[0]  # no figure depends on a run's share of the cores
        return shared | about | {"the seeds": sorted(one.seed for one in entry.runs)}

    known = [(entry.name, facts(entry, run)) for entry in entries for run in entry.runs]
    for key in differing([found for _, found in known]):
        yield f"{key}: {listed([(name, found.get(key)) for name, found in known])}"
    counts = [(entry.name, entry.runs[0].about["parameters"]) for entry in entries]
    if max(count for _, count in counts) > PARAMETER_TOLERANCE * min(count for _, count in counts):
        yield f"parameters: {listed([(name, f'{x:,}') for name, x in counts])}. match_parameters=true evens them out"


def listed(values: list[tuple[str, object]]) -> str:
    """Each value, with the names that have it."""
    names: dict[str, dict[str, None]] = {}
    for name, value in values:
        names.setdefault(str(value), {})[name] = None
    return "; ".join(f"{value} for {', '.join(having)}" for value, having in names.items())
