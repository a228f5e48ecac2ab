"""Holds what `optimize predict` and `optimize eval` both need to put their prompts to a registered endpoint."""

import json
from collections.abc import Sequence

from lora_ops.chat.prompts import Prompt
from lora_ops.commands.requests import GenerationOptions
from lora_ops.evaluation.endpoint_answers import EndpointAnswers
from lora_ops.evaluation.generation import Drawing
from mlkit_core.endpoints.client import EndpointClient
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered


def answers_from(
    endpoint: Registered, request: GenerationOptions, prompts: Sequence[Prompt], progress: Progress
) -> EndpointAnswers:
    client = EndpointClient(endpoint)
    return request.pick(
        EndpointAnswers, client=client, prompts=prompts, drawing=request.pick(Drawing), progress=progress
    )


def describe_endpoint_work(endpoint: Registered, request: GenerationOptions, prompts: Sequence[Prompt]) -> str:
    """Describe all that decides the answers. Interrupted work is continued only if this text is unchanged."""
    settings = request.model_dump(include={"max_tokens", "samples", "temperature", "top_p", "seed"})
    return json.dumps([endpoint.url, endpoint.model, settings, [prompt.identity for prompt in prompts]])
