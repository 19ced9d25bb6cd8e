"""The one exception that commands show as a line of text instead of a traceback."""


class UserError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
