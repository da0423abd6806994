"""How viewmill's Numba kernels are compiled."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core import event

from .progress import say


class _CompilingNotice(event.Listener):
    """A first run would otherwise seem to hang. Numba has no such event for a kernel that it finds in its cache."""

    _is_said = False

    def on_start(self, compiling: event.Event) -> None:
        is_ours = str(compiling.data["dispatcher"].py_func.__module__).startswith("viewmill.")
        if is_ours and not self._is_said and sys.stderr.isatty():
            self._is_said = True
            say("Compiling kernels for this processor. They are kept for later runs.")

    def on_end(self, compiling: event.Event) -> None:
        pass


event.register("numba:compile", _CompilingNotice())


def jit(nogil: bool = True, **options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A kernel that is cached on disk, unless Numba finds no folder that it may write to."""

    def decorate(function: Callable[..., Any]) -> Any:
        with suppress(RuntimeError):  # "no locator available", as with a read-only install and home
            return njit(cache=True, nogil=nogil, **options)(function)
        return njit(nogil=nogil, **options)(function)

    return decorate


exact_kernel = jit()
# For a microsecond of work, winning back the GIL would take longer than keeping it.
brief_kernel = jit(nogil=False)
# The compiler may reorder sums, and assumes that there is no NaN.
fast_kernel = jit(fastmath=True, error_model="numpy")
# Without Numba's runtime, slicing an array costs no atomic reference count. Such a function cannot allocate.
# Only other kernels can call it, which saves compiling its wrappers.
inner_kernel = jit(fastmath=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
inline = njit(inline="always")
