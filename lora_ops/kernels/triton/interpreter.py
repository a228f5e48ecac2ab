"""Running the Triton kernels on a CPU.

Triton's own switch, TRITON_INTERPRET, works only if it is set before Triton is first imported, which PEFT may do at any
time. Here the compiled kernels are handed to the interpreter for the length of each call instead.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numpy as np
import triton
from packaging.version import Version
from triton.runtime.interpreter import InterpretedFunction, InterpreterOptions, _patch_lang, interpreter_builder

from lora_ops.overrides import overriding
from mlkit_core.errors import Misconfigured

OPTIONS = InterpreterOptions(sanitize_overflow=False)
"""Outside debug mode the overflow checks are computed and never asserted."""


def interpreted(launcher: Callable[..., Any]) -> Callable[..., Any]:
    if Version(triton.__version__).release < (3, 7) and Version(np.__version__).release >= (2, 4):
        message = f"Triton {triton.__version__}'s interpreter does not work with NumPy {np.__version__}."
        raise Misconfigured("interpreter_off", message, "Use --backend torch, Triton 3.7 or later, or NumPy 2.3.")

    @wraps(launcher)
    def launch(*arguments: Any) -> Any:
        with overriding(triton.JITFunction, run=_run, __call__=_call), overriding(interpreter_builder, options=OPTIONS):
            return launcher(*arguments)

    return launch


def _run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    # Triton's own helpers, such as tl.sum, need its core patched too: once here, rather than at each of their calls.
    patches = _patch_lang(triton.language.sum.fn)
    try:
        return _interpreter_of(kernel.fn).run(*args, **kwargs)
    finally:
        patches.restore()


def _call(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreter_of(helper.fn).rewrite()(*args, **kwargs)


_interpreter_of = cache(InterpretedFunction)
