"""One HTML page that opens offline, with its tables as CSV beside it."""

from base64 import b64encode
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from skimlm.comparison import findings
from skimlm.comparison.figures import draw_all
from skimlm.comparison.runs import Entry, Run, best_of_each, group
from skimlm.evaluation.needle.grid import Grid
from skimlm.runs.folder import Row
from skimlm.system.paths import write_text
from skimlm.system.terminal import csv_text, table

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
img { max-width: 100% } div { overflow-x: auto } small { color: #555 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd } td { white-space: nowrap }
th:first-child, td:first-child { text-align: left }
"""


def compare(runs: list[Run], grid_changes: dict[str, Any], loading: dict[str, Any], out: Path) -> str:
    """Evaluates each attention's best runs on the same prompts, writes the report, and returns its gist."""
    entries = group(runs)
    best = best_of_each(entries)
    first = best[0].runs[0]
    length = first.config["data"]["seq_len"]
    haystack = first.folder.read_validation()
    grid = Grid(**Grid.settings_of(first.config) | grid_changes).with_lengths_for(length)
    for index, run in enumerate(run for entry in best for run in entry.runs):
        print(f"Evaluating {run.folder.path}", flush=True)
        run.evaluate(grid, haystack, loading, length, out / "needle" / f"{index}-{run.folder.path.resolve().name}")

    tables = {"summary": findings.summary(best), "runs": findings.every_run(entries, best), **_long_tables(best)}
    for name, rows in tables.items():
        write_text(out / f"{name}.csv", csv_text(rows))
    verdicts = list(findings.verdicts(best))
    unequal = list(findings.inequalities(best))
    data = first.config["data"]
    corpus = data["path"] or data["mix"] or "Python's standard library"
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>skimlm comparison</title><style>{STYLE}</style>",
        _tag("h1", f"Comparing {', '.join(entry.name for entry in best)}"),
        _tag(
            "p",
            f"{first.rows[-1]['tokens']:,} tokens of {corpus}, in sequences of {length:,}, "
            f"on {first.about['hardware']}.",
        ),
        _list(verdicts),
        _table(tables["summary"]),
        _tag(
            "small",
            "Figures are means over seeds, and a spread is the highest minus the lowest. Needles: exact match over the "
            f"cells at depth 0.5 or less within the training length. Decoding and cache: one row of {length:,} tokens, "
            "at the best of several replies. Peak memory: of tensors on a GPU, and of the whole process on a CPU.",
        ),
        _tag("h2", "Unequal between these runs"),
        _list(unequal or ["Nothing but the attention."]),
    ]
    for heading, path in draw_all(out, best):
        page += [
            _tag("h2", heading),
            f'<img alt="{escape(heading)}" src="data:image/png;base64,{b64encode(path.read_bytes()).decode()}">',
        ]
    page += [
        _tag("h2", "Runs"),
        _table(tables["runs"]),
        _tag("p", "The tables are beside this page as CSV, and the figures as PDF."),
    ]
    write_text(out / "report.html", "\n".join(page))
    lines = [
        list(tables["summary"][0]),
        *([findings.shown(value) for value in row.values()] for row in tables["summary"]),
    ]
    return "\n".join(
        ["", table(lines), "", *verdicts, *(f"Unequal: {x}" for x in unequal), f"\nOpen {out / 'report.html'}"]
    )


def _long_tables(entries: list[Entry]) -> dict[str, list[Row]]:
    tables: dict[str, list[Row]] = {"loss": [], "loss_by_position": [], "needles": []}
    for name, run in [(entry.name, run) for entry in entries for run in entry.runs]:
        who = {"attention": name, "seed": run.config["seed"]}
        flops = run.about["flops_per_token"]
        kept = "step", "tokens", "seconds", "val/loss", "val/bits_per_byte"
        tables["loss"] += [
            who | {k: row[k] for k in kept} | {"flops": row["tokens"] * flops} for row in run.rows if "val/loss" in row
        ]
        by_position = enumerate(zip(*run.loss_by_position(), strict=True))
        tables["loss_by_position"] += [
            who | {"position": i, "targets": n, "loss": nats / n} for i, (n, nats) in by_position if n
        ]
        tables["needles"] += [who | cell.flat() for cell in run.cells]
    return tables


def _tag(name: str, text: object) -> str:
    """All text passes through here, so none of it can become markup."""
    return f"<{name}>{escape(findings.shown(text))}</{name}>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"


def _table(rows: list[Row]) -> str:
    lines = [
        "".join(_tag("th", key) for key in rows[0]),
        *("".join(_tag("td", x) for x in row.values()) for row in rows),
    ]
    return f"<div><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"
