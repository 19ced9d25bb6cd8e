"""What the commands share: Hydra without its traps, and errors of one line."""

import gc
import io
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from skimlm.cli import manual
from skimlm.cli.user_configs import user_configs
from skimlm.conf import attention_settings, choices
from skimlm.errors import UserError, is_out_of_memory
from skimlm.settings import explaining_settings
from skimlm.system.terminal import discard, expendable_output


def run_command(
    name: str,
    usage: str | None,
    action: Callable[[dict[str, Any]], None],
    literal: Collection[str] = (),
    any_attention: bool = False,
    texts: Collection[str] = (),
    only_prints: bool = False,
) -> None:
    """Call `action` with the settings of `conf/NAME.yaml`.

    The keys in `literal` are names, which need no quotes. Those in or under `texts` never reach Hydra, which would
    interpret them. With `any_attention`, the action checks the `attention.*` keys. Unless the command `only_prints`,
    it goes on when nobody reads its output any more.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections would take a seventh of the imports' time
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # in an ASCII locale, or with a file name that is not UTF-8
            stream.reconfigure(errors="backslashreplace")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or Hydra prints errors itself, at length
    typed = {key: x for key, _, x in (x.partition("=") for x in sys.argv[1:]) if key.partition(".")[0] in texts}

    def job(config: DictConfig) -> None:
        with _one_line_errors(name), explaining_settings():
            action(resolved(config) | typed)

    with (
        nullcontext() if only_prints else expendable_output(),
        _one_line_errors(name),
        user_configs([x for x in sys.argv[1:] if x.partition("=")[0] not in typed]) as arguments,
        _one_line_errors(name),  # again, so that a message can list the user's configs
    ):
        if {"-h", "--help"} & set(arguments):
            print(manual.help_text(name, usage))
            return
        overrides = for_hydra(name, arguments, literal)
        sys.argv[1:] = [f"++{x}" if any_attention and x.startswith("attention.") else x for x in overrides]
        hydra.main("pkg://skimlm.conf", name, version_base="1.3")(job)()


@contextmanager
def composed(name: str, arguments: list[str], literal: Collection[str]) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """For Python callers: the command's settings and overrides, with Hydra ready inside the block. Mistakes raise."""
    callers = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
    GlobalHydra.instance().hydra = None
    try:
        with hydra.initialize_config_module("skimlm.conf", version_base="1.3"), explaining_settings():
            overrides = for_hydra(name, arguments, literal)
            yield resolved(hydra.compose(name, overrides)), overrides
    except (HydraException, OmegaConfBaseException) as error:
        raise UserError(manual.explain(error, name)) from None
    finally:
        GlobalHydra.instance().hydra = callers


def for_hydra(name: str, arguments: list[str], literal: Collection[str]) -> list[str]:
    sweeps = bool({"-m", "--multirun"} & set(arguments))
    for argument in arguments:
        _check(argument, name)
    overrides = [_quoted(argument, literal, sweeps) for argument in arguments]
    for override in (x for x in overrides if "," in x and "=" in x and not x.startswith("-") and not sweeps):
        if OverridesParser.create().parse_override(override).is_sweep_override():
            raise UserError(
                f"{override} has several values: write a list as key=[a,b], or add --multirun for a run with each"
            )
    return overrides


@contextmanager
def _one_line_errors(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        discard(sys.stdout)
        sys.exit(141)
    except Exception as error:
        if is_out_of_memory(error):  # first, because a reader may have taken it for a damaged file
            _fail(f"out of memory: {manual.LESS_MEMORY[name]}")
        if isinstance(error, HydraException | OmegaConfBaseException):
            _fail(manual.explain(error, name))
        if isinstance(error, UserError | OSError):
            _fail(str(error))
        raise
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
    targets = [attention_settings(name, block_sizes).get("_target_") for name in choices("attention") if names]
    kinds = [chosen if name == "same" else attention_settings(name, block_sizes) for name in names]
    # Where the user has several configs of one class, only equal settings show that a name is the chosen one.
    only_config = targets.count(chosen["_target_"]) == 1
    pattern = [None if x == chosen or (only_config and x["_target_"] == chosen["_target_"]) else x for x in kinds]
    if pattern and all(pattern):
        raise UserError(f"pattern leaves out the chosen attention: add attention={names[0]}, or write `same` for it")
    return {"pattern": pattern} if any(pattern) else {}


def _check(argument: str, name: str) -> None:
    """Mistakes that Hydra would accept, or answer with a traceback."""
    key, equals, value = argument.partition("=")
    groups = manual.groups(name)
    if key.startswith("--") and key[2:] in manual.known_keys(name):
        raise UserError(f"{key} is not an option: write {key[2:]}=VALUE")
    if equals and value in ("", "''", '""'):
        raise UserError(f"{key} is empty: give it a value, or leave it out")
    if key in groups and value != groups[key] and re.fullmatch(r"[-\d.]+|true|false|null", value):
        raise UserError(f"{argument} is unknown: use {', '.join(choices(key))}")
    if key == "attention" and key not in groups and value in choices("attention"):
        raise UserError(
            f"{argument} does not apply here: use {'attentions=[...]' if name == 'benchmark' else 'convert='}"
        )


def _quoted(argument: str, literal: Collection[str], sweeps: bool) -> str:
    """Hydra would refuse brackets and commas in a file's name."""
    key, _, value = argument.partition("=")
    if key not in literal or re.fullmatch(r"'.*'|\".*\"", value, re.DOTALL):
        return argument
    if value == "null" or re.fullmatch(r"\[.*\]", value) or ("," in value and sweeps):
        return argument
    return as_override(key, value)


def as_override(key: str, value: object) -> str:
    return f"{key}={_spelled(value)}"


def _spelled(value: object) -> str:
    """In Hydra's grammar."""
    if isinstance(value, str | os.PathLike):
        return QuotedString(os.fspath(value), Quote.single).with_quotes()
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spelled, value)) + "]"
    return "null" if value is None else str(value)


def _fail(message: str) -> NoReturn:
    print(f"error: {' '.join(message.splitlines())}", file=sys.stderr)
    sys.exit(2)
