"""What other libraries' errors mean: running out of memory, and the Hub's refusals."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlkit_core.errors import Failed, Misconfigured, MlkitError, NotFound, Unavailable, first_line

_OUT_OF_MEMORY = ("out of memory", "allocate memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)
    )


@contextmanager
def translating_oom_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise Failed(
            "out_of_memory",
            f"The device ran out of memory: {first_line(error)}.",
            "Use --quantize nf4 or a lower --max-length, or for training a lower --rank or --memory offload.",
        ) from error


def explain_hub_error(error: BaseException, name: str, kind: str) -> MlkitError | None:
    """What the Hub's answer means, if one is behind `error`. `kind` is "model" or "dataset"."""
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = {type(cause).__name__ for cause in causes}
    statuses = {getattr(getattr(cause, "response", None), "status_code", None) for cause in causes}
    if "GatedRepoError" in kinds:
        hint = "Accept its terms at https://huggingface.co, and set HF_TOKEN."
        return Misconfigured("hub_access_denied", f"The {kind} {name} is gated.", hint)
    if kinds & {"RepositoryNotFoundError", "HFValidationError", "DatasetNotFoundError"} or statuses & {401, 403, 404}:
        return NotFound(
            "model_not_found" if kind == "model" else "data_not_found",
            f"{name} is neither on this machine nor a {kind} that the Hub will give you.",
            f"Check the name; a private {kind} needs HF_TOKEN.",
        )
    if kinds & {"LocalEntryNotFoundError", "OfflineModeIsEnabled", "ConnectionError", "ConnectError", "ReadTimeout"}:
        message = f"The {kind} {name} is not in the local cache, and the Hub cannot be reached."
        return Unavailable("hub_unreachable", message, "Check the network and HF_HUB_OFFLINE, or give a local path.")
    return None
