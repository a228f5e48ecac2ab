"""The model card of an adapter or a merged model. It may be published, so it names no path of this machine."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from lora_ops.data.sources import as_list
from mlkit_core.store.run_file import CARD_MARK

_SETTINGS = (
    *("objective", "beta", "rank", "alpha", "dropout", "targets", "rslora", "dora", "train_tokens", "lr", "schedule"),
    *("warmup", "weight_decay", "batch_size", "epochs", "max_steps", "max_length", "seed", "dtype", "quantize"),
    *("thinking", "system"),
)
_LOAD_ADAPTER = """from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

adapter = "."  # this folder, or its id on the Hub
model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained({base}), adapter)
tokenizer = AutoTokenizer.from_pretrained(adapter)  # has the chat template that was trained"""
_LOAD_MERGED = """from transformers import AutoModelForCausalLM, AutoTokenizer

name = "."  # this folder, or its id on the Hub
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)"""


def write_model_card(
    staging: Path, folder: Path, base: str, settings: Mapping[str, Any], figures: Mapping[str, float], *,
    merged: bool, multimodal: bool,
) -> None:  # fmt: skip
    """Into `staging`, on its way to `folder`. A README.md that someone wrote there stays."""
    readme = folder / "README.md"
    is_free = not readme.exists() or CARD_MARK.encode() in readme.read_bytes()
    data = {name: list(map(_public, as_list(settings.get(name)))) for name in ("data", "eval_data")}
    metadata = {
        "base_model": None if PurePath(base).is_absolute() else base,
        "base_model_relation": None if PurePath(base).is_absolute() else "finetune" if merged else "adapter",
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
        "datasets": [
            name.partition("@")[0].partition(":")[0] for name in data["data"] if "/" in name and "//" not in name
        ],
        "tags": ["lora", "mlkit", *as_list(settings.get("objective"))],
    }
    share = settings.get("eval_fraction")
    sources = {
        "Training": data["data"],
        "Validation": [f"{share:.0%} of it, split off"] if share else data["eval_data"],
    }
    code = (_LOAD_MERGED if merged else _LOAD_ADAPTER).format(base=json.dumps(_public(base)))
    kind = "merged into" if merged else "for"
    header = yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)
    sections = [
        f"---\n{header}---\n{CARD_MARK}\n# {settings.get('name') or folder.name}",
        f"A LoRA adapter {kind} `{_public(base)}`, whose licence also applies.",
        _table("Data", "Use", {use: names for use, names in sources.items() if names}),
        _table("Results", "Figure", {name: f"{value:.6g}" for name, value in figures.items()}),
        _table(
            "Settings", "Setting", {name: settings[name] for name in _SETTINGS if settings.get(name) not in (None, [])}
        ),
        f"## Loading it\n```python\n{code.replace('CausalLM', 'ImageTextToText') if multimodal else code}\n```",
    ]
    text = "\n\n".join(filter(None, sections)) + "\n"
    (staging / ("README.md" if is_free else "MODEL_CARD.md")).write_text(text, encoding="utf-8")


def _public(source: str) -> str:
    return "standard input" if source == "-" else PurePath(source).name if PurePath(source).is_absolute() else source


def _table(title: str, heading: str, rows: Mapping[str, Any]) -> str:
    def cell(value: Any) -> str:
        return " ".join((", ".join(value) if isinstance(value, list) else str(value)).split()).replace("|", "\\|")

    lines = [f"| {name} | {cell(value)} |" for name, value in rows.items()]
    return "\n".join([f"## {title}", f"| {heading} | Value |", "|---|---|", *lines]) if lines else ""
