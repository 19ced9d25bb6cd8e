"""The cells of a needle evaluation."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from skimlm.data.config import Tasks
from skimlm.settings import Fraction, Settings

PRETRAINED_GRID: dict[str, Any] = {
    "tasks": ["single"],
    "lengths": [512, 2048],
    "depths": [0, 0.25, 0.5, 0.75, 1],
    "samples": 8,
}


class Grid(Settings):
    tasks: Tasks
    lengths: Annotated[list[PositiveInt], Field(min_length=1)] | None
    depths: Annotated[list[Fraction], Field(min_length=1)]
    samples: PositiveInt

    @staticmethod
    def settings_of(run_config: Mapping[str, Any]) -> dict[str, Any]:
        return {key: run_config["needle"][key] for key in Grid.model_fields}

    def with_lengths_for(self, trained: int) -> "Grid":
        return self.model_copy(update={"lengths": self.lengths or [trained // 2, trained, 2 * trained]})
