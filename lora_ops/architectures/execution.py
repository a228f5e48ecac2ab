"""Decides on which path and in which dtypes a model runs, for `plan`, `train`, `eval` and `optimize_model` alike."""

import warnings
from typing import NamedTuple

from lora_ops.architectures.lora import LoraSpec
from lora_ops.architectures.spec import ModelSpec
from lora_ops.choices import DType, EnginePath
from mlkit_core.errors import BadInput
from mlkit_core.spelling import flag

DTYPE_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


class Precision(NamedTuple):
    """Holds the names of the two dtypes that a model runs in."""

    dtype: str
    """This is the compute dtype, which the matmuls and the activations have."""
    weight_dtype: str
    """The frozen weights that are not quantized are held in this dtype."""

    def upcast(self) -> "Precision":
        """Return the same precision, but with the weights held in the compute dtype."""
        return Precision(self.dtype, self.dtype)


class Execution(NamedTuple):
    """Holds the path that a model takes through the engine, the reason for it, and the dtypes."""

    path: EnginePath
    reason: str
    precision: Precision


def choose_execution(spec: ModelSpec, lora: LoraSpec | None, precision: Precision) -> Execution:
    """Return the fastest path that the model's config and the adapter allow.

    The loaded model can still rule out the fused path later, for example because a layer has a hook.
    """
    if spec.own_loss_because:
        return Execution("stock", spec.own_loss_because, precision.upcast())
    if spec.not_fused_because:
        return Execution("general", spec.not_fused_because, precision.upcast())
    if lora and lora.dora:
        return Execution("general", "the adapter uses DoRA", precision.upcast())

    # Only the hand-derived blocks can upcast a weight for one matmul. A module computes in its weights' dtype.
    adapter_calls_modules = lora is not None and lora.changes_vocabulary(spec)
    if spec.per_layer_projection or adapter_calls_modules:
        precision = precision.upcast()
    return Execution("fused", f"the {spec.family} architecture has a hand-derived backward pass", precision)


def choose_precision(dtype: DType, weight_dtype: DType, native: str, spec: ModelSpec) -> Precision:
    """Return the dtypes for what the user asked for, given that `native` is the hardware's fastest dtype.

    For a family that overflows in float16, `auto` takes float32 in its place, and an explicit float16 gets a warning.
    """
    compute_dtype = native if dtype == "auto" else dtype
    overflows = compute_dtype == "float16" and spec.overflows_in_float16
    avoids_float16 = overflows and dtype == "auto"
    if avoids_float16:
        compute_dtype = "float32"
        warnings.warn(
            f"The {spec.family} architecture is known to overflow in float16, and this GPU has no bfloat16. "
            "mlkit therefore computes in float32, which is slower and takes more memory.",
            stacklevel=2,
        )
    elif overflows:
        warnings.warn(
            f"The {spec.family} architecture is known to overflow in float16, so its losses and logits may not be "
            f"finite. Use {flag('--dtype', 'float32')} or {flag('--dtype', 'bfloat16')}.",
            stacklevel=2,
        )

    if weight_dtype == "auto":
        is_stored_in_16_bits = spec.stored_dtype in ("bfloat16", "float16")
        can_keep_stored_dtype = dtype == "auto" and compute_dtype == "float32" and is_stored_in_16_bits
        # With 16-bit weights, a scaled embedding module rounds its output to 16 bits, as it does in a bfloat16 run.
        # That is a fair price where float32 only stands in for float16, since the model might not fit otherwise.
        is_exact_enough = avoids_float16 or not spec.scaled_embedding_module
        if can_keep_stored_dtype and is_exact_enough:
            return Precision(compute_dtype, str(spec.stored_dtype))
        return Precision(compute_dtype, compute_dtype)

    if weight_dtype == compute_dtype:
        return Precision(compute_dtype, weight_dtype)
    # Weights in another dtype than the compute dtype can only be upcast to float32.
    if dtype not in ("auto", "float32"):
        message = f"Weights in {weight_dtype} cannot be used with the compute dtype {dtype}."
        hint = f"Use {flag('--dtype', 'float32')}, or leave out either {flag('--dtype')} or {flag('--weight-dtype')}."
        raise BadInput("invalid_argument", message, hint)
    return Precision("float32", weight_dtype)
