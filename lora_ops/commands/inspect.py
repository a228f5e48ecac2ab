"""Handles `optimize inspect`: it tokenizes data as training would, and describes the result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal

import numpy as np

from lora_ops.chat.dataset import TokenizedDataset
from lora_ops.chat.loader import load_dataset
from lora_ops.commands.requests import InspectRequest
from lora_ops.commands.results import InspectResult, LengthBin, RowNote, Sample, SampleImage, Segment
from lora_ops.data.examples import Example, sequences_of
from lora_ops.data.image_tokens import image_keys
from lora_ops.data.images import Image
from lora_ops.data.sources import locate
from lora_ops.launch.recorded import data_config, tokenizer_for
from lora_ops.launch.rollout_data import load_prompts
from lora_ops.loading.pretrained import find_pretrained
from lora_ops.objectives import samples_replies
from mlkit_core.progress import Progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_BINS = 8


def inspect_data(request: InspectRequest, progress: Progress) -> InspectResult:
    """Return the format, the counts, the lengths and a few samples of the data, without loading any weights."""
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)
    data = locate(request.data)
    tokenizer = tokenizer_for(request, pretrained)
    config = data_config(request, pretrained, progress)
    dataset: TokenizedDataset
    if samples_replies(request.objective):
        # The rewards are not known here, so no column counts as unused.
        dataset = load_prompts(data, replace(config, kept_columns="all"), (), tokenizer, progress)
    else:
        dataset = load_dataset(data, config, tokenizer, progress)
    lengths = [len(sequence) for sequence in sequences_of(dataset.examples)]
    samples: list[Sample] = []
    for example in dataset.examples[: request.samples]:
        samples.extend(_samples(example, dataset.images, tokenizer))
    return InspectResult(
        format=dataset.format,
        container=dataset.container,
        rows=len(dataset.examples),
        sequences=len(lengths),
        tokens=sum(lengths),
        supervised_tokens=sum(example.supervised_tokens for example in dataset.examples),
        max_length=dataset.max_length,
        images=_count_images(dataset) or None,
        **dataset.counts(),
        row_notes=[RowNote(**note._asdict()) for note in dataset.notes.rows],
        lengths=_histogram(lengths),
        samples=samples,
    )


def _count_images(dataset: TokenizedDataset) -> int:
    """Return the number of distinct images that training would see, which leaves out those of skipped rows."""
    sequences = sequences_of(dataset.examples) if dataset.images else []
    return len({key for sequence in sequences for key in image_keys(sequence.token_ids)})


def _histogram(lengths: list[int]) -> list[LengthBin]:
    """Count the lengths in at most `MAX_BINS` bins of equal width."""
    low = min(lengths)
    high = max(lengths)
    width = (high - low) // MAX_BINS + 1
    counts = np.bincount((np.array(lengths) - low) // width)
    return [
        LengthBin(min_tokens=start, max_tokens=min(start + width - 1, high), rows=int(count))
        for start, count in zip(range(low, high + 1, width), counts, strict=True)
    ]


def _samples(example: Example, images: Mapping[int, Image], tokenizer: "PreTrainedTokenizerBase") -> Iterator[Sample]:
    """Yield each sequence of an example as text, split wherever its loss mask changes."""
    for index, sequence in enumerate(example.sequences):
        shown = [images[key] for key in image_keys(sequence.token_ids)]
        segments = []
        start = 0
        for is_supervised, mask_values in groupby(sequence.supervised):
            end = start + len(list(mask_values))
            text = _decoded(sequence.token_ids[start:end].tolist(), tokenizer)
            segments.append(Segment(text=text, supervised=bool(is_supervised)))
            start = end
        yield Sample(
            row=example.place,
            reply=_side_of_pair(example, index),
            tokens=len(sequence),
            supervised_text="".join(segment.text for segment in segments if segment.supervised),
            segments=segments,
            images=list(map(_described, shown)),
        )


def _decoded(token_ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return the text of some tokens, in which each stretch of an image's is only counted."""
    texts = []
    for is_image, group in groupby(token_ids, key=lambda token_id: token_id < 0):
        ids = list(group)
        texts.append(
            f"[{len(ids):,} image tokens]" if is_image else tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        )
    return "".join(texts)


def _described(image: Image) -> SampleImage:
    assert image.layout is not None
    width, height = image.size
    return SampleImage(path=image.source.path, width=width, height=height, tokens=image.layout.token_count)


def _side_of_pair(example: Example, sequence_index: int) -> Literal["chosen", "rejected"] | None:
    """Return which reply of a preference pair a sequence belongs to, or None if the example is not a pair."""
    if not example.rejected_sequences:
        return None
    return "chosen" if sequence_index < len(example.chosen) else "rejected"
