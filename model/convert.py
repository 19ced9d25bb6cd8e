"""Giving a trained decoder another attention."""

import torch
from torch import Tensor

from skimlm.model.attention.base import Attention
from skimlm.model.decoder import Decoder


@torch.no_grad()
def copy_weights(model: Decoder, source: Decoder, sample: Tensor) -> list[str]:
    """Start `model` as near to `source` as its attentions allow. Returns the names of the parameters that are new.

    `sample`, `[1, T]`, is ordinary text, for attentions that fit something to the source's outputs.
    """
    model.load_state_dict(
        {name: x for name, x in source.state_dict().items() if ".attention." not in name}, strict=False
    )
    new = []
    fitting = {}
    for index, (attention, old) in enumerate(zip(model.attentions(), source.attentions(), strict=True)):
        if type(attention) is type(old) and shapes(attention) == shapes(old):
            attention.load_state_dict(old.state_dict())
            continue
        attention.adopt(old)
        new += [
            f"layers.{index}.attention.{name}"
            for name in shapes(attention)
            if not name.startswith(("q.", "kv.", "out."))
        ]
        if type(attention).imitate is not Attention.imitate:
            fitting[old] = attention
    if fitting:
        hooks = [
            old.register_forward_hook(lambda old, inputs, out: fitting[old].imitate(inputs[0], inputs[1], out))
            for old in fitting
        ]
        model.eval()
        source.eval().hidden_states(sample)
        for hook in hooks:
            hook.remove()
    return new


def shapes(module: torch.nn.Module) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in module.state_dict().items()}
