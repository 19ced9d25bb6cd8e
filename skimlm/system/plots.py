"""What all the pictures share. They are drawn without pyplot, so no window system is ever looked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from skimlm.system.paths import replacing

STYLE: Any = {
    "text.parse_math": False,  # names come from users, and a dollar sign in one is just that
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3
}
PRINTED: Any = {"font.size": 7, "axes.titlesize": 7.5, "axes.linewidth": 0.6, "savefig.dpi": 220}
COLUMN = 3.25  # inches: one column of a two-column paper
COLOURS = "black", "#999999", "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7"  # mostly Okabe and Ito's
MARKERS = "osD^vPX*<>h"
DASHES = "-", "--", "-.", ":"


@contextmanager
def picture(
    *paths: Path, rows: int = 1, columns: int = 1, size: tuple[float, float] = (6, 3.8), printed: bool = False
) -> Iterator[Any]:
    """Yields a `[rows, columns]` array of axes, each of `size` inches, then saves to each path."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE | (PRINTED if printed else {"savefig.dpi": 130})):
        figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False)
        for path in paths:
            with replacing(path) as file:
                figure.savefig(file, format=path.suffix[1:])


def line_style(index: int) -> dict[str, Any]:
    """Markers and dashes tell lines apart without their colours."""
    return {
        "color": COLOURS[index % len(COLOURS)],
        "marker": MARKERS[index % len(MARKERS)],
        "linestyle": DASHES[index % len(DASHES)],
        "linewidth": 0.9,
        "markersize": 3,
    }


def legend_above(axes: Any) -> None:
    """Outside the plot, where no line can run through it."""
    handles, labels = axes.get_legend_handles_labels()
    columns = 3 if max(map(len, labels)) < 10 else 2
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns, handlelength=3, columnspacing=1)


def short_number(value: float, _: object = None) -> str:
    """For tick labels: 1.5M."""
    for unit, size in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(value) >= size:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"
