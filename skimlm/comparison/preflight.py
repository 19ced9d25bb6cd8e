"""Refusing, before the first run trains, whatever would stop a later one or make the report wrong."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from skimlm.comparison.variants import Job, Variant
from skimlm.data.lessons import Lessons
from skimlm.data.puzzles import FILLER
from skimlm.data.sources import open_corpora
from skimlm.errors import UserError
from skimlm.evaluation.needle.scoring import NeedleTest
from skimlm.model.build import build_model
from skimlm.model.decoder import Decoder
from skimlm.model.flops import parameters_in_use
from skimlm.runs.code import changed_modules, code_digests
from skimlm.runs.loaded_model import LoadedModel
from skimlm.runs.saved_model import SavedModel
from skimlm.runs.tokenizers import load_tokenizer
from skimlm.training.config import RunConfig
from skimlm.training.launch import plan_of
from skimlm.training.placement import Placement
from skimlm.training.plan import Plan
from skimlm.training.text import RunText, TextChanged, data_rules


@dataclass(frozen=True)
class Checked:
    config: RunConfig
    model: Decoder  # without weights
    placement: Placement

    @property
    def parameters(self) -> int:
        return parameters_in_use(self.model, self.config.data.seq_len)


def check_variants(variants: list[Variant], trust_code: bool) -> dict[str, Checked]:
    tokenizer_named = cache(load_tokenizer)
    checked = {}
    for variant in variants:
        try:
            plan = plan_of(variant.overrides)
            config = plan.config
            tokenizer = plan.source.tokenizer if plan.source else tokenizer_named(config.data.tokenizer, trust_code)
            with torch.device("meta"):
                model = build_model(config.model, config.attention, len(tokenizer), trust_code=trust_code)
            length = config.data.seq_len
            model.check_length(length)
            Lessons(config.data.needles, tokenizer, length, config.trainer.max_steps)
            NeedleTest(LoadedModel(model, tokenizer, config.attention, length, config.plain()), config.needle, FILLER)
            checked[variant.name] = Checked(config, model, Placement.of(config))
        except UserError as error:
            raise UserError(f"{variant.name}: {error}") from None
    return checked


def check_texts(checked: dict[str, Checked]) -> None:
    """That the files and data sets exist. No text is read."""
    sources = {source.model_dump_json(): source for one in checked.values() for source in one.config.data.sources()}
    for source in sources.values():
        open_corpora(source)


def with_equal_parameters(variants: list[Variant], checked: dict[str, Checked]) -> list[Variant]:
    """With the MLP widths, in steps of 8, that bring each model nearest the smallest."""
    least = min(one.parameters for one in checked.values())
    matched = []
    for variant in variants:
        shape = checked[variant.name].config.model
        surplus = (checked[variant.name].parameters - least) / (3 * shape.dim * shape.layers)
        if (width := shape.mlp_dim - 8 * round(surplus / 8)) < min(8, shape.mlp_dim):
            raise UserError(
                f"{variant.name} is too large to match the others even with no MLP: "
                "raise model.mlp_dim, or leave out match_parameters"
            )
        matched.append(variant.changed(f"model.mlp_dim={width}"))
    return matched


def finished_folders(jobs: Iterable[Job], checked: dict[str, Checked], trust_code: bool) -> set[Path]:
    """Refuses folders that hold other runs, and runs whose text or code is no longer today's."""
    finished = set()
    outdated: dict[Path, str] = {}
    text_changes: dict[str, str | None] = {}
    for job in jobs:
        try:
            plan = plan_of(job.overrides)
        except UserError as error:
            advice = "choose another out=, give the variant another name, or delete that folder"
            cause, mark, _ = str(error).partition(": choose another run_dir")
            raise UserError(f"{cause}: {advice}" if mark else cause) from None
        with plan:
            if plan.checkpoint is None and not plan.folder.diverged():
                continue
            about = plan.folder.read_about()
            text = plan.config.data.model_dump_json() + about.get("data_fingerprint", "")
            if plan.checkpoint and text not in text_changes:
                text_changes[text] = _text_change(plan, trust_code)
            if modules := changed_modules(about.get("code", {}), code_digests(checked[job.variant].model)):
                outdated[job.folder] = f"the code of {', '.join(modules)}"
            elif text_changes.get(text):
                outdated[job.folder] = str(text_changes[text])
            elif plan.first_step == plan.config.trainer.max_steps:
                finished.add(job.folder)
    if outdated:
        raise UserError(
            f"{' and '.join(dict.fromkeys(outdated.values()))} changed after {', '.join(map(str, outdated))} trained: "
            "delete those folders to train them again, choose another out=, or report them as they are with runs="
        )
    return finished


def _text_change(plan: Plan, trust_code: bool) -> str | None:
    assert plan.checkpoint
    try:
        RunText.of(plan, SavedModel.of(plan.checkpoint, trust_code).tokenizer, data_rules(plan)).open()
    except TextChanged:
        return f"the text of {', '.join(source.title for source in plan.config.data.sources())}"
    return None
