"""`--config-dir`, for Hydra, for our own readers of configs, and for the processes that a command starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from skimlm.conf import USER_FOLDER, folders
from skimlm.errors import UserError
from skimlm.system.paths import user_path


class UserConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder in folders()[1:]:
            search_path.append("user", f"file://{folder}")


Plugins.instance().register(UserConfigs)


@contextmanager
def user_configs(arguments: list[str]) -> Iterator[list[str]]:
    """Yields the other arguments."""
    others = []
    named = None
    remaining = iter(arguments)
    for argument in remaining:
        option, _, value = argument.partition("=")
        if option not in ("--config-dir", "-cd"):
            others.append(argument)
        elif not (named := value or next(remaining, None)):
            raise UserError(f"{option} needs a folder")
    before = os.environ.get(USER_FOLDER, "")
    os.environ[USER_FOLDER] = str(user_path(named).absolute()) if named else before
    try:
        folders()
        yield others
    finally:
        os.environ[USER_FOLDER] = before
