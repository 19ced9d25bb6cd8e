"""The score of one task at one length and depth. `results.json` holds these."""

from dataclasses import asdict, dataclass
from typing import Any, TypedDict

from skimlm.data.config import Task

MEASURES = "accuracy", "log_probability"


class Example(TypedDict):
    expected: list[str]
    generated: str


@dataclass(frozen=True)
class Cell:
    task: Task
    length: int
    depth: float
    samples: int
    accuracy: float
    accuracy_low: float  # the ends of a 95% interval
    accuracy_high: float
    log_probability: float  # of the right answer
    distance: int  # in tokens, from the needle to the question
    past_training_length: bool
    within_window_reach: bool
    selected_by_layer: dict[str, float]  # how often the needle's block was read
    example: Example

    def flat(self) -> dict[str, Any]:
        """As a row of a table."""
        plain = {key: value for key, value in asdict(self).items() if not isinstance(value, dict)}
        return plain | {f"selected_in_layer_{layer}": share for layer, share in self.selected_by_layer.items()}
