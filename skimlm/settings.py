"""The base of every group of settings: typed, frozen and closed to unknown keys."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticCustomError

from skimlm.errors import UserError

Accelerator = Literal["auto", "cpu", "cuda"]
Precision = Literal["auto", "bf16", "fp32"]
Backend = Literal["auto", "reference", "fused"]
Switch = bool | Literal["auto"]
Fraction = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[int, Field(gt=0, lt=2**30)]  # of a window or a block, whose sums must fit the kernels' 32 bits
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Settings(BaseModel):
    # Numbers may stand for text, because the command line reads a folder or a column named 2024 as one.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise PydanticCustomError("switch", "it is not a switch")
        return value


@contextmanager
def explaining_settings(*section: str) -> Iterator[None]:
    """Turn a failed validation into one line that names the setting as it is typed."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join([*section, *(str(part) for part in first["loc"] if str(part).isidentifier())])
        key = key.removesuffix(".str").removesuffix(".bool")  # pydantic names the member of a union that it tried
        match first["type"]:
            case "value_error":
                message = str(first["ctx"]["error"])
            case "extra_forbidden" | "unexpected_keyword_argument":
                message = f"{key} is not a setting: remove it, or see --help"
            case "missing" | "missing_keyword_only_argument":
                message = f"{key} is missing: add +{key}=VALUE"
            case _:
                message = f"{key}={first['input']} is not allowed: {first['msg'].replace('Input', 'it', 1)}"
        raise UserError(message) from None


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    old = flatten(old)
    new = flatten(new)
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}


def attention_name(settings: Mapping[str, Any]) -> str:
    kinds = [settings, *filter(None, settings.get("pattern") or [])]
    return "+".join(dict.fromkeys(str(kind.get("_target_")).rpartition(".")[2].lower() for kind in kinds))


def assign(settings: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key."""
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
    settings[name] = value
