"""Importing this takes work that changes no result out of Triton's interpreter: half of its time."""

import dataclasses
import functools

from triton.runtime import interpreter

# It works out whether each sum overflows, for an assertion that only its debug mode makes.
interpreter.interpreter_builder.options = dataclasses.replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)

# It adapts the language anew at each call of a function, though once for each module in a launch is enough.
_patch, _launch, _patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()


def _patch_once(function):
    if function.__module__ in _patched:
        return None
    _patched.add(function.__module__)
    return _patch(function)


@functools.wraps(_launch)
def _launch_afresh(*arguments, **options):
    _patched.clear()
    return _launch(*arguments, **options)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
