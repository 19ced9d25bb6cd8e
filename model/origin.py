"""What a pretrained model brings besides its weights. It stays with the model through fine-tuning and export."""

from typing import Any, TypedDict


class Origin(TypedDict, total=False):
    """Empty for a model that was trained here from the start."""

    name: str  # on the hub, if it came from there
    length: int  # the longest context that it or its forebears were trained at
    token_ids: dict[str, Any]  # its config's `bos_token_id`, `eos_token_id` and `pad_token_id`
    generation: dict[str, Any]  # its generation config


def stop_ids(origin: Origin) -> set[int]:
    named = origin.get("generation", {}).get("eos_token_id", origin.get("token_ids", {}).get("eos_token_id"))
    return set() if named is None else {named} if isinstance(named, int) else set(named)
