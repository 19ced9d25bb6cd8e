"""The settings of every command that loads a model."""

from typing import TYPE_CHECKING, Literal

from skimlm.settings import Backend, Settings

if TYPE_CHECKING:
    from skimlm.evaluation.subject import Subject


class Loading(Settings):
    checkpoint: str
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "bf16", "fp32"]
    backend: Backend
    trust_code: bool

    def load(self) -> "Subject":
        from skimlm.evaluation.subject import load_subject

        return load_subject(self.checkpoint, self.device, self.precision, self.backend, self.trust_code)
