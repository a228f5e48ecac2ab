"""Runs one stage of the GPU check in this process. A stage is a function that takes a `Stage`, and fails by raising."""

import json
import pkgutil
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from peft import PeftModel
    from transformers import PreTrainedModel

TINY_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 1024,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@dataclass
class Stage:
    """Tells a stage where and at what size to run, and writes what it reports to `outcome.json` in its folder."""

    folder: Path
    rehearsal: bool
    """In a rehearsal, the stage runs on a CPU at a tiny size."""
    metrics: dict[str, Any] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        """Return the config values that replace Llama-8B's. There are none outside a rehearsal."""
        return TINY_SIZES if self.rehearsal else {}

    @property
    def half_dtype_name(self) -> str:
        """Return the 16-bit dtype to run in. The interpreter and GPUs older than Ampere have no bfloat16."""
        import torch

        from lora_ops.loading.hardware import native_dtype

        return "float16" if self.rehearsal else native_dtype(torch.device("cuda"))

    @property
    def half_dtype(self) -> "torch.dtype":
        """Return the torch dtype that `half_dtype_name` names."""
        import torch

        return getattr(torch, self.half_dtype_name)

    def layers_of(self, preset: str, layers: list[int], tiny_family: str, **changes: Any) -> "PreTrainedModel":
        """Build these layers of a preset with random weights, or in a rehearsal a tiny model of a family.

        The layers have their real widths. The vocabulary is small, so that the head takes little time and memory.
        """
        from benchmarks.models import random_model
        from benchmarks.timing import DEVICE
        from tests.models import FAMILIES, tiny_model

        if self.rehearsal:
            return tiny_model(tiny_family, **FAMILIES[tiny_family]).to(self.half_dtype)
        return random_model(preset, layers, self.half_dtype, DEVICE, vocab_size=8192, **changes)

    def report(self, **metrics: Any) -> None:
        """Add metrics to the stage's outcome, and save them at once in case the stage is cut short."""
        self.metrics |= metrics
        self.write()

    def skip(self, reason: str) -> None:
        """Mark the stage as skipped, and end the process."""
        self.write(status="skipped", reason=reason)
        sys.exit()

    def write(self, **outcome: str) -> None:
        """Replace `outcome.json` atomically with these fields and the metrics so far."""
        partial = self.folder / "outcome.partial"
        partial.write_text(json.dumps({**outcome, "figures": self.metrics}))
        partial.replace(self.folder / "outcome.json")


def with_default_adapter(base: "PreTrainedModel") -> "PeftModel":
    """Add the adapter that `optimize train` would by default, with a random B so that A has a gradient."""
    from benchmarks.recipe import RANK
    from lora_ops.architectures.lora import LoraSpec
    from lora_ops.architectures.registry import describe
    from lora_ops.loading.adapters import lora_config
    from tests.models import with_trained_adapter

    config = lora_config(base, describe(base.config.to_dict()), LoraSpec(rank=RANK))
    return with_trained_adapter(base, config, std=0.01)


def main(name: str, folder: str, rehearsal: str) -> None:
    """Run the stage called MODULE.FUNCTION. The arguments come from a command line, so `rehearsal` is text."""
    stage = Stage(Path(folder), rehearsal == "True")
    try:
        module, function = name.split(".")
        run_stage = pkgutil.resolve_name(f"{__package__}.{module}:{function}")
        run_stage(stage)
    except Exception as error:  # noqa: BLE001 - Any failure goes into the report.
        traceback.print_exc()
        stage.write(status="failed", reason=f"{type(error).__name__}: {error}"[:500])
    else:
        stage.write(status="passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
