"""The text that a run trains on: its stores, under the rules and the budgets that it has had."""

from dataclasses import dataclass

from skimlm.data.mixture import Mixture
from skimlm.data.store import StorePlan, plan_stores
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.runs import migration
from skimlm.runs.checkpoint import DATA_RULES
from skimlm.settings import differences
from skimlm.training.config import RunConfig
from skimlm.training.plan import Plan


class TextChanged(UserError):
    pass


def data_rules(plan: Plan) -> int:
    """A model that goes on with its own run's data keeps its validation text, because it was trained on the rest."""
    if plan.checkpoint:
        return plan.checkpoint.data_rules
    source = plan.source
    if source and source.run_config and source.data_rules:
        same_data = RunConfig.parse(source.run_config).data.sources() == plan.config.data.sources()
        return source.data_rules if same_data else DATA_RULES
    return DATA_RULES


@dataclass(frozen=True)
class RunText:
    plan: Plan
    tokenizer: Tokenizer
    rules: int

    @classmethod
    def of(cls, plan: Plan, tokenizer: Tokenizer, rules: int) -> "RunText":
        under_rules = migration.current_tokenizer if rules == DATA_RULES else migration.released_tokenizer
        return cls(plan, under_rules(tokenizer), rules)

    def plan_stores(self) -> list[StorePlan]:
        if self.rules == DATA_RULES:
            return plan_stores(self.plan.config.data, self.tokenizer)
        home = self.plan.parent or self.plan.folder
        return migration.plan_released_stores(self.plan.config.data, self.tokenizer, home.path)

    def open(self) -> Mixture:
        """Tokenises what is missing. A resume may add text, but what the run has had must be the same."""
        data = self.plan.config.data
        checkpoint = self.plan.checkpoint
        kind = Mixture if self.rules == DATA_RULES else migration.ReleasedMixture
        if checkpoint is None:
            return kind(data, self.tokenizer, plans=self.plan_stores())
        budget = checkpoint.config["data"]["max_tokens"]
        earlier_budgets = checkpoint.earlier_budgets
        if budget and (data.max_tokens is None or data.max_tokens > budget):
            earlier_budgets = [*earlier_budgets, (checkpoint.global_step, budget)]
        mixture = kind(data, self.tokenizer, earlier_budgets, self.plan_stores())
        fingerprint = mixture.fingerprint if budget == data.max_tokens else mixture.fingerprint_within(budget)
        if fingerprint != checkpoint.data_fingerprint:
            changed = [
                key
                for key in differences(RunConfig.parse(checkpoint.config).plain(), self.plan.config.plain())
                if key.startswith("data.")
            ]
            cause = (
                f"{', '.join(changed)} would change the data" if changed else f"{', '.join(mixture.names)} has changed"
            )
            advice = "resume on the same text, or start a new run"
            raise TextChanged(f"{cause} since step {checkpoint.global_step}: {advice}")
        return mixture
