"""Saves a multimodal model's processor beside an adapter or a merged model, so that `AutoProcessor` loads it there."""

import json
from pathlib import Path

from lora_ops.loading.pretrained import Pretrained
from mlkit_core.outputs.kinds import PROCESSOR_FILES


def write_processor_files(pretrained: Pretrained, image_size: int | None, folder: Path) -> None:
    """Copy the processor's files, with the settings that --image-size has changed."""
    changes = pretrained.image_processor.size_settings(image_size) if image_size and pretrained.spec.multimodal else {}
    for name in PROCESSOR_FILES:
        own = Path(pretrained.image_processor.source, name)
        source = own if own.is_file() else pretrained.find_file(name, offline_ok=True)
        if source is None:
            continue
        content = json.loads(source.read_bytes())
        if name == "preprocessor_config.json":
            content |= changes
        elif "image_processor" in content:
            content["image_processor"] |= changes
        (folder / name).write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
