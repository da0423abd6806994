"""Settings of the whole process, which the command line may make and a library may not."""

import ctypes
import gc
import os

COLLECT_AFTER = 200_000  # new objects; at the usual 700, the collector takes a third of the time that imports do
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    """Call it before torch allocates anything."""
    gc.set_threshold(COLLECT_AFTER)
    # Page faults would take a fifth of a large batch's time on a CPU. Huge pages spare large tensors them, but are
    # slow to clear, so the heap must keep what smaller tensors free.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**30)
