"""Gives `optimize predict` its answers, from either a model on this machine or a registered endpoint."""

import json
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from lora_ops.chat.prompts import Prompt
from lora_ops.commands.endpoint_work import answers_from, describe_endpoint_work
from lora_ops.commands.frozen_model import load_frozen_model
from lora_ops.commands.model_or_endpoint import warn_of_unused_concurrency
from lora_ops.commands.requests import PredictRequest
from lora_ops.data.message_images import images_of
from lora_ops.evaluation.generation import Answer, Drawing, GenerationEvaluator
from lora_ops.launch.recorded import quantization_for
from lora_ops.loading.adapter_files import file_stamps
from lora_ops.loading.feature_stores import features_on_disk
from lora_ops.loading.hardware import HardwareConfig, choose_hardware
from lora_ops.loading.pretrained import Pretrained
from lora_ops.training.memory_fit import Workload
from mlkit_core.progress import Progress
from mlkit_core.store.registry import Registered


class Predictor(Protocol):
    context_length: int | None
    execution: dict[str, Any]
    """Once the answers have been given, this has the result's fields that say what the model ran on."""

    def describe_work(self) -> str:
        """Describe all that decides the predictions. An interrupted file is continued only if this is unchanged."""

    def answers(self, done: Collection[int]) -> Iterator[tuple[int, Answer]]:
        """Yield each answer that is not `done` as it is finished, with its index: prompt · samples + sample."""


def predictor_for(
    model: Pretrained | Registered, request: PredictRequest, prompts: Sequence[Prompt], progress: Progress
) -> Predictor:
    if isinstance(model, Registered):
        return _EndpointPredictor(model, request, prompts, progress)
    return _LocalPredictor(model, request, prompts, progress)


class _LocalPredictor:
    def __init__(
        self, pretrained: Pretrained, request: PredictRequest, prompts: Sequence[Prompt], progress: Progress
    ) -> None:
        self.context_length = pretrained.spec.max_positions
        self.execution: dict[str, Any] = {}
        self._pretrained = pretrained
        self._request = request
        self._prompts = prompts
        self._progress = progress
        warn_of_unused_concurrency(request, progress)
        config = request.pick(HardwareConfig, quantize=quantization_for(request, pretrained.adapter, progress))
        self._hardware = choose_hardware(config, pretrained.spec, pretrained.lora)

    def describe_work(self) -> str:
        pretrained = self._pretrained
        request = self._request
        prompts = self._prompts
        adapter_digest = pretrained.adapter.digest() if pretrained.adapter else None
        model_version = pretrained.commit or file_stamps(Path(pretrained.name), "*.safetensors", "config.json")
        model = (pretrained.name, model_version)
        rows = [(prompt.row.place, prompt.row.id, prompt.token_ids, prompt.references) for prompt in prompts]
        # Widening the weights changes no value, so the dtype that they are held in does not count.
        work: list[Any] = [model, adapter_digest, self._hardware.upcast().described(), request.max_tokens, rows]
        # The plainest work is described as the releases described it, so that their interrupted files can be continued.
        if request.temperature or request.format != "predictions":
            work.append(request.model_dump(include={"samples", "temperature", "top_p", "seed", "format"}))
        if any(prompt.row.fields for prompt in prompts):
            work.append([dict(prompt.row.fields) for prompt in prompts])
        return json.dumps(work, default=str)

    def answers(self, done: Collection[int]) -> Iterator[tuple[int, Answer]]:
        request = self._request
        work = Workload(
            examples=(),
            stream_weights=request.stream_weights,
            prompts=self._prompts,
            reply_tokens=request.max_tokens,
            samples=request.samples,
        )
        drawing = request.pick(Drawing)
        evaluator = GenerationEvaluator(self._prompts, request.max_tokens, self._pretrained, self._progress, drawing)
        unanswered = {index // request.samples for index in range(evaluator.reply_count) if index not in done}
        images = {
            each.key: each for index in sorted(unanswered) for each in images_of(self._prompts[index].messages or ())
        }
        with features_on_disk(images, self._pretrained, self._hardware, self._progress) as features:
            model = load_frozen_model(self._pretrained, self._hardware, work, features, self._progress)
            yield from evaluator.answers(model, done)
        self.execution = model.replica.execution()


class _EndpointPredictor:
    def __init__(
        self, endpoint: Registered, request: PredictRequest, prompts: Sequence[Prompt], progress: Progress
    ) -> None:
        self.context_length: int | None = None
        self.execution: dict[str, Any] = {"device": endpoint.url}
        self._endpoint = endpoint
        self._request = request
        self._prompts = prompts
        self._source = answers_from(endpoint, request, prompts, progress)

    def describe_work(self) -> str:
        asked = describe_endpoint_work(self._endpoint, self._request, self._prompts)
        rows = [(each.row.place, each.row.id, each.references, dict(each.row.fields)) for each in self._prompts]
        return json.dumps([asked, self._request.format, rows], default=str)

    def answers(self, done: Collection[int]) -> Iterator[tuple[int, Answer]]:
        return self._source.answers(done)
