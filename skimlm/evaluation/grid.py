"""The cells of a needle evaluation."""

from typing import Annotated

from pydantic import Field, PositiveInt

from skimlm.data.config import Tasks
from skimlm.settings import Fraction, Settings


class Grid(Settings):
    tasks: Tasks
    lengths: Annotated[list[PositiveInt], Field(min_length=1)] | None
    depths: Annotated[list[Fraction], Field(min_length=1)]
    samples: PositiveInt

    def with_lengths_for(self, trained: int) -> "Grid":
        return self.model_copy(update={"lengths": self.lengths or [trained // 2, trained, 2 * trained]})
