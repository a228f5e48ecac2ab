"""What every mlkit package shares: operations, errors, progress and the local store."""

from mlkit_core.errors import MlkitError

__all__ = ["MlkitError"]

GC_THRESHOLD = 50_000
"""For mlkit's own processes. At Python's default, collecting garbage takes a quarter of the time of the imports."""
