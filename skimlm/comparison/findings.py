"""What a comparison shows, as tables and sentences."""

from collections.abc import Iterator
from statistics import fmean

from skimlm.comparison.runs import Entry, Run
from skimlm.runs.folder import Row

FACTS = "hardware", "devices", "commit", "skimlm", "python", "torch", "triton", "lightning", "transformers", "datasets"


def far_accuracy(run: Run) -> float | None:
    """Over the cells within the training length that are not at the question itself. All runs share these."""
    far = [cell.accuracy for cell in run.cells if not cell.past_training_length and cell.depth <= 0.5]
    return fmean(far) if far else None


def summary(entries: list[Entry]) -> list[Row]:
    rows = []
    for entry in entries:
        losses = entry.values("validation loss")
        needles = [x for run in entry.runs if (x := far_accuracy(run)) is not None]
        known = {figure: entry.values(figure) for figure in entry.runs[0].figures}
        means = {figure: None if None in values else fmean(values) for figure, values in known.items()}
        rows.append({
            "attention": entry.name,
            "seeds": len(entry.runs),
            "validation loss": means.pop("validation loss"),
            "spread": max(losses) - min(losses) if len(losses) > 1 else None,
            "needles": fmean(needles) if needles else None,
            "needle spread": max(needles) - min(needles) if len(needles) > 1 else None,
            **means,
        })  # fmt: skip
    return rows


def verdicts(entries: list[Entry]) -> Iterator[str]:
    base, *others = entries
    rows = summary(entries)
    control_ties = False
    for entry, row in zip(others, rows[1:], strict=True):
        # Losses per token do not compare across tokenizers.
        same_tokens = len({x.runs[0].config["data"]["tokenizer"] for x in (base, entry)}) == 1
        figure = "validation loss" if same_tokens else "bits per byte"
        ours = entry.values(figure)
        theirs = base.values(figure)
        gap = fmean(ours) - fmean(theirs)
        spread = max(max(x) - min(x) for x in (ours, theirs))
        control_ties |= (base.name, entry.name) == ("dense", "window") and gap <= spread
        if min(len({run.config["seed"] for run in x.runs}) for x in (base, entry)) < 2:
            meaning = "One seed cannot tell that from chance"
        else:
            meaning = f"That lies {'within' if abs(gap) <= spread else 'outside'} the spread over seeds, {spread:.4f}"
        training, decoding = (row[key] / rows[0][key] for key in ("training tokens/s", "decoding tokens/s"))
        yield (
            f"{entry.name}: {figure} {abs(gap):.4f} ({abs(gap) / fmean(theirs):.1%}) {'above' if gap > 0 else 'below'} "
            f"{base.name}'s. {meaning}. It trains at {training:.2f}× and decodes at {decoding:.2f}× the speed."
        )
    if control_ties:
        yield (
            "Inconclusive: the window does as well as dense attention, so these losses cannot show what a sparse "
            "attention misses of the far context. Train a larger model, for longer, or on longer documents."
        )


def inequalities(entries: list[Entry]) -> Iterator[str]:
    """Anything besides the attention that differs between the runs."""

    def facts(entry: Entry, run: Run) -> Row:
        shared = {key: value for key, value in run.settings.items() if not key.startswith("attention.")}
        about = {key: run.about.get(key) for key in FACTS} | {"the tokens": run.about["data_fingerprint"][:8]}
        return shared | about | {"the seeds": sorted(one.config["seed"] for one in entry.runs)}

    known = [(entry.name, facts(entry, run)) for entry in entries for run in entry.runs]
    for key in known[0][1]:
        if len({str(found.get(key)) for _, found in known}) > 1:
            yield f"{key}: " + ", ".join(dict.fromkeys(f"{name} has {found.get(key)}" for name, found in known))
    counts = {entry.name: entry.values("parameters")[0] for entry in entries}
    if max(counts.values()) > 1.02 * min(counts.values()):
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        yield f"parameters: {listed}. match_parameters=true evens them out"


def every_run(entries: list[Entry], best: list[Entry]) -> list[Row]:
    """With the settings that a sweep varied."""
    settings = [entry.runs[0].settings for entry in entries]
    keys = dict.fromkeys(key for one in settings for key in one if key != "attention._target_")
    of_attention = lambda key, name: [s.get(key) for s, e in zip(settings, entries, strict=True) if e.name == name]  # noqa: E731
    swept = [key for key in keys if any(len(set(map(str, of_attention(key, entry.name)))) > 1 for entry in best)]
    return [
        {"folder": str(run.folder.path), "attention": entry.name, "seed": run.config["seed"], "shown": entry in best}
        | {key: run.settings.get(key) for key in swept}
        | {key: run.figures[key] for key in ("validation loss", "bits per byte")}
        | {key: run.about.get(key) for key in FACTS}
        for entry in entries
        for run in entry.runs
    ]


def shown(value: object) -> str:
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}"
