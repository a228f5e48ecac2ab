"""The process of one stage: a function of a `Stage`, which fails by raising."""

import json
import pkgutil
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "vocab_size": 1024,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


@dataclass
class Stage:
    folder: Path
    rehearsal: bool
    figures: dict[str, Any] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        """What differs from Llama-8B's widths."""
        return TINY if self.rehearsal else {}

    @property
    def half(self) -> str:
        """The 16-bit dtype to run in. The interpreter and GPUs older than Ampere have no bfloat16."""
        import torch

        from lora_ops.loading.hardware import native_dtype

        return "float16" if self.rehearsal else native_dtype(torch.device("cuda"))

    def report(self, **figures: Any) -> None:
        self.figures |= figures
        self.write()

    def skip(self, reason: str) -> None:
        self.write(status="skipped", reason=reason)
        sys.exit()

    def write(self, **outcome: str) -> None:
        partial = self.folder / "outcome.partial"
        partial.write_text(json.dumps({**outcome, "figures": self.figures}))
        partial.replace(self.folder / "outcome.json")


def main(name: str, folder: str, rehearsal: str) -> None:
    stage = Stage(Path(folder), rehearsal == "True")
    try:
        pkgutil.resolve_name(f"{__package__}.{name.replace('.', ':')}")(stage)
    except Exception as error:  # noqa: BLE001 - the report is the place for it
        traceback.print_exc()
        stage.write(status="failed", reason=f"{type(error).__name__}: {error}"[:500])
    else:
        stage.write(status="passed")


if __name__ == "__main__":
    main(*sys.argv[1:])
