"""Choosing the type of the products, and the type that the frozen weights are held in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lora_ops.choices import DType
from mlkit_core.errors import BadInput

SIZES = {"float32": 4, "bfloat16": 2, "float16": 2}


class Precision(NamedTuple):
    products: str
    weights: str


def choose_precision(dtype: DType, weight_dtype: DType, native: str, stored: str | None = None) -> Precision:
    """`native` is the hardware's fastest type, and `stored` the checkpoint's, if it may be kept."""
    products = native if dtype == "auto" else dtype
    if weight_dtype == "auto":
        keeps_stored = dtype == "auto" and products == "float32" and stored in SIZES
        return Precision(products, str(stored) if keeps_stored else products)
    if weight_dtype != products and dtype not in ("auto", "float32"):
        message = f"Weights in {weight_dtype} cannot be multiplied in {dtype}."
        raise BadInput("invalid_argument", message, "Use --dtype float32, or leave one of the two out.")
    return Precision(products if weight_dtype == products else "float32", weight_dtype)


def stored_type(config: Mapping[str, Any]) -> str:
    return str(config.get("dtype") or config.get("torch_dtype")).removeprefix("torch.")


def is_stored_in_4_bits(config: Mapping[str, Any]) -> bool:
    quantization = config.get("quantization_config")
    return isinstance(quantization, Mapping) and bool(quantization.get("load_in_4bit"))
