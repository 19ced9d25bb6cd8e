"""Handing a model to transformers. A dense one becomes a Llama or a Qwen, which loads without skimlm."""

import copy
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from skimlm.hf import families
from skimlm.hf.model_card import model_card
from skimlm.hf.tokenizer import transformers_twin
from skimlm.hf.wrapper import SkimlmConfig, SkimlmForCausalLM
from skimlm.model.attention.dense import Dense
from skimlm.model.decoder import Decoder
from skimlm.runs.loaded_model import LoadedModel


def as_plain_transformers(model: Decoder, length: int) -> Any | None:
    """None if no family of theirs computes the same."""
    settings = families.to_their_config(model.config, model.embedding.num_embeddings, length)
    if settings is None or any(type(attention) is not Dense for attention in model.attentions()):
        return None
    config = transformers.AutoConfig.for_model(**settings, bos_token_id=None, eos_token_id=None)
    with torch.device(model.device):
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=model.head.weight.dtype)
    theirs.load_state_dict({families.their_name(name): x for name, x in model.state_dict().items()})
    return theirs.eval()


def as_transformers(loaded: LoadedModel) -> Any:
    model = loaded.model
    end = loaded.tokenizer.separator_id
    if (theirs := as_plain_transformers(model, loaded.training_length)) is None:
        settings: dict[str, Any] = dict(
            shape=model.config.model_dump(), attention=loaded.attention, vocab_size=model.embedding.num_embeddings
        )
        settings |= dict(
            max_position_embeddings=loaded.training_length, tie_word_embeddings=model.config.tie_embeddings
        )
        with torch.device("meta"):
            theirs = SkimlmForCausalLM(SkimlmConfig(**settings), trust_code=True)  # its code has already run
        theirs.decoder = model
    ours = dict(bos_token_id=transformers_twin(loaded.tokenizer).bos_token_id, eos_token_id=end)
    theirs.config.update(loaded.origin.get("token_ids", ours))
    generation = loaded.origin.get("generation", ours | {"pad_token_id": end})
    theirs.generation_config = transformers.GenerationConfig(**{"eos_token_id": end} | generation)
    return theirs.eval()


def export(loaded: LoadedModel, out: Path) -> str:
    """The folder appears whole or not at all. Returns the model type."""
    theirs = as_transformers(loaded)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}-", dir=out.parent))
    try:
        folder = scratch / "export"
        tokenizer = copy.deepcopy(transformers_twin(loaded.tokenizer))
        tokenizer.model_max_length = max(tokenizer.model_max_length, loaded.training_length)
        _save_with_its_generation_config(theirs, folder)
        tokenizer.save_pretrained(folder)
        _make_readable_by_transformers_4(folder, tokenizer)
        (folder / "README.md").write_text(model_card(loaded, theirs.config.model_type, out.name), "utf-8")
        for weights in folder.glob("*.safetensors"):  # their library lets nobody else read them
            shutil.copymode(folder / "README.md", weights)
        folder.rename(out)
    finally:
        shutil.rmtree(scratch)
    return theirs.config.model_type


def _save_with_its_generation_config(theirs: Any, folder: Path) -> None:
    """transformers loads some that it refuses to save, such as a temperature without sampling."""
    generation = theirs.generation_config
    theirs.generation_config = type(theirs.generation_config)()
    theirs.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")


def _make_readable_by_transformers_4(folder: Path, tokenizer: Any) -> None:
    """Many serving tools still pin it. It reads other keys, and where they are missing it silently takes defaults."""
    config = json.loads((folder / "config.json").read_bytes())
    if rope := dict(config.get("rope_parameters") or {}):
        config["rope_theta"] = rope.pop("rope_theta")
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config["dtype"]
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    settings = json.loads((folder / "tokenizer_config.json").read_bytes())
    if isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
    if hasattr(tokenizer, "backend_tokenizer"):
        # Only this class takes tokenizer.json as it is, in both versions.
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
        settings["add_prefix_space"] = getattr(tokenizer.backend_tokenizer.pre_tokenizer, "add_prefix_space", False)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
