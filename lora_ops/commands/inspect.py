"""`optimize inspect`."""

from itertools import groupby
from typing import Any

import numpy as np

from lora_ops.commands.requests import InspectRequest
from lora_ops.commands.results import InspectResult, LengthBin, RowNote, Sample, Segment
from lora_ops.data.dataset import load_dataset
from lora_ops.data.examples import Example
from lora_ops.data.sources import locate
from lora_ops.launch.recorded import data_config
from lora_ops.loading.pretrained import find_pretrained
from mlkit_core.progress import Progress

MAX_BINS = 8


def inspect_data(request: InspectRequest, progress: Progress) -> InspectResult:
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code)
    dataset = load_dataset(locate(request.data), data_config(request, pretrained), pretrained.tokenizer, progress)
    lengths = [len(example) for example in dataset.examples]
    return InspectResult(
        format=dataset.format,
        container=dataset.container,
        rows=len(lengths),
        tokens=sum(lengths),
        supervised_tokens=sum(example.supervised_tokens for example in dataset.examples),
        max_length=dataset.max_length,
        **dataset.counts(),
        row_notes=[RowNote(**note._asdict()) for note in dataset.notes],
        lengths=_histogram(lengths),
        samples=[_sample(example, pretrained.tokenizer) for example in dataset.examples[: request.samples]],
    )


def _histogram(lengths: list[int]) -> list[LengthBin]:
    low, high = min(lengths), max(lengths)
    width = (high - low) // MAX_BINS + 1
    counts = np.bincount((np.array(lengths) - low) // width)
    return [
        LengthBin(min_tokens=start, max_tokens=min(start + width - 1, high), rows=int(count))
        for start, count in zip(range(low, high + 1, width), counts, strict=True)
    ]


def _sample(example: Example, tokenizer: Any) -> Sample:
    segments = []
    for supervised, run in groupby(range(len(example)), key=example.supervised.__getitem__):
        text = tokenizer.decode(example.token_ids[list(run)].tolist(), clean_up_tokenization_spaces=False)
        segments.append(Segment(text=text, supervised=bool(supervised)))
    supervised_text = "".join(segment.text for segment in segments if segment.supervised)
    return Sample(row=example.place, tokens=len(example), supervised_text=supervised_text, segments=segments)
