"""Tunes how a process that trains on a CPU gets its memory. This module does not import torch."""

import ctypes
import os
import platform
from pathlib import Path

# These two are the numbers of `mallopt`'s parameters in glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3

LARGEST_MMAP_THRESHOLD = 32 * 2**20
FRUGAL_MMAP_THRESHOLD = 4 * 2**20


def ask_for_huge_pages() -> None:
    """Make PyTorch put large tensors in huge pages, which are faster to fault in. Call this before importing it."""
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory(is_memory_scarce: bool) -> None:
    """Keep glibc from returning each step's activations to the system, since faulting them in takes a tenth of a step.

    The memory that is kept has gaps, which add up to about 100 MiB. So where memory is scarce, only small tensors'
    memory is kept.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.mallopt(M_MMAP_THRESHOLD, FRUGAL_MMAP_THRESHOLD if is_memory_scarce else LARGEST_MMAP_THRESHOLD)
        # What loading has freed is in pieces too small for activations. For a large tokenizer that is about 90 MiB.
        return_freed_memory()


def return_freed_memory() -> None:
    """Give the system the memory that glibc has kept, although it has been freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
