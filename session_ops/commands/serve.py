"""Handles `session serve`: it works out which models are meant, loads them, and serves them until it is stopped."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from threading import Thread

from lora_ops.choices import Quantization
from lora_ops.failures import translating_oom_errors
from lora_ops.launch.recorded import quantization_for
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.errors import BadInput, Failed
from mlkit_core.http_server import MAX_BODY_BYTES, GuardedPort
from mlkit_core.operation import Silence
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from session_ops.commands.catalog import find_local
from session_ops.commands.requests import ServeModelsRequest

MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
_NAMED_ADAPTER = re.compile(r"(?P<name>[^=]*)=(?P<adapter>.*)")


def serve(request: ServeModelsRequest, progress: Progress) -> Silence:
    """Serve an OpenAI-compatible API until the process is interrupted."""
    by_name = _models_to_serve(request)
    quantize = _common_quantization(request, by_name, progress)
    port = GuardedPort(request)
    with port.socket:
        _load_and_serve(request, by_name, quantize, port, progress)
    return Silence()


def _load_and_serve(
    request: ServeModelsRequest,
    by_name: Mapping[str, Pretrained],
    quantize: Quantization,
    port: GuardedPort,
    progress: Progress,
) -> None:
    # These import torch, so bad arguments are refused before them.
    from lora_ops.loading.hardware import HardwareConfig
    from session_ops.endpoint.app import build_app
    from session_ops.endpoint.batch import Batch
    from session_ops.endpoint.errors import describe_error
    from session_ops.endpoint.loading import load_models

    config = request.pick(HardwareConfig, quantize=quantize, float32_on_cpu=True)
    with translating_oom_errors():
        loaded = load_models(by_name, config, request.image_size, progress)
    batch = Batch(loaded.generator, request.max_pending, progress)
    takes_images = any(each.spec.multimodal for each in by_name.values())
    max_body_bytes = MAX_BODY_BYTES_WITH_IMAGES if takes_images else MAX_BODY_BYTES
    server = port.server_for(build_app(loaded.models, batch), describe_error, max_body_bytes)

    def answer_http() -> None:
        try:
            server.run([port.socket])
        finally:
            batch.close()

    # The generator keeps the main thread, since a second pool of OpenMP threads would slow every kernel.
    http_thread = Thread(target=answer_http, daemon=True)
    http_thread.start()
    try:
        progress.note("Running on {device}, in {dtype}".format(**loaded.hardware.described()))
        progress.note(f"Serving {', '.join(loaded.models)} at {port.url}/v1")
        batch.run()
    except KeyboardInterrupt:  # That is how a server is meant to end.
        return
    finally:
        server.should_exit = True
        batch.stop(Failed("server_stopped", "The server was stopped.", "Start it again."))
        http_thread.join()
    raise Failed("server_failed", "The HTTP server has ended by itself.", "See its messages above.")


def _models_to_serve(request: ServeModelsRequest) -> dict[str, Pretrained]:
    """Return the base model and then each adapter, by the names that clients use. All have the same base."""
    adapters = [_name_and_adapter(given) for given in request.adapter]
    first = find_local(request.model, None) if request.model else None
    if request.model and first and first.adapter_folder:
        # A registered name or a run's id stands for an adapter, which is served under that name.
        adapters.insert(0, (request.model, first.adapter_folder))
        base_name = first.name
    else:
        # The first adapter gives the base model's revision, and without --model also its name.
        first = find_local(request.model, adapters[0][1] if adapters else None)
        base_name = request.model or first.name
    base = replace(first, adapter=None, trust_remote_code=request.trust_remote_code)

    by_name = {base_name: base}
    for name, given in adapters:
        if name in by_name:
            hint = f"Give each a name of its own, as in {flag('--adapter', 'NAME=DIR')}."
            raise BadInput("invalid_argument", f"Two models would be served as {name}.", hint)
        found = find_pretrained(base.name if request.model else None, given)
        if found.name.lower() != base.name.lower():
            message = f"The adapter {name} was trained on {found.name}, and {adapters[0][0]} on {base.name}."
            hint = f"Serve the adapters of one base model, or name the one to use with {flag('--model')}."
            raise BadInput("invalid_argument", message, hint)
        by_name[name] = replace(base, adapter=found.adapter)
    return by_name


def _name_and_adapter(given: str) -> tuple[str, str]:
    """Split NAME=DIR. An adapter that is given without a name is called by its folder's name, or by its id."""
    named = _NAMED_ADAPTER.fullmatch(given)
    if named is None or Path(given).is_dir():
        return Path(given).resolve().name, given
    if not (named["name"] and named["adapter"]):
        message = f"{flag('--adapter', given)} lacks its name or its adapter."
        raise BadInput("invalid_argument", message, f"Write {flag('--adapter', 'NAME=DIR')}.")
    return named["name"], named["adapter"]


def _common_quantization(
    request: ServeModelsRequest, by_name: Mapping[str, Pretrained], progress: Progress
) -> Quantization:
    """Return the quantization that the request sets, or else the one that all the adapters were trained with."""
    names_by_quantization = {
        quantization_for(request, each.adapter, progress): name for name, each in by_name.items() if each.adapter
    }
    if len(names_by_quantization) > 1:
        message = (
            f"The adapter {names_by_quantization['nf4']} was trained with {flag('--quantize', 'nf4')} and "
            f"{names_by_quantization['none']} without it, but they would share their base model's weights."
        )
        hint = f"Give each of them a server of its own, or choose for both with {flag('--quantize')}."
        raise BadInput("invalid_argument", message, hint)
    return next(iter(names_by_quantization), request.quantize)
