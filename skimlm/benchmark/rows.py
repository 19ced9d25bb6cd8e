"""What the benchmark finds. `results.json` holds these rows, without the fields that are empty."""

from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

from skimlm.benchmark.config import Level, Phase

OURS = "skimlm"
TUNED = "tuned tiles"


class KernelShare(TypedDict):
    name: str
    ms: float
    share: float
    tflops: float | None


@dataclass
class Timing:
    shape: str
    inputs: str
    documents: int
    batch: int
    length: int
    attention: str
    level: Level
    phase: Phase
    kernel: str = OURS  # or `TUNED`, or a peer's name

    ms: float | None = None
    peak_bytes: int | None = None
    tflops: float | None = None
    against_dense: float | None = None
    kernels: list[KernelShare] = field(default_factory=list)

    failure: str | None = None  # why it has no time
    our_fault: bool = False  # and not a limit, such as the memory's
    refused: bool = False  # by a peer that does not take the shape

    def plain(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value not in (None, []) and value is not False}
