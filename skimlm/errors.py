"""The failures that commands show as a line of text instead of a traceback."""

import re

# Only torch's caching allocator has a class for this. The rest raise a plain RuntimeError: its CPU allocator and its
# mmap, the CUDA runtime, Triton's launcher, NCCL, cuBLAS, cuDNN and their kin.
_NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|std::bad_alloc|(cuda|triton) (error|failure)\b.{0,12}out of memory"
    r"|_STATUS_\w*ALLOC(ATION)?_FAILED|CUDA_ERROR_OUT_OF_MEMORY",
    re.IGNORECASE,
)


class UserError(ValueError):
    """A bad setting or input. The message names the cause and the fix."""


class WrongResult(UserError):
    """A kernel's result differs from its reference."""


def first_line(error: BaseException) -> str:
    """A library's message, short enough to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")


def is_out_of_memory(error: BaseException | None) -> bool:
    """On the host or a GPU, itself or in its causes."""
    return error is not None and (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or bool(_NO_MEMORY.search(str(error)))
        or is_out_of_memory(error.__cause__)
    )
