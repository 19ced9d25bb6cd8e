"""A table as LaTeX, to `\\input` into a paper. It needs the packages booktabs and, if it is long, longtable."""

import re

from skimlm.comparison.tables import Table

MOST_ROWS = 45  # on one page
SPELLED = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{symbol: f"{{{symbol}}}" for symbol in "[*"},  # after a line break, these would be read as its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "×": r"$\times$",
}


def escaped(text: str) -> str:
    """All text passes through here, so none of it can become a command."""
    spelled = "".join(SPELLED.get(symbol, symbol) for symbol in re.sub(r"[\x00-\x1f\x7f]", " ", text))
    return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", spelled)


def latex(table: Table) -> str:
    header, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in table.cells())
    width = len(table.cells()[0])
    columns = r"p{0.34\linewidth}p{0.56\linewidth}" if table.prose else "l" + "r" * (width - 1)
    kind = "longtable" if len(rows) > MOST_ROWS and not table.prose else "tabular"
    return "\n".join([
        *(f"% {escaped(line)}" for line in (table.title, table.note) if line),
        rf"\begin{{{kind}}}{{{columns}}}",
        r"\toprule",
        header,
        r"\midrule" + r" \endhead" * (kind == "longtable"),
        *rows,
        r"\bottomrule",
        rf"\end{{{kind}}}",
        "",
    ])  # fmt: skip
