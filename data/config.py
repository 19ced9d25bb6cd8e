"""The `data` settings. `conf/train.yaml` explains each."""

import codecs
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from skimlm.errors import UserError
from skimlm.settings import Fraction, Settings, explaining_settings
from skimlm.system.paths import user_path

PERIOD = 4096  # samples after which the pattern of a mix's sources repeats
LEAST_VALIDATION_CHARS = 500  # of a source with very little weight

Format = Literal["text", "json", "jsonl", "csv", "parquet", "arrow"]
Task = Literal["single", "multi_key", "multi_value", "multi_query", "passkey", "variable_tracking"]
Tasks = Annotated[list[Task], Field(min_length=1)]
Wording = Literal["compact", "natural"]


class Source(Settings):
    """Everything that decides which text one token store holds, and in what order."""

    source: Literal["stdlib", "files", "hub"]
    path: str | list[str] | None
    name: str | None
    split: str
    column: str
    format: Format | None
    encoding: str
    quoted: bool
    min_document_chars: NonNegativeInt
    validation: str | None
    validation_chars: PositiveInt

    @field_validator("path", "validation")
    @classmethod
    def _absolute(cls, path: Any, info: ValidationInfo) -> Any:
        """So that a run resumes from any working folder."""
        is_local_data_set = info.field_name == "path" and isinstance(path, str) and user_path(path).exists()
        if not path or not (info.data.get("source") == "files" or is_local_data_set):
            return path
        if not isinstance(path, str) and "" in path:
            raise UserError("data.path has an empty entry: remove it")
        absolute = [str(user_path(one).absolute()) for one in ([path] if isinstance(path, str) else path)]
        return absolute[0] if isinstance(path, str) else absolute

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)  # some codecs, such as hex, are not for text
            return codecs.lookup(encoding).name
        except LookupError:
            raise UserError(
                f"data.encoding={encoding} is unknown: use a name such as utf-8, utf-16 or cp1252"
            ) from None

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path or []

    @property
    def title(self) -> str:
        return str(self.path or "Python's standard library")

    def check_path(self) -> None:
        if self.source == "stdlib" and (self.path or self.validation):
            raise UserError("the built-in corpus takes no data.path or data.validation: add data=files or data=hub")
        if self.source != "stdlib" and not self.path:
            example = "'corpus/*.jsonl'" if self.source == "files" else "HuggingFaceFW/fineweb-edu"
            raise UserError(f"data={self.source} needs a path: add, for example, data.path={example}")
        if self.source == "hub" and not isinstance(self.path, str):
            raise UserError("data=hub takes one data.path: list several data sets under data.mix")


class WeightedSource(Source):
    weight: PositiveFloat = 1.0


class NeedleLessons(Settings):
    fraction: Fraction
    tasks: Tasks
    answer_weight: PositiveFloat
    tokens_per_fact: Annotated[int, Field(ge=32)] = 96  # a fact and its question take 25 as bytes
    key_weight: PositiveFloat | None = None
    start_length: PositiveInt
    curriculum_fraction: Fraction


class DataConfig(Source):
    mix: list[dict[str, Any]]
    tokenizer: str
    max_tokens: PositiveInt | None
    seq_len: PositiveInt
    batch_tokens: PositiveInt
    mask_documents: bool
    workers: NonNegativeInt
    needles: NeedleLessons

    @model_validator(mode="after")
    def _check_sources(self) -> Self:
        if self.mix and self.path:
            raise UserError("data.path and data.mix are both set: make the path an entry of the mix")
        sources = self.sources()
        for source in sources:
            source.check_path()
        for entry, source in zip(self.mix, sources, strict=False):
            entry.update({key: getattr(source, key) for key in entry})
        return self

    def sources(self, validation_by_weight: bool = True) -> list[WeightedSource]:
        """An entry of the mix takes whatever it does not set from the top level, and its share of the validation."""
        shared = self.model_dump(include=set(Source.model_fields))
        entries = self.mix or [{}]
        with explaining_settings("data.mix"):
            sources = [WeightedSource(**shared | entry) for entry in entries]
        total = sum(source.weight for source in sources)
        least = min(LEAST_VALIDATION_CHARS, self.validation_chars)
        for index, (source, entry) in enumerate(zip(sources, entries, strict=True)):
            if validation_by_weight and "validation_chars" not in entry:
                chars = max(round(self.validation_chars * source.weight / total), least)
                sources[index] = source.model_copy(update={"validation_chars": chars})
        return sources

    def turns(self) -> list[int]:
        """How many samples of a period each source gives."""
        weights = [source.weight for source in self.sources()]
        return [max(round(PERIOD * weight / sum(weights)), 1) for weight in weights]

    def shares(self) -> list[float]:
        turns = self.turns()
        return [count / sum(turns) for count in turns]

    def token_budgets(self, max_tokens: int | None) -> list[int | None]:
        return [max_tokens and math.ceil(max_tokens * share) for share in self.shares()]

    @property
    def batch_size(self) -> int:
        """Sequences in one optimizer step, over all devices."""
        return max(self.batch_tokens // self.seq_len, 1)
