"""Small tokenizers of the three common families, and models around them. None needs the hub."""

import pytest
import torch
import transformers

from tests.helpers import write_tokenizer

FAMILIES = "byte-level", "llama2", "unigram"
each_family = pytest.mark.parametrize("family", FAMILIES)
CHAT = (
    "{{ bos_token or '' }}{% for m in messages %}[{{ m.role }}] {{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_family(folder, family, **options):
    """The first two put a BOS before a text. The unigram one appends `</s>`, and knows only ASCII, as T5's does."""
    letters = [chr(code) for code in range(33, 127)]
    if family == "byte-level":
        return write_tokenizer(folder, **options)
    if family == "llama2":
        names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *letters, "▁t", "he"]
        vocab, merges = {name: index for index, name in enumerate(names)}, [("▁", "t"), ("h", "e")]
        tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, **options)
    else:
        pieces = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁", -2.0), ("▁t", -2.5)]
        tokenizer = transformers.T5Tokenizer(vocab=pieces + [(x, -3.0) for x in letters], extra_ids=0, **options)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_model(folder, family, generation=None, chat_template=None, **settings):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_family(folder, family, chat_template=chat_template))
    sizes = dict(vocab_size=410, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
    ids = dict(bos_token_id=tokenizer.bos_token_id, eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | ids | settings, initializer_range=0.2))
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder)
    return model.eval(), tokenizer


class Fed(list):
    """While it is entered, it collects the ids that any embedding is given."""

    def __enter__(self):
        def note(module, inputs):
            if isinstance(module, torch.nn.Embedding):
                self.append(inputs[0].tolist())

        self.hook = torch.nn.modules.module.register_module_forward_pre_hook(note)
        return self

    def __exit__(self, *_):
        self.hook.remove()
