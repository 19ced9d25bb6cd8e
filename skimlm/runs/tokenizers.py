"""A tokenizer from its name or from a checkpoint. Bytes need no transformers, which is slow to load."""

import tempfile
from pathlib import Path

from skimlm.data.tokenizer import ByteTokenizer, Tokenizer


def load_tokenizer(name: str, trust_code: bool = False) -> Tokenizer:
    if name == "bytes":
        return ByteTokenizer()
    from skimlm.hf.tokenizer import TransformersTokenizer

    return TransformersTokenizer(name, trust_code)


def from_files(files: dict[str, bytes], trust_code: bool = False) -> Tokenizer:
    if not files:
        return ByteTokenizer()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            (Path(folder) / Path(name).name).write_bytes(content)
        return load_tokenizer(folder, trust_code)
