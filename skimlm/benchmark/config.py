"""The benchmark's settings. `conf/benchmark.yaml` explains each."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from skimlm.errors import UserError
from skimlm.settings import Accelerator, Backend, Precision, Settings, Switch

Level = Literal["op", "layer", "step"]
Phase = Literal["forward", "backward", "train", "prefill", "decode", "generate"]
HeadShape = Annotated[str, Field(pattern=r"^[1-9]\d*/[1-9]\d*/[1-9]\d*$")]
SETTING = "shape", "inputs", "documents", "level", "phase", "batch"  # the keys of a row that name its table


class Sweep(Settings):
    """What to time. A suite is a list of changes to this."""

    attentions: Annotated[list[str], Field(min_length=1)]
    levels: Annotated[list[Level], Field(min_length=1)]
    phases: Annotated[list[Phase], Field(min_length=1)]
    shapes: Annotated[list[HeadShape], Field(min_length=1)] | None
    lengths: Annotated[list[Annotated[int, Field(ge=2)]], Field(min_length=1)] | None
    batch: PositiveInt
    decode_batch: PositiveInt
    documents: PositiveInt
    layers: PositiveInt
    preset: str | None
    vocab_size: PositiveInt | None
    recompute: bool
    inputs: Literal["random", "text"]
    with_peers: bool

    @property
    def jobs(self) -> list[tuple[Phase, Level]]:
        lacking = {"prefill": ["op"], "generate": ["op", "layer"]}
        return [
            (phase, x) for phase in dict.fromkeys(self.phases) for x in self.levels if x not in lacking.get(phase, [])
        ]

    @model_validator(mode="after")
    def _check_jobs(self) -> Self:
        if not self.jobs:
            raise UserError(f"there is nothing to time: the phase {self.phases[0]} needs levels=[step]")
        return self


class Goal(Settings):
    """One of our rows must be `at_least` this many times better than a baseline, which is a budget or other rows."""

    name: str
    case: dict[str, Any]  # values of a row's keys
    measure: Literal["ms", "tflops", "peak_bytes"] = "ms"
    against: dict[str, Any] = {}  # noqa: RUF012 (changes to the case, which give the baseline's rows)
    peers_only: bool = False
    budget: PositiveFloat | None = None
    at_least: PositiveFloat

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if unknown := {*self.case, *self.against} - {*SETTING, "length", "attention"}:
            raise UserError(f"the goal {self.name!r} names {min(unknown)}, which no row has: see conf/suite/goals.yaml")
        return self


class BenchmarkConfig(Sweep):
    goals: list[Goal]
    cases: list[dict[str, Any]]
    block_sizes: Literal["tiny", "paper"]
    checkpoint: str | None
    peers: list[str]
    tune: list[HeadShape]
    compile: Switch
    seconds: PositiveFloat
    max_minutes: PositiveFloat | None
    device: Accelerator
    precision: Precision
    backend: Backend
    trust_code: bool
    out: str | None

    def sweeps(self) -> list[Sweep]:
        shared = self.model_dump(include=set(Sweep.model_fields))
        return [Sweep(**shared | case) for case in self.cases or [{}]]
