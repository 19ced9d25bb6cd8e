"""The README of an export. It names none of the user's files, as it may be published."""

import yaml

import skimlm
from skimlm.model.build import OUR_ATTENTIONS
from skimlm.model.flops import parameter_count
from skimlm.runs.loaded_model import LoadedModel
from skimlm.settings import attention_name


def _foreign_attentions(loaded: LoadedModel) -> list[str]:
    names = {f"{type(x).__module__}.{type(x).__name__}" for x in loaded.model.attentions()}
    return sorted(name for name in names if not name.startswith(OUR_ATTENTIONS))


def loading_code(loaded: LoadedModel, model_type: str, folder: str) -> str:
    trust = ", trust_code=True" if _foreign_attentions(loaded) else ""
    return f"""import {"skimlm.hf, " if model_type == "skimlm" else ""}transformers

model = transformers.AutoModelForCausalLM.from_pretrained({folder!r}{trust})
tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})"""


def model_card(loaded: LoadedModel, model_type: str, folder_name: str) -> str:
    shape = loaded.model.config
    base = loaded.origin.get("name")
    sparse = model_type == "skimlm"
    header = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["skimlm"]}
    facts = {
        "parameters": parameter_count(loaded.model),
        "layers": shape.layers,
        "width": shape.dim,
        "query heads / KV heads / head size": f"{shape.heads}/{shape.kv_heads}/{shape.head_dim}",
        "context length": loaded.training_length,
        "attention": loaded.attention,
    }
    if run := loaded.config:
        length = run["data"]["seq_len"]
        facts["last training run"] = (
            f"{loaded.step:,} steps of {max(run['data']['batch_tokens'] // length, 1)} × {length:,} tokens"
        )
    needs = "skimlm, and transformers 5.26 or later" if sparse else "transformers 4.57 or later, and not skimlm"
    if foreign := _foreign_attentions(loaded):
        needs += f". It also runs the code of {' and '.join(foreign)}, which must be installed"
    return f"""---
{yaml.safe_dump(header | ({"base_model": base} if base else {}), sort_keys=False)}---

# A language model with {attention_name(loaded.attention)} attention

Exported by skimlm {skimlm.__version__}.{f" It comes from `{base}`, whose licence applies to it." if base else ""}

```yaml
{yaml.safe_dump(facts, sort_keys=False, allow_unicode=True)}```

Loading it needs {needs}:

```python
{loading_code(loaded, model_type, folder_name)}
```
"""
