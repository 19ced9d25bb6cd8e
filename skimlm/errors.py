"""The one exception that commands show as a line of text instead of a traceback."""


class UserError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""
