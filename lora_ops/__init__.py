"""LoRA fine-tuning in little memory, with exact gradients."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lora_ops.engine.patch import optimize_model

__all__ = ["optimize_model"]


def __getattr__(name: str) -> Any:
    # Deferred, so that the commands which need no torch can import this package.
    if name == "optimize_model":
        from lora_ops.engine.patch import optimize_model

        return optimize_model
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
