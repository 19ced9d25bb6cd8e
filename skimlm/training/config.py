"""The settings of a run. `conf/train.yaml` explains each. Nothing here loads torch, so mistakes show at once."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from skimlm.data.config import DataConfig
from skimlm.errors import UserError
from skimlm.evaluation.needle.grid import Grid
from skimlm.model.config import ModelConfig
from skimlm.settings import (
    Accelerator,
    Backend,
    Fraction,
    Precision,
    Seed,
    Settings,
    Switch,
    attention_name,
    explaining_settings,
)

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Settings):
    name: Literal["adamw", "muon"]
    lr: PositiveFloat
    only_new: bool
    betas: tuple[Decay, Decay]
    momentum: Decay
    weight_decay: NonNegativeFloat
    clip_norm: PositiveFloat | None
    schedule: Literal["cosine", "wsd"]
    warmup_fraction: Fraction
    decay_fraction: Fraction
    final_lr_fraction: Fraction

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        if self.schedule == "wsd" and self.warmup_fraction + self.decay_fraction > 1:
            raise UserError("optimizer.warmup_fraction and optimizer.decay_fraction add up to more than 1: lower one")
        return self


class TrainerConfig(Settings):
    max_steps: PositiveInt
    max_minutes: PositiveFloat | None
    validate_every_n_steps: PositiveInt
    micro_batch_tokens: PositiveInt
    accelerator: Accelerator
    precision: Precision
    devices: PositiveInt | Literal["auto"]
    nodes: PositiveInt
    shard: bool
    recompute: bool
    compile: Switch
    callbacks: list[dict[str, Any]] = []  # noqa: RUF012 (pydantic copies it)
    loggers: list[dict[str, Any]] = []  # noqa: RUF012

    @property
    def runs_code(self) -> bool:
        return bool(self.callbacks or self.loggers)


class CheckpointConfig(Settings):
    every_n_steps: PositiveInt
    keep: PositiveInt


class NeedleSchedule(Grid):
    every_n_steps: PositiveInt | None


class LoggerConfig(Settings):
    name: Literal["none", "wandb"]
    project: str
    entity: str | None
    tags: list[str]
    group: str | None = None


class RunConfig(Settings):
    seed: Seed
    init_from: str | None
    backend: Backend
    attention: dict[str, Any]
    model: ModelConfig
    data: DataConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    needle: NeedleSchedule
    logger: LoggerConfig

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        with explaining_settings():
            config = cls(**settings)
        if config.optimizer.only_new and not config.init_from:
            raise UserError("optimizer.only_new=true needs init_from=, or every parameter is new")
        if config.data.max_tokens is None and config.hub_budget:
            # Written into the run's config, because the order of the batches depends on it.
            return config.with_budget(config.hub_budget)
        return config

    def with_budget(self, max_tokens: int) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"max_tokens": max_tokens})})

    @property
    def hub_budget(self) -> int | None:
        """The tokens that the run needs so as to repeat none. None if it streams nothing."""
        sources = self.data.sources()
        streams = any(source.source == "hub" for source in sources)
        return self.run_tokens + (self.data.seq_len + 1) * len(sources) if streams else None

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def step_tokens(self) -> int:
        return self.data.batch_size * self.data.seq_len

    @property
    def run_tokens(self) -> int:
        return self.step_tokens * self.trainer.max_steps

    @property
    def attention_name(self) -> str:
        return attention_name(self.attention)
