"""The runs that a request needs: checking them, then training them or saying what they would cost."""

import math
from dataclasses import dataclass
from pathlib import Path

from skimlm.comparison import jobs, preflight
from skimlm.comparison.fairness import why_not_sparse
from skimlm.comparison.rates import RateSearch
from skimlm.comparison.request import Request
from skimlm.comparison.variants import Job, Variant
from skimlm.model.flops import work_against_dense
from skimlm.runs.folder import RunFolder
from skimlm.system.terminal import counted, duration, size, table


@dataclass(frozen=True)
class Series:
    request: Request
    variants: list[Variant]
    checked: dict[str, preflight.Checked]
    out: Path
    trust_code: bool

    @classmethod
    def of(cls, request: Request, variants: list[Variant], out: Path, trust_code: bool) -> "Series":
        checked = preflight.check_variants(variants, trust_code)
        if request.match_parameters:
            variants = preflight.with_equal_parameters(variants, checked)
            checked = preflight.check_variants(variants, trust_code)
        return cls(request, variants, checked, out, trust_code)

    @property
    def search(self) -> RateSearch:
        return RateSearch.of(self.variants, self.request.learning_rates, self.request.tuning_seed, self.out)

    def judged(self, rates: dict[str, float]) -> list[Job]:
        """Seed by seed, so that the first runs to finish already pair up."""

        def job(variant: Variant, seed: int) -> Job:
            if (rate := rates.get(variant.name)) is None:
                return variant.job(seed, self.out / f"{variant.name}-seed{seed}")
            return variant.changed(f"optimizer.lr={rate}").job(seed, self.out / f"{variant.name}-lr{rate}-seed{seed}")

        return [job(variant, seed) for seed in dict.fromkeys(self.request.seeds) for variant in self.variants]

    def train(self) -> list[Job]:
        """Returns the runs to report."""
        search = self.search
        tuning = search.all_jobs()
        at_each_rate = [self.judged(dict.fromkeys(search.jobs, rate)) for rate in self.request.learning_rates]
        possible = {job.folder: job for some in (tuning, *(at_each_rate or [self.judged({})])) for job in some}
        preflight.check_texts(self.checked)
        begun = [job for job in possible.values() if job.folder.exists()]
        done = preflight.finished_folders(begun, self.checked, self.trust_code)
        done |= {job.folder for job in tuning if RunFolder(job.folder).diverged()}
        print(self._overview(), flush=True)
        logs = self.out / "logs"
        jobs.train_all([job for job in tuning if job.folder not in done], self._slots(tuning), logs, may_diverge=True)
        judged = self.judged({name: search.best(name) for name in search.jobs})
        jobs.train_all([job for job in judged if job.folder not in done], self._slots(judged), logs)
        return judged

    def dry_run(self) -> str:
        """The runs of a variant cost the same, so one stands for all."""
        every = [*self.search.all_jobs(), *self.judged({})]
        slots = self._slots(every)
        totals = {}
        for variant in self.variants:
            print(f"\n== {variant.name}", flush=True)
            totals[variant.name] = jobs.dry_run(variant.overrides, slots[0])
        seconds = sum(totals[job.variant].seconds for job in every) / len(every) * math.ceil(len(every) / len(slots))
        return (
            f"\nAll {counted(len(every), 'run')}, from their start and {len(slots)} at a time, need about "
            f"{duration(seconds)} and up to {size(sum(totals[job.variant].checkpoint_bytes for job in every))} "
            "of checkpoints. They share the store."
        )

    def _slots(self, runs: list[Job]) -> list[jobs.Slot]:
        """By all the runs and not by those that are left, because another number of threads rounds differently."""
        return jobs.slots_for(
            self.checked.values(), len(runs), None if self.request.jobs == "auto" else self.request.jobs
        )

    def _overview(self) -> str:
        rows = [["variant", "parameters", "work against dense"]]
        notes = []
        for name, one in self.checked.items():
            length = one.config.data.seq_len
            rows.append([name, f"{one.parameters:,}", f"{work_against_dense(one.model, length):.2f}"])
            if reason := why_not_sparse(one.model, length):
                notes.append(f"{name} {reason}")
        return "\n".join([table(rows), *notes])
