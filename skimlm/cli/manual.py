"""What a command says about its settings: its --help, and what a mistyped one should have been."""

import difflib
import re
import textwrap

import yaml
from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, MissingMandatoryValue

from skimlm.conf import choices, text_of
from skimlm.errors import first_line
from skimlm.settings import flatten

TRAINING_MEMORY = (
    "lower trainer.micro_batch_tokens, set trainer.recompute=true, shard with trainer=fsdp, or lower data.seq_len"
)
LESS_MEMORY = {
    "train": TRAINING_MEMORY,
    "compare": f"lower jobs, {TRAINING_MEMORY}",
    "prepare": "save large .json files as JSON Lines, and split very long records",
    "generate": "lower batch_tokens, or set precision=bf16",
    "needle": "lower batch_tokens or the lengths, or set precision=bf16; finished cells are kept",
    "score": "lower batch_tokens or the lengths, or set precision=bf16",
    "harness": "lower batch_size or max_length, or set precision=bf16",
    "benchmark": "lower the lengths, batch or decode_batch",
    "export": "it needs room for about three copies of the weights",
}
NOT_OFFERED = {"compare": ["attention"], "prepare": ["attention", "model", "optimizer", "trainer", "logger"]}


def _base(command: str) -> str:
    return "train" if "  - train\n" in text_of(command) else command


def groups(command: str) -> dict[str, str]:
    """The command's config groups, each with its default choice."""
    return dict(re.findall(r"^  - (\w+): (\w+)", text_of(_base(command)), re.MULTILINE))


def _keys(file: str) -> list[str]:
    text = text_of(file)
    group = file.rpartition("/")[0]
    keys = flatten(yaml.safe_load(text) or {}, f"{group}." if group and "@package _global_" not in text else "")
    return [key for key in keys if not re.search(r"^defaults$|\._target_$|\.sizes\.", key)]


def known_keys(command: str) -> set[str]:
    sources = [command, _base(command), *(f"{group}/{name}" for group in groups(command) for name in choices(group))]
    return {*groups(command), *(key for file in sources for key in _keys(file))}


def help_text(command: str, usage: str | None) -> str:
    lines = []
    settings = re.sub(r"\Adefaults:\n(  .*\n)*\n?", "", text_of(command))
    for group, default in groups(command).items():
        if group not in NOT_OFFERED.get(command, []):
            lines.append(f"{group}={'|'.join(choices(group))}" + (f"  (default: {default})" * (default != "null")))
    if command == "train":
        lines.append("\nThe choices bring more settings, which their files under conf/ explain:\n")
        for file in (*(f"attention/{name}" for name in choices("attention")), "model/tiny", "trainer/single"):
            if keys := [key for key in _keys(file) if "." in key]:
                choice = file.replace("/", "=") if file.startswith("attention") else file.partition("/")[0]
                lines.append(textwrap.fill(f"{choice}: {', '.join(keys)}", 120, subsequent_indent="  "))
    if command == "prepare":
        settings += "".join(re.findall(r"^data:\n(?:  .*\n)+", text_of("train"), re.MULTILINE))
    offered = "\n".join(["Choices:\n", *lines, "\n"]) if lines else ""
    return f"{usage}\n{offered}Settings, as key=value or section.key=value:\n\n{settings}\n--cfg job shows the result."


def explain(error: Exception, command: str) -> str:
    """One line in place of Hydra's."""
    if isinstance(error, MissingConfigException) and "/" in (error.missing_cfg_file or ""):
        group, _, choice = str(error.missing_cfg_file).partition("/")
        return f"{group}={choice} is unknown: use {', '.join(choices(group))}"
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read: write key=value, and quote odd characters twice, as in key='\"a=b\"'"
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        close = difflib.get_close_matches(str(cause.full_key), known_keys(command) - {cause.full_key}, 1, 0.7)
        return f"{cause.full_key} is not a setting here: " + (f"did you mean {close[0]}?" if close else "see --help")
    if isinstance(error, MissingMandatoryValue):
        return f"{error.full_key} is missing: add {error.full_key}=VALUE, or see --help"
    return f"{first_line(error)}: see --help"
