"""Handing a model to transformers. A dense one becomes a Llama or a Qwen, which loads without skimlm."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from skimlm.evaluation.subject import Subject
from skimlm.model import families
from skimlm.model.attention.dense import Dense
from skimlm.model.decoder import Decoder


def as_plain_transformers(model: Decoder, length: int) -> Any | None:
    """None if no family of theirs computes the same."""
    import transformers

    settings = families.to_their_config(model.config, model.embedding.num_embeddings, length)
    if settings is None or any(type(attention) is not Dense for attention in model.attentions()):
        return None
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None)
    with torch.device(model.device):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=model.head.weight.dtype)
    theirs.load_state_dict({families.their_name(name): x for name, x in model.state_dict().items()})
    return theirs.eval()


def as_transformers(subject: Subject) -> Any:
    model, end = subject.model, subject.tokenizer.separator_id
    if (theirs := as_plain_transformers(model, subject.training_length)) is None:
        from skimlm.hf import SkimlmConfig, SkimlmForCausalLM

        settings: dict[str, Any] = dict(
            shape=model.config.model_dump(), attention=subject.attention, vocab_size=model.embedding.num_embeddings
        )
        settings |= dict(
            max_position_embeddings=subject.training_length, tie_word_embeddings=model.config.tie_embeddings
        )
        with torch.device("meta"):
            theirs = SkimlmForCausalLM(SkimlmConfig(**settings))
        theirs.decoder = model
    for config in (theirs.config, theirs.generation_config):
        config.bos_token_id = subject.tokenizer.to_transformers().bos_token_id
        config.eos_token_id = end
    theirs.generation_config.pad_token_id = end
    return theirs.eval()


def export(subject: Subject, out: Path) -> str:
    """The folder appears whole or not at all. Returns the model type."""
    theirs, out = as_transformers(subject), out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        theirs.save_pretrained(scratch / "export")
        subject.tokenizer.to_transformers().save_pretrained(scratch / "export")
        (scratch / "export").rename(out)
    finally:
        shutil.rmtree(scratch)
    return theirs.config.model_type
