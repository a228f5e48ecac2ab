"""Which builds of the native kernels are installed. No torch, so that `plan` and `doctor` can ask."""

import importlib.util

INSTRUCTION_SETS = ("avx512", "avx2", "portable")
NOT_BUILT = "the native kernels were not built; reinstall mlkit with a C compiler that has OpenMP"


def library_path(instruction_set: str) -> str | None:
    found = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    return found.origin if found else None


def is_built() -> bool:
    return library_path("portable") is not None
