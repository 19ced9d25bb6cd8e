"""What a comparison shows: each variant against the baseline, and against the window control."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median

from skimlm.comparison.fairness import PARAMETER_TOLERANCE, listed, unequal_training
from skimlm.comparison.rates import RateSearch
from skimlm.comparison.runs import Entry
from skimlm.comparison.statistics import Estimate, paired_difference, paired_ratio
from skimlm.comparison.timing import DECODING, TRAINING
from skimlm.system.terminal import counted

LOSS = "validation loss"
FAR = "loss on far repeats"
REST = "loss on the rest"


def baseline_first(entries: list[Entry], name: str | None) -> list[Entry]:
    """By default the strongest dense variant, which is the hardest to match. Bits compare across tokenizers."""
    figure = "bits per byte" if all(entry.mean("bits per byte") for entry in entries) else LOSS
    candidates = [entry for entry in entries if (entry.name == name if name else entry.kind == "dense")]
    base = min(candidates or entries[:1], key=lambda entry: (entry.name != "dense", entry.mean(figure)))
    return [base, *(entry for entry in entries if entry is not base)]


def paired(figure: str, *entries: Entry) -> list[list[float]]:
    """Each one's values on the seeds that all have. Unequal training leaves none."""
    values = [entry.by_seed(figure) for entry in entries]
    seeds = [] if unequal_training(*entries) else sorted(set.intersection(*map(set, values)))
    return [[one[seed] for seed in seeds] for one in values]


@dataclass(frozen=True)
class Comparison:
    entries: list[Entry]  # the baseline first
    search: RateSearch
    timed_on: str

    @property
    def base(self) -> Entry:
        return self.entries[0]

    @property
    def control(self) -> Entry | None:
        """The strongest window that was trained as a dense baseline was."""
        windows = [x for x in self.entries if x.kind == "window" and not x.facts["not sparse"]]
        fair = [x for x in windows if self.base.kind == "dense" and paired(LOSS, x, self.base)[0]]
        return min(fair, key=lambda x: x.mean(LOSS) or 0, default=None)

    def difference(self, entry: Entry, figure: str) -> Estimate | None:
        ours, theirs = paired(figure, entry, self.base)
        return paired_difference(ours, theirs) if ours else None

    def relative(self, entry: Entry, figure: str) -> Estimate | None:
        """The difference, over the baseline's mean on the same seeds."""
        theirs = paired(figure, entry, self.base)[1]
        difference = self.difference(entry, figure)
        return difference.scaled(1 / fmean(theirs)) if difference and any(theirs) else None

    def gain_kept(self, entry: Entry, figure: str) -> Estimate | None:
        """Of what dense attention gains over the window. None if it gains nothing."""
        if self.control is None:
            return None
        ours, window, dense = paired(figure, entry, self.control, self.base)
        kept, gains = ([a - b for a, b in zip(window, losses, strict=True)] for losses in (ours, dense))
        return paired_ratio(kept, gains) if sum(gains) > 0 else None

    def speed(self, entry: Entry, timed: str) -> Estimate | None:
        """Over the baseline's in the same round: the median, the lowest and the highest."""
        ratios = [a / b for a, b in zip(entry.speeds.get(timed, []), self.base.speeds.get(timed, []), strict=False)]
        return Estimate(median(ratios), min(ratios), max(ratios)) if ratios else None

    def verdicts(self) -> Iterator[str]:
        return (f"{entry.name}: {' '.join(self._verdict(entry))}" for entry in self.entries[1:])

    def _verdict(self, entry: Entry) -> Iterator[str]:
        base = self.base
        if keys := unequal_training(entry, base):
            yield f"no verdict, because it was not trained as {base.name} was. They differ in {', '.join(keys)}."
            return
        if (loss := self.relative(entry, LOSS)) is None:
            yield f"no verdict, because it shares no seed with {base.name}."
            return
        seeds = len(paired(LOSS, entry, base)[0])
        meaning = ["Chance could explain that.", "It is worse.", "It is better."][loss.sign]
        yield f"validation loss {loss.text('+.1%')} against {base.name}, on {counted(seeds, 'seed')}."
        yield meaning if seeds > 1 else "One seed cannot tell that from chance."
        size = entry.runs[0].about["parameters"] / base.runs[0].about["parameters"]
        if max(size, 1 / size) > PARAMETER_TOLERANCE:
            yield f"It has {size:.2f}× the parameters."
        if far := self.relative(entry, FAR):
            kept = None if entry is self.control else self.gain_kept(entry, FAR)
            share = f", so it keeps {kept.text('.0%')} of the gain over the window" if kept else ""
            share += ", but that gain could be chance" if kept and kept.low is None else ""
            yield f"On far repeats {far.text('+.1%')}{share}."
        reason = entry.facts["not sparse"]
        yield f"It {reason}" if reason else f"It does {entry.facts['work']:.2f} of dense attention's work."
        speeds = {verb: self.speed(entry, timed) for verb, timed in (("trains", TRAINING), ("decodes", DECODING))}
        yield f"It {' and '.join(f'{verb} at {x.value:.2f}×' for verb, x in speeds.items() if x)} the speed."

    def warnings(self) -> Iterator[str]:
        yield from self._about_the_control()
        yield from self.search.edges()
        if reason := self.base.facts["not sparse"]:
            yield f"{self.base.name} {reason}"
        if changed := [(x.name, module) for x in self.entries for module in x.facts["changed code"]]:
            yield (
                f"Outdated: code has changed since training: {listed(changed)}. The validation losses are the old "
                "code's, and the needles, far repeats and speeds are today's."
            )
        for entry in self.entries:
            if TRAINING not in entry.speeds:
                yield f"{entry.name}'s training was not timed, because a step does not fit on one device here."
            for run in entry.repeats:
                yield f"{run.folder.path} is left out, because {entry.name} already has a run with seed {run.seed}."

    def _about_the_control(self) -> Iterator[str]:
        if self.control is None:
            yield (
                "No control: without dense attention as the baseline and a window that was trained in the same way, "
                "nothing shows whether these models use the far context at all. Add them with attentions=[...]."
            )
            return
        mean, far = (self.difference(self.control, figure) for figure in (LOSS, FAR))
        if not _shows_a_gain(mean):
            instead = "Far repeats do set them apart, so judge by those, or train" if _shows_a_gain(far) else "Train"
            yield (
                "Inconclusive: dense attention does not clearly beat the window, so the validation loss cannot show "
                f"what a sparse attention misses of the far context. {instead} a larger model, for longer, on longer "
                "documents or on more seeds."
            )


def _shows_a_gain(gain: Estimate | None) -> bool:
    return gain is not None and (gain.value if gain.low is None else gain.low) > 0
