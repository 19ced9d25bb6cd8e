"""The Markdown page that `.ci/gpu` leaves, to paste into a bug report or a pull request."""

import json
import re
from collections import Counter
from pathlib import Path

from skimlm.benchmark import goals, report
from skimlm.benchmark.config import BenchmarkConfig
from skimlm.benchmark.rows import Timing
from skimlm.system.terminal import table

MOST_LINES = 25  # of a log or a list of tests


def render(machine, stages, out):
    found = {stage.name: findings(out / f"{stage.name}.jsonl") for stage in stages}
    lines = [f"# skimlm on {machine['hardware']}", block(table(machine.items(), text_columns=2))]
    rows = ["| stage | outcome | seconds | tests |", "|---|---|---|---|"]
    for stage in stages:
        counts = Counter(test["outcome"] for test in found[stage.name])
        tests = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        outcome = "skipped" if stage.outcome == "passed" and set(counts) == {"skipped"} else stage.outcome
        rows.append(f"| {stage.name} | {outcome} | {stage.seconds:.0f} | {tests} |")
    lines.append("\n".join(rows))
    for stage in stages:
        if trouble := troubles(stage, found[stage.name], out / f"{stage.name}.log"):
            lines += [f"## {stage.name}", block("\n".join(trouble))]
    if (out / "results.json").exists():
        results = json.loads((out / "results.json").read_text())
        config, rows = BenchmarkConfig(**results["settings"]), [Timing(**row) for row in results["rows"]]
        lines += ["## Goals", block(goals.judge(rows, config.goals, config))]
        lines += ["## Tuning", block("\n".join(results["tuning"]) or "Nothing was tuned.")]
        lines += [f"## Times, in {results['dtype'].removeprefix('torch.')}", block(report.describe(rows).strip())]
    # The page is meant to be posted, so it leaves out the user's folders.
    return "\n\n".join(lines).replace(str(Path.cwd()), ".").replace(f"{Path.home()}/", "~/") + "\n"


def findings(path):
    """The last word on each test. A line that a kill cut short is dropped."""
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list({test["test"]: test for test in map(json.loads, lines)}.values())


def troubles(stage, tests, log):
    """Tests that did not pass and the sanitizer's complaints, or else the end of the log of a stage that went wrong."""
    text = log.read_text(errors="replace").splitlines() if log.exists() else []
    odd = sorted((test for test in tests if test["outcome"] != "passed"), key=lambda test: test["outcome"])
    lines = [f"{test['outcome']}: {test['test']} {test['detail']}".strip() for test in odd]
    lines = lines[:MOST_LINES] + [f"and {len(lines) - MOST_LINES} more"] * (len(lines) > MOST_LINES)
    if stage.name == "sanitizer" and stage.outcome != "passed":
        lines += [line for line in text if re.match(r"\W*={9} \S", line)][:MOST_LINES]
    return lines or ([] if stage.outcome == "passed" else text[-MOST_LINES:])


def block(text):
    """A fence longer than any in the text, so that an error's text stays text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
