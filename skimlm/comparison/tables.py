"""The tables of a comparison. Each has rows of numbers for CSV, and may have a shorter form for print."""

from dataclasses import dataclass
from statistics import median

from skimlm.comparison.fairness import FACTS, listed
from skimlm.comparison.findings import FAR, LOSS, REST, Comparison, paired
from skimlm.comparison.runs import Entry, Run, differing
from skimlm.comparison.statistics import Estimate
from skimlm.comparison.timing import DECODE_STEPS, DECODING, TRAINING
from skimlm.runs.folder import Row
from skimlm.system.terminal import counted, shown
from skimlm.training.config import RunConfig


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    title: str
    note: str = ""
    for_print: list[Row] | None = None
    prose: bool = False  # its last column is text that may wrap

    def cells(self) -> list[list[str]]:
        """The header, then the rows."""
        rows = self.for_print or self.rows
        keys = list(dict.fromkeys(key for row in rows for key in row))
        return [keys, *([shown(row.get(key)) for key in keys] for row in rows)]


def all_tables(comparison: Comparison) -> dict[str, Table]:
    """By the names of their files. Those that would be empty are left out."""
    rates = "Each rate was tried on one seed, which the other tables leave out."
    tables = {
        "summary": _summary(comparison),
        "differences": _differences(comparison),
        "far_context": _far_context(comparison),
        "speed": _speed(comparison),
        "rates": Table(comparison.search.rows(), "Learning rates", rates),
        "methods": _methods(comparison),
        "runs": Table(_every_run(comparison.entries), "Runs"),
        **_long_tables(comparison.entries),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _columns(name: str, estimate: Estimate | None, ends: tuple[str, str] = ("low", "high")) -> Row:
    return dict(zip([name, *(f"{name} {end}" for end in ends)], estimate or [None] * 3, strict=True))


def _text(estimate: Estimate | None, form: str) -> str:
    return estimate.text(form) if estimate else ""


def _median_speed(entry: Entry, timed: str) -> float | None:
    return median(entry.speeds[timed]) if timed in entry.speeds else None


def _summary(comparison: Comparison) -> Table:
    def spread(entry: Entry, figure: str) -> float | None:
        values = entry.by_seed(figure).values()
        return max(values) - min(values) if len(values) > 1 else None

    rows = [
        {
            "attention": entry.name,
            "seeds": len(entry.runs),
            LOSS: entry.mean(LOSS),
            "spread": spread(entry, LOSS),
            "needles": entry.mean("needles"),
            "needle spread": spread(entry, "needles"),
            "bits per byte": entry.mean("bits per byte"),
            "parameters": entry.mean("parameters"),
            TRAINING: _median_speed(entry, TRAINING),
            "peak MB": entry.mean("peak MB"),
            DECODING: _median_speed(entry, DECODING),
            "cache kB": entry.facts["cache kB"],
        }
        for entry in comparison.entries
    ]
    note = (
        "Figures are means over seeds, and a spread is the highest minus the lowest. Needles: exact match over the "
        "cells at depth 0.5 or less within the training length. Peak memory: of tensors on a GPU, and of the whole "
        "process on a CPU. Cache: of one row of the training length."
    )
    return Table(rows, "Summary", note)


def _differences(comparison: Comparison) -> Table:
    rows = []
    for_print = []
    for entry in comparison.entries[1:]:
        figures = {
            x: count for x in (LOSS, FAR, REST, "needles") if (count := len(paired(x, entry, comparison.base)[0]))
        }
        rows += [
            {"attention": entry.name, "baseline": comparison.base.name, "measure": figure, "seeds": count}
            | _columns("difference", comparison.difference(entry, figure))
            | _columns("relative", comparison.relative(entry, figure))
            for figure, count in figures.items()
        ]
        if figures:
            for_print.append(
                {"attention": entry.name, "seeds": figures[LOSS]}
                | {figure: _text(comparison.relative(entry, figure), "+.1%") for figure in (LOSS, FAR)}
                | {"needles": _text(comparison.difference(entry, "needles"), "+.2f")}
            )
    note = (
        "Runs of one seed read the same batches, and start alike in the weights that they share, so each difference "
        "is taken within a seed. In brackets is the 95% interval of its mean, by Student's t. It covers the chance "
        "that the seed decides. It does not cover other validation text, needle prompts, learning rates or sizes, "
        "and it is not widened for the number of variants."
    )
    return Table(rows, f"Differences from {comparison.base.name}", note, for_print)


def _far_context(comparison: Comparison) -> Table:
    rows = []
    for_print = []
    for entry in comparison.entries:
        losses = {"attention": entry.name} | {figure: entry.mean(figure) for figure in (FAR, REST)}
        far, overall = (comparison.gain_kept(entry, figure) for figure in (FAR, LOSS))
        rows.append(losses | _columns("gain kept on far repeats", far) | _columns("gain kept overall", overall))
        if entry in (comparison.base, comparison.control):  # their shares are 1 and 0 by definition
            far, overall = (x and Estimate(abs(x.value)) for x in (far, overall))
        for_print.append(
            losses | {"gain kept on far repeats": _text(far, ".0%"), "gain kept overall": _text(overall, ".0%")}
        )
    score = comparison.base.runs[0].score
    assert score
    note = (
        f"A far repeat is the last of {score.run} tokens in a row that occurred earlier in the sequence, but not "
        f"within {score.distance:,} tokens. Such tokens are {score.far_targets / sum(score.targets):.1%} of the "
        "held-out text. The gain is how far dense attention's loss lies below the window's, and a variant keeps 100% "
        "of it if it equals dense attention. The share is blank if there is no control or no gain. Its 95% interval "
        "is Fieller's, and is left out if the gain could be chance."
    )
    return Table(rows, "What the far context is worth", note, for_print)


def _speed(comparison: Comparison) -> Table:
    rows = []
    for_print = []
    for entry in comparison.entries:
        rows.append(row := {"attention": entry.name, "work against dense": entry.facts["work"]})
        for_print.append(printed := dict(row))
        for name, timed in (("training", TRAINING), ("decoding", DECODING)):
            ratio = comparison.speed(entry, timed)
            row |= {timed: _median_speed(entry, timed)} | _columns(f"{name} ratio", ratio, ("lowest", "highest"))
            printed |= {timed: row[timed], f"{name} ratio": "1" if entry is comparison.base else _text(ratio, ".2f")}
    note = (
        f"The variants took turns in one process, for {len(comparison.base.speeds[DECODING])} rounds, on one device "
        f"({comparison.timed_on}). A ratio is to {comparison.base.name}'s speed in the same round: the median, and in "
        "brackets the lowest and highest. Training is a whole step with its update. Decoding is of one row, over the "
        f"last {DECODE_STEPS} tokens of the training length. Work counts query-key pairs."
    )
    return Table(rows, "Speed", note, for_print)


def _method(entry: Entry, comparison: Comparison) -> Row:
    run = entry.runs[0]
    config = RunConfig.parse(run.config)
    data = config.data
    model = config.model
    optimizer = config.optimizer
    searched = comparison.search.jobs.get(entry.name)
    corpus = run.about.get("corpus_tokens")
    sizes = {key: x for key, x in run.settings.items() if key.startswith("attention.") and key != "attention._target_"}
    return {
        "attention": entry.name,
        "kind": entry.kind,
        "data": "; ".join(" ".join(filter(None, [source.title, source.name])) for source in data.sources()),
        "tokenizer": data.tokenizer,
        "training tokens": config.run_tokens,
        "passes over the text": corpus and config.run_tokens / corpus,
        "batches": f"{counted(config.trainer.max_steps, 'step')} of {data.batch_size:,} × {data.seq_len:,} tokens",
        "share of needle lessons": data.needles.fraction,
        "validation tokens": round(sum(run.loss_by_position[0])),
        "seeds": ", ".join(str(one.seed) for one in entry.runs),
        "starting weights": config.init_from or "random",
        "optimizer": f"{optimizer.name}, {optimizer.schedule} schedule, weight decay {optimizer.weight_decay:g}",
        "learning rate": optimizer.lr,
        "rates tried": f"{', '.join(map(shown, searched))} on seed {comparison.search.seed}"
        if searched
        else "no other",
        "shape": f"{counted(model.layers, 'layer')} of width {model.dim}; {model.heads} heads and "
        f"{model.kv_heads} KV heads of size {model.head_dim}",
        "MLP width": model.mlp_dim,
        "parameters without embeddings": entry.facts["parameters without embeddings"],
        "work against dense": entry.facts["work"],
        "trained on": f"{run.about['devices']} × {run.about['hardware']}",
        "software": f"skimlm {run.about['skimlm']}, torch {run.about['torch']}",
        **{key: ", ".join(map(_item, x)) if isinstance(x, list) else x for key, x in sizes.items()},
    }


def _item(value: object) -> str:
    """Of a setting's list. In a pattern of layers, it is another attention, or None for the variant's own."""
    if not isinstance(value, dict):
        return "same" if value is None else str(value)
    settings = [f"{key}={x}" for key, x in value.items() if key != "_target_"]
    return value["_target_"].rpartition(".")[2].lower() + f" ({' '.join(settings)})" * bool(settings)


def _methods(comparison: Comparison) -> Table:
    rows = [_method(entry, comparison) for entry in comparison.entries]
    for_print = []
    for key in list(dict.fromkeys(key for row in rows for key in row))[1:]:
        known = [(row["attention"], row[key]) for row in rows if row.get(key) is not None]
        values = [(name, f"{x:,}" if type(x) is int else shown(x)) for name, x in known]
        shared = len(values) == len(rows) and len({value for _, value in values}) == 1
        if values and not (key == "kind" and all(name == kind for name, kind in values)):
            for_print.append({"setting": key, "value": values[0][1] if shared else listed([*values])})
    return Table(rows, "Methods", for_print=for_print, prose=True)


def _every_run(entries: list[Entry]) -> list[Row]:
    """With the settings that a sweep varied."""
    alike = [[other.runs[0].settings for other in entries if other.kind == entry.kind] for entry in entries]
    swept = dict.fromkeys(key for settings in alike for key in differing(settings))

    def row(entry: Entry, run: Run, is_shown: bool) -> Row:
        return (
            {"folder": str(run.folder.path), "attention": entry.name, "seed": run.seed, "shown": is_shown}
            | {key: run.settings.get(key) for key in swept}
            | {key: run.figures.get(key) for key in (LOSS, "bits per byte", FAR, "needles")}
            | {key: run.about.get(key) for key in FACTS}
        )

    return [row(x, run, runs is x.runs) for x in entries for runs in (x.runs, x.repeats) for run in runs]


def _long_tables(entries: list[Entry]) -> dict[str, Table]:
    losses: list[Row] = []
    positions: list[Row] = []
    needles: list[Row] = []
    for name, run in [(entry.name, run) for entry in entries for run in entry.runs]:
        who = {"attention": name, "seed": run.seed}
        flops = run.about["flops_per_token"]
        kept = "step", "tokens", "seconds", "val/loss", "val/bits_per_byte"
        losses += [
            who | {k: row[k] for k in kept} | {"flops": row["tokens"] * flops} for row in run.rows if "val/loss" in row
        ]
        by_position = enumerate(zip(*run.loss_by_position, strict=True))
        positions += [who | {"position": i, "targets": n, "loss": nats / n} for i, (n, nats) in by_position if n]
        needles += [who | cell.flat() for cell in run.cells]
    cells = [
        {"attention": entry.name} | {key: getattr(cell, key) for key in ("task", "length", "depth", "accuracy")}
        for entry in entries
        for cell in entry.cells()
    ]
    eighths = [
        {"attention": entry.name}
        | {f"{position:,.0f}": loss for position, loss in zip(*entry.positions(), strict=True)}
        for entry in entries
    ]
    return {
        "loss": Table(losses, "Validation loss during training"),
        "loss_by_position": Table(positions, "Validation loss around each position", for_print=eighths),
        "needles": Table(needles, "Needles: exact match, as the mean over seeds", for_print=cells),
    }
