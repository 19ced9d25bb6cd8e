"""Spares Triton's interpreter two kinds of work that change no result, and are half of its time."""

from dataclasses import replace
from functools import cache
from unittest.mock import patch

from triton.runtime import interpreter


def quicken():
    # It tests every integer sum for overflow, and outside debug mode throws the answer away.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language again at each call of a device function, though a patch lasts for the launch.
    launch = interpreter.GridExecutor.__call__

    def launch_patching_once(*args, **kwargs):
        with patch.object(interpreter, "_patch_lang", cache(interpreter._patch_lang)):
            return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_patching_once
