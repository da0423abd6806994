"""How viewmill's Numba kernels are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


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
