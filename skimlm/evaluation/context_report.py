"""Writing down a model's scores on one text at several lengths."""

from pathlib import Path

from skimlm.evaluation.context import TextScore, by_position
from skimlm.system.paths import write_text
from skimlm.system.plots import COLUMN, legend_above, line_style, picture, short_number
from skimlm.system.terminal import csv_text, shown, table

OUTPUTS = "score.csv", "by_position.csv", "by_position.png", "by_position.pdf"


def publish(scores: dict[int, TextScore], training_length: int, title: str, out: Path) -> str:
    """Writes the tables and the picture, and returns their gist."""
    rows = [
        {"length": length, **score.figures(), "far distance": score.distance, "tokens in a repeat": score.run}
        for length, score in scores.items()
    ]
    positions = [
        {"length": length, "position": position, "targets": targets, "loss": nats / targets}
        for length, score in scores.items()
        for position, (targets, nats) in enumerate(zip(score.targets, score.nats, strict=True))
        if targets
    ]
    write_text(out / "score.csv", csv_text(rows))
    write_text(out / "by_position.csv", csv_text(positions))
    curves = {length: by_position(score.targets, score.nats) for length, score in scores.items()}
    with picture(out / "by_position.png", out / "by_position.pdf", size=(COLUMN, 2.9), printed=True) as ((axes,),):
        for index, (length, curve) in enumerate(curves.items()):
            axes.plot(*curve, label=f"{length:,} tokens", **line_style(index))
        if training_length < max(scores):
            axes.axvline(training_length, color="grey", linewidth=0.6, label="training length")
        axes.set(title=title, xlabel="position", ylabel="nats per token")
        axes.xaxis.set_major_formatter(short_number)
        legend_above(axes)
    return "\n".join([
        table([list(rows[0]), *(list(map(shown, row.values())) for row in rows)]),
        "\nThe loss in each eighth of the context:",
        *(f"{length:>8,}  {'  '.join(f'{loss:.4f}' for loss in losses)}" for length, (_, losses) in curves.items()),
        f"\nWrote {', '.join(OUTPUTS)} in {out}",
    ])  # fmt: skip
