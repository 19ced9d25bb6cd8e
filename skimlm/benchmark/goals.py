"""Judging a benchmark's rows by the goals in its settings."""

from typing import Any

from skimlm.benchmark.config import Goal, Sweep
from skimlm.benchmark.rows import OURS, TUNED, Timing
from skimlm.system.terminal import table

NOT_MEASURED = "not measured"


def judge(rows: list[Timing], goals: list[Goal], usual: Sweep) -> str:
    """A goal's case is NSA in the `usual` sweep, but for what the goal says."""
    case: dict[str, Any] = dict(attention="nsa", inputs=usual.inputs, documents=usual.documents)
    case |= dict(level=usual.levels[0], phase=usual.phases[0], shape=(usual.shapes or [""])[0])
    kernels = {"got": OURS} | ({"tuned": TUNED} if any(row.kernel == TUNED for row in rows) else {})
    lines = [["goal", "", *kernels, "needs"]]
    for goal in goals:
        figures = [_figure(rows, goal, case | goal.case, kernel) for kernel in kernels.values()]
        latest = next((figure for figure in reversed(figures) if isinstance(figure, float)), figures[0])
        verdict = latest if isinstance(latest, str) else "met" if latest >= goal.at_least else "MISSED"
        shown = [f"{figure:.2f}" if isinstance(figure, float) else "" for figure in figures]
        lines.append([goal.name, verdict, *shown, f"{goal.at_least:.2f}"])
    return table(lines, text_columns=2)


def _figure(rows: list[Timing], goal: Goal, case: dict[str, Any], kernel: str) -> float | str:
    """How many times better than its baseline a kernel is, or why that is not known."""
    ours = [
        getattr(row, goal.measure) for row in _of(rows, case) if row.kernel == kernel and getattr(row, goal.measure)
    ]
    if not ours:
        return NOT_MEASURED
    if goal.budget is not None:
        return goal.budget / ours[0]
    others = _of(rows, case | goal.against)
    if goal.peers_only:
        others = [row for row in others if row.kernel not in (OURS, TUNED)]
    else:  # a baseline of ours counts at its best when we are tuned
        others = [row for row in others if row.kernel != TUNED or kernel == TUNED]
    if figures := [getattr(row, goal.measure) for row in others if getattr(row, goal.measure)]:
        return ours[0] / max(figures) if goal.measure == "tflops" else min(figures) / ours[0]
    if not goal.peers_only:
        return NOT_MEASURED
    return "no peer takes this shape" if others and all(row.refused for row in others) else "no peer was timed"


def _of(rows: list[Timing], case: dict[str, Any]) -> list[Timing]:
    return [row for row in rows if all(getattr(row, key) == value for key, value in case.items())]
