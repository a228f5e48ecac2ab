"""Writes the model card of an adapter or a merged model. It may be published, so it names no local path."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import yaml

from lora_ops.architectures.spec import MoeSpec
from lora_ops.data.sources import as_list
from lora_ops.export.loading_code import BaseModel, loading_code
from lora_ops.loading.pretrained import Pretrained
from mlkit_core.store.run_file import RecordedRun
from mlkit_core.text import printable

_SHOWN_SETTINGS = (
    "objective",
    "beta",
    "rank",
    "alpha",
    "dropout",
    "targets",
    "rslora",
    "dora",
    "train_tokens",
    "lr",
    "schedule",
    "warmup",
    "weight_decay",
    "batch_size",
    "epochs",
    "max_steps",
    "max_length",
    "image_size",
    "seed",
    "dtype",
    "quantize",
    "thinking",
    "system",
)
_SHOWN_IF_SAMPLED = ("reward", "reward_weights", "teacher", "group_size", "max_tokens", "temperature")
_MARKUP = re.compile(
    r"""
      [\\`*\[\]<>|~&$\#!]           # These are always special.
    | (?<![^\W_])_ | _(?![^\W_])    # An underscore is special unless it is within a word.
    | (?<=\w):(?=//) | (?<=www)\.   # A bare URL would become a link.
    """,
    re.VERBOSE,
)
"""This matches each character that Markdown, HTML or the Hub's maths could act on."""
_QUANTIZED_EXPERTS_NOTE = (
    "The adapter was trained with the experts in 4 bits too, which transformers cannot load. So this code's replies "
    "may differ from the trained model's. The model that `mlkit optimize merge` writes gives the same ones."
)


def write_model_card(
    folder: Path, name: str, pretrained: Pretrained, settings: Mapping[str, Any], run: RecordedRun, *, merged: bool
) -> None:
    """Write the card into `folder`. Its title is `name`, unless the settings give the run a name."""
    spec = pretrained.spec
    base = BaseModel(
        name=pretrained.name,
        revision=pretrained.commit,
        multimodal=spec.multimodal,
        has_chat_template=bool(pretrained.tokenizer.chat_template),
        is_mxfp4=spec.storage.reading == "mxfp4",
    )
    text = model_card(base, {**settings, "name": settings.get("name") or name}, run, merged)
    has_experts = any(isinstance(body, MoeSpec) for body in spec.bodies)
    if has_experts and settings.get("quantize") == "nf4" and not merged:
        text += f"\n{_QUANTIZED_EXPERTS_NOTE}\n"
    (folder / "README.md").write_text(text, encoding="utf-8")


def model_card(base: BaseModel, settings: Mapping[str, Any], run: RecordedRun, merged: bool) -> str:
    """Return a card's text: the Hub's metadata, the data, the results, the settings and code that loads the model."""
    header = yaml.safe_dump(_hub_metadata(base, settings, run, merged), sort_keys=False)
    base = base._replace(name=public_name(base.name))
    relation = "merged into" if merged else "for"
    revision = f" at revision `{base.revision}`" if base.revision else ""
    parent_rows = [_parent_cells(parent) for parent in run.parents]
    result_rows = [(name, f"{value:.6g}") for name, value in run.figures.items()]
    sections = [
        f"---\n{header}---\n# {_escaped(settings.get('name', ''))}",
        f"A LoRA adapter {relation} {_escaped(base.name)}{revision}, whose licence also applies.",
        _table("Data", ("Use", "Value"), _data_rows(settings)),
        _table("Earlier training", ("Adapter", "Task", "Objective", "Data", "Results"), parent_rows),
        _table("Results", ("Figure", "Value"), result_rows),
        _table("Settings", ("Setting", "Value"), _setting_rows(settings)),
        f"## Loading it\n{_code_block(loading_code(base, settings, merged))}",
    ]
    return "\n\n".join(section for section in sections if section) + "\n"


def _hub_metadata(base: BaseModel, settings: Mapping[str, Any], run: RecordedRun, merged: bool) -> dict[str, Any]:
    """Return the card's YAML header. It names the base model and the data only if they are on the Hub."""
    metadata: dict[str, Any] = {}
    if not PurePath(base.name).is_absolute():
        metadata["base_model"] = base.name
        metadata["base_model_relation"] = "finetune" if merged else "adapter"
    metadata["library_name"] = "transformers" if merged else "peft"
    metadata["pipeline_tag"] = "image-text-to-text" if base.multimodal else "text-generation"
    earlier_data = [source for parent in run.parents for source in parent.get("data", [])]
    if datasets := _hub_datasets(earlier_data + _public_names(settings.get("data"))):
        metadata["datasets"] = datasets
    metadata["tags"] = ["lora", "mlkit", *as_list(settings.get("objective"))]
    return metadata


def _setting_rows(settings: Mapping[str, Any]) -> list[tuple[str, Any]]:
    shown = {name: settings.get(name) for name in _SHOWN_SETTINGS}
    if settings.get("reward") or settings.get("teacher"):
        shown |= {name: settings.get(name) for name in _SHOWN_IF_SAMPLED}
        shown["reward"] = _public_names(settings.get("reward"))
        shown["teacher"] = _public_names(settings.get("teacher"))
    return [(name, value) for name, value in shown.items() if value not in (None, [])]


def _data_rows(settings: Mapping[str, Any]) -> list[tuple[str, list[str]]]:
    """Return the rows of the table that names the training and validation data."""
    training_data = _public_names(settings.get("data"))
    validation_data = _public_names(settings.get("eval_data"))
    if fraction := settings.get("eval_fraction"):
        validation_data = [f"{fraction:.0%} of it, split off"]
    rows = [("Training", training_data), ("Validation", validation_data)]
    return [(use, names) for use, names in rows if names]


def _public_names(sources: str | list[str] | None) -> list[str]:
    return [public_name(source) for source in as_list(sources)]


def public_name(source: str) -> str:
    """Return a Hub id as it is, and of a path only its last part."""
    if source == "-":
        return "standard input"
    return PurePath(source).name if PurePath(source).is_absolute() else source


def _hub_datasets(sources: list[str]) -> list[str]:
    """Return the id of each Hub dataset among the sources once, without its `:config` and `@split`."""
    dataset_ids = []
    for source in sources:
        is_on_hub = "/" in source and "//" not in source
        dataset_id = source.partition("@")[0].partition(":")[0]
        if is_on_hub and dataset_id not in dataset_ids:
            dataset_ids.append(dataset_id)
    return dataset_ids


def _parent_cells(parent: Mapping[str, Any]) -> list[Any]:
    """Return the table cells for an earlier adapter that this one continues."""
    cells = [parent.get(key) or "" for key in ("adapter", "task_id", "objective", "data")]
    metrics = [f"{name} {value:.6g}" for name, value in parent.get("figures", {}).items()]
    return [*cells, metrics]


def _table(title: str, headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return a section with a Markdown table, or an empty text if there are no rows."""
    if not rows:
        return ""
    lines = [f"## {title}", f"| {' | '.join(headings)} |", "|---" * len(headings) + "|"]
    for row in rows:
        cells = [_escaped(value) for value in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _escaped(value: Any) -> str:
    """Return the value on one line, escaped so that it shows as it was typed."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    one_line = printable(" ".join(text.split()))
    return _MARKUP.sub(lambda match: "\\" + match[0], one_line)


def _code_block(code: str) -> str:
    """Return the code in a fence that is longer than any run of backticks in it, so that none of them can end it."""
    longest_run = max(len(run) for run in re.findall("`*", code))
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}python\n{code}\n{fence}"
