"""Settings of the whole process, which the command line may make and a library may not."""

import ctypes
import gc
import os

from ..common.cgroups import cpu_quota
from ..common.workers import usable_cores

COLLECT_AFTER = 200_000  # new objects; at the usual 700, the collector takes a third of the time that imports do
# From glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3


def tune_process() -> None:
    """Call it before torch is imported."""
    gc.set_threshold(COLLECT_AFTER)
    if cpu_quota():  # torch and BLAS would start a thread for each of the host's cores
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    # Page faults would take a fifth of a large batch's time on a CPU. Huge pages spare large tensors them, but are
    # slow to clear, so the heap must keep what smaller tensors free.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt:
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        mallopt(M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(M_TRIM_THRESHOLD, 2**30)
