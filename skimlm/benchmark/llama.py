"""The baseline for whole steps: transformers' own model, with our dense model's weights."""

import torch

from skimlm.benchmark.calls import relative_error
from skimlm.benchmark.config import Phase
from skimlm.benchmark.workloads import NEW_TOKENS, Work, Workload, decoding, training_step
from skimlm.errors import WrongResult
from skimlm.system.hardware import autocast


def llama_work(workload: Workload, phase: Phase) -> Work:
    from skimlm.hf.export import as_plain_transformers  # transformers is slow to load

    ours = workload.model
    ids = workload.ids
    theirs = None if workload.boundaries is not None else as_plain_transformers(ours, ids.shape[1] + NEW_TOKENS)
    if theirs is None:
        raise ValueError("transformers has no such model")
    with torch.no_grad():
        if not (error := relative_error([theirs(ids[:, :256]).logits], [ours(ids[:, :256])])) < 0.05:
            raise WrongResult(f"its logits' relative error is {error:.2g}")
    if phase == "decode":
        with torch.no_grad():
            cache = theirs.eval()(ids[:1, :-1], logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(workload.decode_batch)
        return decoding(lambda x: theirs(x, past_key_values=cache), ids[:1, -1:].repeat(workload.decode_batch, 1))
    if phase == "generate":
        lengths = dict(max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS)
        return lambda: theirs.eval().generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        )
    if workload.compiled:
        # Traced whole, it would build a T×T mask and lose SDPA's causal kernels.
        for layer in theirs.model.layers:
            layer.compile(dynamic=False)
        theirs.loss_function = torch.compile(theirs.loss_function, dynamic=False)
    loss = autocast(ids.device, workload.dtype)(lambda: theirs(ids, labels=ids, use_cache=False).loss)
    return training_step(loss, theirs.train())
