"""One HTML page that opens offline, with its tables and pictures beside it."""

from base64 import b64encode
from collections.abc import Iterable
from html import escape
from pathlib import Path
from typing import Any

from skimlm.comparison.fairness import inequalities
from skimlm.comparison.figures import draw_all
from skimlm.comparison.findings import Comparison, baseline_first
from skimlm.comparison.latex import latex
from skimlm.comparison.measuring import measure
from skimlm.comparison.rates import RateSearch
from skimlm.comparison.request import RESULTS, Request
from skimlm.comparison.runs import Entry
from skimlm.comparison.tables import Table, all_tables
from skimlm.system.paths import write_text
from skimlm.system.terminal import csv_text, printable, table

ON_THE_PAGE = "summary", "differences", "far_context", "speed", "rates", "methods"
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
div { overflow-x: auto } li { margin-bottom: .3rem; overflow-wrap: anywhere } p, ul { max-width: 56rem }
section { columns: 22rem } figure { margin: 0 0 1.5rem; break-inside: avoid } img { width: 100% }
small, figcaption { color: #555; font-size: 13px }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #ddd } td { white-space: nowrap }
th:first-child, td:first-child, .prose * { text-align: left } .prose td:last-child { white-space: normal }
"""


def compare(
    entries: list[Entry],
    search: RateSearch,
    request: Request,
    grid_changes: dict[str, Any],
    loading: dict[str, Any],
    out: Path,
) -> str:
    """Measures the runs, writes the report, and returns its gist."""
    entries = baseline_first(entries, request.baseline)
    comparison = Comparison(entries, search, measure(entries, grid_changes, request.far_distance, loading, out))
    tables = all_tables(comparison)
    for stale in [path for pattern in RESULTS for path in out.glob(pattern) if path.name != "summary.csv"]:
        stale.unlink()  # an earlier report's would pass for this one's
    for name, one in tables.items():
        write_text(out / f"{name}.csv", csv_text(one.rows))
        write_text(out / f"{name}.tex", latex(one))
    verdicts = list(comparison.verdicts())
    warnings = list(comparison.warnings())
    unequal = list(inequalities(entries))
    page = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">',
        f"<title>skimlm comparison</title><style>{STYLE}</style>",
        _tag("h1", f"Comparing {', '.join(entry.name for entry in entries)}"),
        *(f"<p>{_tag('strong', warning)}</p>" for warning in warnings),
        _list(verdicts),
        _tag("h2", "Unequal between these runs"),
        _list(unequal or ["Nothing but the attention."]),
        *(_table(tables[name]) for name in ON_THE_PAGE if name in tables),
        _tag("h2", "Figures"),
        f"<section>{''.join(_figure(*drawn) for drawn in draw_all(out, comparison))}</section>",
        _table(tables["runs"]),
        _tag("p", "The tables are beside this page as CSV and LaTeX, and the figures as PDF."),
    ]
    write_text(out / "report.html", "\n".join(page))
    lines = map(printable, [*verdicts, *warnings, *(f"Unequal: {x}" for x in unequal)])
    return "\n".join(["", table(tables["summary"].cells()), "", *lines, f"\nOpen {out / 'report.html'}"])


def _tag(name: str, text: str) -> str:
    """All text passes through here, so none of it can become markup."""
    return f"<{name}>{escape(text)}</{name}>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(_tag('li', item) for item in items)}</ul>"


def _table(one: Table) -> str:
    rows = "".join(
        f"<tr>{''.join(_tag('td' if index else 'th', cell) for cell in row)}</tr>"
        for index, row in enumerate(one.cells())
    )
    style = ' class="prose"' * one.prose
    return f"{_tag('h2', one.title)}<div><table{style}>{rows}</table></div><p>{_tag('small', one.note)}</p>"


def _figure(path: Path, caption: str) -> str:
    image = f'<img alt="{escape(path.stem)}" src="data:image/png;base64,{b64encode(path.read_bytes()).decode()}">'
    return f"<figure>{image}{_tag('figcaption', caption)}</figure>"
