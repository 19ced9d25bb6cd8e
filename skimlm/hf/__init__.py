"""Everything about transformers. Importing this lets `AutoModelForCausalLM` load a sparse export."""

from skimlm.hf.wrapper import SkimlmConfig, SkimlmForCausalLM

__all__ = ["SkimlmConfig", "SkimlmForCausalLM"]
