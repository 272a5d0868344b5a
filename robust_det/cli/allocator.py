"""A process-wide setting, and therefore the command's to make and never the library's."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Otherwise glibc hands each large tensor back to the kernel, and the next one faults its pages in again."""
    if platform.libc_ver()[0] == "glibc" and not any(
        name.startswith("MALLOC_") for name in os.environ
    ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
