"""Between our decoder and the Llama, Mistral, Qwen2 and Qwen3 families of transformers: configs and weight names."""

import re
from typing import Any

from skimlm.conf import attention_settings
from skimlm.errors import UserError
from skimlm.model.config import ModelConfig, RopeScaling

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
FIELDS = {
    "layers": "num_hidden_layers",
    "dim": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
ROPE_FIELDS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "beta_fast", "beta_slow", "attention_factor"),
}
READ_ELSEWHERE = {
    "rope_parameters",
    "attention_bias",
    "mlp_bias",
    "sliding_window",
    "layer_types",
    "max_position_embeddings",
}
# Labels, and settings for training or generating, which change no logit. `layer_types` sums up Qwen's window settings.
HARMLESS = re.compile(
    r"_.*|.*_token_id|.*_version|architectures|model_type|(torch_)?dtype|initializer_range|use_cache|pretraining_tp|"
    r"attention_dropout|is_llama_config|transformers\.js_config|use_sliding_window|max_window_layers|unsloth_fixed|"
    r"id2label|label2id|problem_type|output_attentions|output_hidden_states|return_dict|max_length|max_sequence_length|"
    # transformers 4 may write out every setting that any model has.
    r"torchscript|use_bfloat16|tf_legacy_loss|chunk_size_feed_forward|is_decoder|tie_encoder_decoder|finetuning_task|"
    r"task_specific_params|tokenizer_class|prefix|min_length|do_sample|early_stopping|num_beams|num_beam_groups|"
    r"temperature|top_[kp]|typical_p|.*_penalty|.*no_repeat_ngram_size|bad_words_ids|num_return_sequences|"
    r"output_scores|return_dict_in_generate|remove_invalid_values|.*suppress_tokens|gradient_checkpointing"
)
ONLY_AS = {"hidden_act": "silu", "rope_interleaved": False, "use_mrope": False, "partial_rotary_factor": 1}
ONLY_AS |= {"pruned_heads": {}, "is_encoder_decoder": False, "add_cross_attention": False}
LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.q.proj": "self_attn.q_proj",
    "attention.q.norm": "self_attn.q_norm",
    "attention.kv.k.proj": "self_attn.k_proj",
    "attention.kv.k.norm": "self_attn.k_norm",
    "attention.kv.v.proj": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    **{f"mlp.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
OUTER_NAMES = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}


def their_name(name: str) -> str:
    module, _, kind = name.rpartition(".")
    if module in OUTER_NAMES:
        return f"{OUTER_NAMES[module]}.{kind}"
    _, index, module = module.split(".", 2)
    return f"model.layers.{index}.{LAYER_NAMES[module]}.{kind}"


def from_their_config(theirs: dict[str, Any], source: str) -> tuple[ModelConfig, dict[str, Any]]:
    """Our shape and attention. A field that we would ignore is refused."""
    family = theirs["model_type"]
    for key, value in theirs.items():
        known = key in FIELDS.values() or key in READ_ELSEWHERE or HARMLESS.fullmatch(key)
        if not known and value is not None and (key not in ONLY_AS or ONLY_AS[key] != value):
            raise UserError(
                f"{source} sets {key}={str(value)[:60]}, which skimlm would ignore: choose a model without it"
            )
    theirs = theirs | {"head_dim": theirs.get("head_dim") or theirs["hidden_size"] // theirs["num_attention_heads"]}
    biased = family in ("llama", "qwen3") and bool(theirs.get("attention_bias"))
    config = ModelConfig(
        **{ours: theirs[key] for ours, key in FIELDS.items()},
        qk_norm=family == "qwen3",
        qkv_bias=biased or family == "qwen2",
        out_bias=biased,
        mlp_bias=family == "llama" and bool(theirs.get("mlp_bias")),
        rope_theta=theirs["rope_parameters"]["rope_theta"],
        rope_scaling=_scaling(theirs, source),
    )
    dense = attention_settings("dense", "paper")
    size = theirs.get("sliding_window") if family != "llama" else None
    kinds = (family != "mistral" and theirs.get("layer_types")) or ["sliding_attention"]
    if not size or "sliding_attention" not in kinds:
        return config, dense
    pattern = [None if kind == "sliding_attention" else dense for kind in kinds]
    return config, attention_settings("window", "paper") | {"window": size} | (
        {"pattern": pattern} if any(pattern) else {}
    )


def _scaling(theirs: dict[str, Any], source: str) -> RopeScaling:
    rope = {key: value for key, value in theirs["rope_parameters"].items() if value is not None}
    kind = rope.get("rope_type", "default")
    length = rope.get("original_max_position_embeddings")
    if kind != "default" and kind not in ROPE_FIELDS:
        raise UserError(f"{source} has rope_type={kind}: skimlm has only linear, yarn and llama3 scaling")
    names = ROPE_FIELDS.get(kind, ())
    usual = ONLY_AS | {"truncate": True}
    for key in rope.keys() - {"rope_type", "type", "rope_theta", "original_max_position_embeddings", *names}:
        if rope[key] != usual.get(key):
            raise UserError(f"{source} sets rope_parameters.{key}={rope[key]}, which skimlm would ignore")
    if kind == "default":
        return RopeScaling()
    settings: dict[str, Any] = {"factor": length and theirs["max_position_embeddings"] / length} | {
        key: rope[key] for key in names if key in rope
    }
    return RopeScaling(kind=kind, original_length=length, **settings)


def to_their_config(config: ModelConfig, vocab_size: int, length: int) -> dict[str, Any] | None:
    """The config of a dense model, in a family that has all of its parts. None if there is none."""
    family: dict[str, Any]
    if config.qkv_bias == config.out_bias and not (config.qk_norm and config.mlp_bias):
        family = {"model_type": "qwen3"} if config.qk_norm else {"model_type": "llama", "mlp_bias": config.mlp_bias}
        family |= {"attention_bias": config.qkv_bias}
    elif config.qkv_bias and not (config.qk_norm or config.mlp_bias):
        family = {"model_type": "qwen2"}
    else:
        return None
    scaling = config.rope_scaling
    rope = dict[str, Any](rope_type="default", rope_theta=config.rope_theta)
    if scaling.kind != "none":
        rope |= {"rope_type": scaling.kind} | {
            key: x for key in ROPE_FIELDS[scaling.kind] if (x := getattr(scaling, key))
        }
        rope |= {} if scaling.kind == "linear" else {"original_max_position_embeddings": scaling.original_length}
    shape = {key: getattr(config, ours) for ours, key in FIELDS.items()}
    return family | shape | {"vocab_size": vocab_size, "rope_parameters": rope, "max_position_embeddings": length}
