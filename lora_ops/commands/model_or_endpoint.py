"""Finds the model of `optimize predict` and `optimize eval`, which may be a registered endpoint."""

from lora_ops.commands.requests import GenerationOptions
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from mlkit_core.store.registry import Registered, find_registered

_LOCAL_OPTIONS = (
    "adapter",
    "revision",
    "compare",
    "device",
    "dtype",
    "weight_dtype",
    "quantize",
    "backend",
    "stream_weights",
    "trust_remote_code",
    "chat_template",
    "max_length",
    "image_size",
    "split_text",
    "objective",
    "beta",
)


def find_model_or_endpoint(request: GenerationOptions) -> Pretrained | Registered:
    if endpoint := find_endpoint(request.model):
        _refuse_local_options(request, endpoint)
        return endpoint
    return find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)


def find_endpoint(name: str | None) -> Registered | None:
    """Return the endpoint that is registered under this name, or None if the name means anything else."""
    registered = find_registered(name) if name and "/" not in name else None
    return registered if registered and registered.url else None


def warn_of_unused_concurrency(request: GenerationOptions, progress: Progress) -> None:
    """Warn if a request that has no endpoint sets the option for one."""
    if "concurrency" in request.model_fields_set:
        progress.warn(f"{flag('--concurrency')} was not used, because a local model's batches follow from its memory.")


def _refuse_local_options(request: GenerationOptions, endpoint: Registered) -> None:
    """Raise BadInput if the request sets an option that cannot reach the endpoint."""
    changed = request.model_dump(exclude_defaults=True)
    for name in _LOCAL_OPTIONS:
        if name in changed:
            option = flag(str(request.flag_of(name).name))
            message = f"{endpoint.name} is an endpoint, and {option} is for a model on this machine."
            raise BadInput("invalid_argument", message, f"Leave {option} out.")
