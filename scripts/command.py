"""What the commands share: Hydra without its traps, a useful --help, and errors of one line."""

import difflib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any, NoReturn

import hydra
import yaml
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skimlm.conf import attention_settings, choices
from skimlm.errors import UserError, first_line
from skimlm.settings import explaining_settings, flatten

CONFIGS = files("skimlm.conf")


def run_command(
    name: str,
    usage: str | None,
    action: Callable[[dict[str, Any]], None],
    literal: Collection[str] = (),
    any_attention: bool = False,
) -> None:
    """Call `action` with the settings of `conf/NAME.yaml`.

    The keys in `literal` take their value as it was typed. With `any_attention`, the action checks `attention.*` keys.
    """
    if {"-h", "--help"} & set(sys.argv):
        print(_help(name, usage))
        return
    sys.argv[1:] = [_quoted(argument, literal) for argument in sys.argv[1:]]
    sys.argv[1:] = [f"++{x}" if any_attention and x.startswith("attention.") else x for x in sys.argv[1:]]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors itself, at length

    def job(config: DictConfig) -> None:
        with _one_line_errors(name), explaining_settings():
            action(resolved(config))

    with _one_line_errors(name):
        hydra.main("pkg://skimlm.conf", name, version_base="1.3")(job)()


@contextmanager
def _one_line_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (HydraException, OmegaConfBaseException) as error:
        _fail(_explain(error, name))
    except (UserError, OSError) as error:
        _fail(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def resolved(config: DictConfig) -> dict[str, Any]:
    """Plain settings, without the keys that only exist to choose others."""
    settings: Any = OmegaConf.to_container(config)
    if "block_sizes" in settings and settings["block_sizes"] not in ("tiny", "paper"):
        raise UserError(f"block_sizes={settings['block_sizes']} is unknown: use tiny or paper")
    settings = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if "block_sizes" in settings and isinstance(settings.get("attention"), dict):
        settings["attention"].pop("sizes", None)
        settings["attention"] |= _pattern(settings.pop("pattern"), settings["attention"], settings.pop("block_sizes"))
    return settings


def _pattern(names: Any, chosen: dict[str, Any], block_sizes: str) -> dict[str, Any]:
    """The settings of each name, or None where it is the chosen attention, which takes the `attention.*` overrides."""
    if not isinstance(names, list):
        raise UserError(f"pattern={names} must be a list, as in pattern=[nsa,dense]")
    kinds = [chosen if name == "same" else attention_settings(name, block_sizes) for name in names]
    pattern = [None if kind["_target_"] == chosen["_target_"] else kind for kind in kinds]
    if pattern and all(pattern):
        raise UserError(f"pattern leaves out the chosen attention: add attention={names[0]}")
    return {"pattern": pattern} if any(pattern) else {}


def _quoted(argument: str, literal: Collection[str]) -> str:
    """Hydra would strip the space from `prompt='def '`, and refuse brackets and commas in a file's name."""
    key, _, value = argument.partition("=")
    if key not in literal or re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL):
        return argument
    if key == "prompt":
        value = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    elif value == "null" or re.fullmatch(r"\[.*\]", value) or ("," in value and {"-m", "--multirun"} & set(sys.argv)):
        return argument
    return as_override(key, value)


def as_override(key: str, value: str) -> str:
    return f"{key}={QuotedString(value, Quote.single).with_quotes()}"


def _fail(message: str) -> NoReturn:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(2)


def _explain(error: Exception, name: str) -> str:
    message = str(error)
    if match := re.search(r"Could not find '(\w+)/([^']*)'", message):
        return f"{match[1]}={match[2]} is unknown: use {', '.join(choices(match[1]))}"
    if isinstance(error, OverrideParseException):
        return f"{error.override} cannot be read: write key=value, and quote odd characters twice, as in key='\"a=b\"'"
    if match := re.search(r"Could not override '([^']+)'", message):
        close = difflib.get_close_matches(match[1], _known_keys(name) - {match[1]}, 1, 0.7)
        return f"{match[1]} is not a setting here: " + (f"did you mean {close[0]}?" if close else "see --help")
    if match := re.search(r"Missing mandatory value: (\S+)", message):
        return f"{match[1]} is missing: add {match[1]}=VALUE, or see --help"
    if "Ambiguous value" in message:
        return f"{first_line(error)}: write a list as key=[a,b], or add --multirun for one run with each"
    return f"{first_line(error)}: see --help"


def _groups(name: str) -> dict[str, list[str]]:
    text = (CONFIGS / f"{name}.yaml").read_text()
    if "  - train\n" in text:
        return _groups("train")
    return {group: choices(group) for group in re.findall(r"^  - (\w+): ", text, re.MULTILINE)}


def _known_keys(name: str) -> set[str]:
    groups = _groups(name)
    sources = [("", f"{name}.yaml"), *([("", "train.yaml")] if "attention" in groups else [])]
    sources += [(f"{group}.", f"{group}/{choice}.yaml") for group, names in groups.items() for choice in names]
    keys = set(groups)
    for prefix, file in sources:
        text = (CONFIGS / file).read_text()
        keys |= set(flatten(yaml.safe_load(text), "" if "@package _global_" in text else prefix))
    return keys - {"defaults"}


def _help(name: str, usage: str | None) -> str:
    settings = re.sub(r"\Adefaults:\n(  .*\n)*\n?", "", (CONFIGS / f"{name}.yaml").read_text())
    groups = "".join(f"{group}={'|'.join(names)}\n" for group, names in _groups(name).items())
    offered = f"Choices:\n\n{groups}\n" if groups else ""
    return f"{usage}\n{offered}Settings, as key=value or section.key=value:\n\n{settings}\n--cfg job shows the result."
