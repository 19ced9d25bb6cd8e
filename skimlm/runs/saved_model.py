"""Trained weights from anywhere: a run, a checkpoint file, an export, or a model that transformers can load."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from skimlm.conf import attention_settings
from skimlm.data.sources import builtin_prose
from skimlm.data.tokenizer import Tokenizer
from skimlm.errors import UserError
from skimlm.model.build import build_model
from skimlm.model.config import ModelConfig
from skimlm.model.convert import copy_weights, shapes
from skimlm.model.decoder import Decoder
from skimlm.model.origin import Origin, stop_ids
from skimlm.runs.checkpoint import DATA_RULES, Checkpoint
from skimlm.runs.folder import RunFolder, find_checkpoint
from skimlm.runs.migration import released_tokenizer
from skimlm.runs.tokenizers import from_files
from skimlm.settings import Backend, explaining_settings
from skimlm.system.paths import user_path

SAMPLE_TOKENS = 2048  # on which a converted attention may fit itself to the old one
PAPER_FROM_LENGTH = 1024  # a model trained at this length or less has no use for the paper's block sizes


@dataclass(frozen=True)
class SavedModel:
    config: ModelConfig
    attention: dict[str, Any]
    state: dict[str, Tensor]
    tokenizer: Tokenizer
    origin: Origin
    trust_code: bool = False
    run_config: dict[str, Any] | None = None
    step: int = 0
    folder: RunFolder | None = None
    data_rules: int | None = None

    def __post_init__(self) -> None:
        self.tokenizer.model_stop_ids = frozenset(stop_ids(self.origin))

    @classmethod
    def open(cls, name: str, trust_code: bool = False) -> "SavedModel":
        path = user_path(name)
        # A mistyped path should fail at once, without asking the hub.
        like_a_path = name.startswith("runs/") or name.endswith(".ckpt") or path.parent.exists()
        on_the_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not like_a_path
        if on_the_hub or (path / "config.json").is_file():
            from skimlm.hf.pretrained import read_pretrained

            config, attention, state, tokenizer, origin = read_pretrained(str(path), trust_code)
            return cls(config, attention, state, tokenizer, origin, trust_code)
        return cls.of(find_checkpoint(path), trust_code, RunFolder.around(path))

    @classmethod
    def of(cls, checkpoint: Checkpoint, trust_code: bool, folder: RunFolder | None = None) -> "SavedModel":
        config = checkpoint.config
        tokenizer = from_files(checkpoint.tokenizer, trust_code)
        with explaining_settings("model"):
            shape = ModelConfig(**config["model"])
        if checkpoint.data_rules != DATA_RULES and not config["init_from"]:  # it has only ever seen text that way
            tokenizer = released_tokenizer(tokenizer)
        return cls(
            config=shape,
            attention=config["attention"],
            state=checkpoint.state_dict,
            tokenizer=tokenizer,
            origin=checkpoint.origin,
            trust_code=trust_code,
            run_config=config,
            step=checkpoint.global_step,
            folder=folder,
            data_rules=checkpoint.data_rules,
        )

    @property
    def length(self) -> int:
        """The longest context that it has been trained at."""
        return max(self.origin.get("length", 0), self.run_config["data"]["seq_len"] if self.run_config else 0)

    @property
    def block_sizes(self) -> str:
        return "tiny" if self.run_config and self.length <= PAPER_FROM_LENGTH else "paper"

    def build(self, backend: Backend = "auto", changes: Mapping[str, Any] | None = None) -> Decoder:
        """`changes` are to the attention's settings, and must leave its weights as they are."""
        with torch.device("meta"):  # drawing a billion weights only to replace them would take a while
            model = self._fresh(self.config, {**self.attention, **(changes or {})}, backend)
        if shapes(model) != {name: x.shape for name, x in self.state.items()}:
            cause = ", ".join(f"attention.{key}" for key in changes or {}) or "its own config"
            raise UserError(f"the weights do not fit {cause}: only settings that add no weights can change")
        model.load_state_dict({name: x.to(torch.float32, copy=True) for name, x in self.state.items()}, assign=True)
        if self.config.tie_embeddings:
            model.head.weight = model.embedding.weight
        return model

    def converted(
        self, config: ModelConfig, attention: Mapping[str, Any], backend: Backend = "auto", seed: int = 0
    ) -> tuple[Decoder, list[str]]:
        """These weights under another attention or RoPE, and the names of the parameters that are new."""
        model = self._fresh(config, attention, "reference", seed)
        sample = [*self.tokenizer.start_ids, *self.tokenizer.encode(builtin_prose()[: 10 * SAMPLE_TOKENS])]
        sample = sample[: min(SAMPLE_TOKENS, self.length)]
        new = copy_weights(model, self.build("reference"), torch.tensor([sample]))
        model.backend = backend
        return model, new

    def adapted(
        self, convert: str | None, changes: Mapping[str, Any], backend: Backend
    ) -> tuple[Decoder, dict[str, Any]]:
        """The model that a command's `convert=` and `attention.*` ask for, and its attention's settings."""
        if convert is None:
            return self.build(backend, changes), {**self.attention, **changes}
        settings = attention_settings(convert, self.block_sizes, changes)
        return self.converted(self.config, settings, backend)[0], settings

    def _fresh(self, config: ModelConfig, attention: Mapping[str, Any], backend: Backend, seed: int = 0) -> Decoder:
        return build_model(
            config, attention, len(self.tokenizer), backend=backend, seed=seed, trust_code=self.trust_code
        )
