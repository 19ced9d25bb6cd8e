"""The failures that commands show as a line of text instead of a traceback."""

import re


class UserError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_out_of_memory(error: BaseException | None) -> bool:
    """On the host or a GPU, itself or in its causes. Torch's CPU allocator and its mmap raise a plain RuntimeError."""
    return error is not None and (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or bool(re.search(r"can(no|')t allocate memory|std::bad_alloc", str(error), re.IGNORECASE))
        or is_out_of_memory(error.__cause__)
    )
