"""Spares Triton's interpreter work that changes no result, and lets it multiply bfloat16."""

from dataclasses import replace

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    """For a process in which all kernels are interpreted."""
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return interpreter._LangPatchScope()

    # It would patch the whole language for each call, and take that back after each kernel.
    interpreter._patch_lang = patch_once
    # It works out whether each integer overflows, but asserts that only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def multiply_bfloat16():
    """It would take their bits for integers."""
    builder = interpreter.interpreter_builder
    dot = builder.create_dot

    def widened(left, right, *rest):
        return dot(*(builder.cast_impl(x, tl.float32) for x in (left, right)), *rest)

    builder.create_dot = widened
