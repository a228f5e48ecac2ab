"""Reads a model's safetensors files one parameter at a time, by the names that the model's modules use.

Only the headers are read at first. A tensor's values are read when they are asked for.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.hub import cached_files

from lora_ops.engine.weights.files import StoredTensor, TensorFile
from lora_ops.kernels.nf4 import dequantize
from lora_ops.loading.acceptance import INDEX_FILE, SINGLE_FILE
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.renaming import tensors_by_parameter_name
from lora_ops.loading.weights import missing_weights
from mlkit_core.errors import BadInput

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState


_QUANT_STATE_PARTS = (
    "absmax",
    "quant_map",
    "nested_absmax",
    "nested_quant_map",
    "quant_state.bitsandbytes__nf4",
    "quant_state.bitsandbytes__fp4",
)
"""bitsandbytes stores these tensors beside a 4-bit weight, as WEIGHT.absmax and so on."""


class UnreadableInParts(Exception):
    """Only transformers can load this model, and only all at once. The message says why, as a clause."""


class WeightFiles:
    """Gives access to a checkpoint's tensors by parameter name, whether they are dense, 4-bit or MXFP4."""

    def __init__(self, pretrained: Pretrained, skeleton: PreTrainedModel) -> None:
        """Download the files if need be, and read their headers. `skeleton` is the model on the meta device."""
        storage = pretrained.spec.storage
        if not storage.is_readable_in_parts:
            raise UnreadableInParts(f"the weights are in the {storage.name} format")
        with pretrained.loading("weights"):
            self.files = [TensorFile(path) for path in weight_files(pretrained)]
        self._model_name = pretrained.name
        self._shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        self.tensors, self._computed = tensors_by_parameter_name(self.files, skeleton)

    def require_all_readable(self) -> None:
        """Raise `UnreadableInParts` if transformers computes any parameter as it loads."""
        for name in sorted(self._computed):
            self.stored(name)

    def has(self, name: str) -> bool:
        """Return whether the files hold this parameter in any form."""
        return name in self.tensors or name in self._computed or self.is_mxfp4(name)

    def is_4bit(self, name: str) -> bool:
        """Return whether the parameter is stored in bitsandbytes' 4 bits."""
        return f"{name}.absmax" in self.tensors

    def is_mxfp4(self, name: str) -> bool:
        """Return whether the parameter is stored as MXFP4 blocks and scales."""
        return f"{name}_blocks" in self.tensors

    def stored(self, name: str) -> StoredTensor:
        """Return a parameter as the files hold it, which for a 4-bit weight is its packed bytes."""
        if name in self._computed:
            raise UnreadableInParts(f"transformers computes {name} from the files' tensors as it loads them")
        if name not in self.tensors:
            raise missing_weights(self._model_name, name)
        stored = self.tensors[name]
        shape = self._shapes[name]
        is_stacked = len(stored.extents) > 1 and stored.numel == torch.Size(shape).numel()
        if is_stacked:
            return StoredTensor(stored.extents, shape, stored.dtype)
        if stored.shape != shape and not self.is_4bit(name):
            message = f"In {self._model_name}, {name} has the shape {stored.shape}, and config.json asks for {shape}."
            raise BadInput("bad_model", message, "Give a model whose config.json belongs to its weights.")
        return stored

    def parts_of(self, name: str) -> list[StoredTensor]:
        """Return every tensor that a parameter is read from, the scales of a quantized one included."""
        keys = [name, f"{name}_blocks", f"{name}_scales"]
        keys += [f"{name}.{part}" for part in _QUANT_STATE_PARTS]
        return [self.tensors[key] for key in keys if key in self.tensors]

    def quant_state(self, name: str, device: torch.device) -> "QuantState":
        """Return the scales of a 4-bit parameter, on `device`."""
        return read_quant_state(self.tensors, name, device)

    def matrices(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """Yield a weight's dense values on the host: the matrix itself, or one for each of a MoE's experts."""
        if self.is_mxfp4(name):
            from transformers.integrations.mxfp4 import convert_moe_packed_tensors

            blocks = self.tensors[f"{name}_blocks"].read()
            scales = self.tensors[f"{name}_scales"].read()
            for expert_blocks, expert_scales in zip(blocks.split(1), scales.split(1), strict=True):
                yield convert_moe_packed_tensors(expert_blocks, expert_scales)[0].to(dtype)
        elif self.is_4bit(name):
            yield dequantize(self.stored(name).read(), self.quant_state(name, torch.device("cpu"))).to(dtype)
        else:
            stored = self.stored(name).to(dtype)
            matrix_shape = torch.Size(stored.shape[-2:])
            for piece in stored.pieces(matrix_shape.numel()):
                yield piece.view(matrix_shape)

    def dense(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return a parameter's values on the host, however they are stored."""
        if not (self.is_mxfp4(name) or self.is_4bit(name)):
            return self.stored(name).to(dtype).read()
        values = torch.empty(self._shapes[name], dtype=dtype)
        targets = values.view(-1, *values.shape[-2:])  # (matrices, rows, columns)
        for target, matrix in zip(targets, self.matrices(name, dtype), strict=True):
            target.copy_(matrix)
        return values

    def are_equal(self, first: str, second: str) -> bool:
        """Return whether two parameters have the same values, reading them a piece at a time."""
        pairs = zip(self.stored(first).pieces(), self.stored(second).pieces(), strict=True)
        return all(torch.equal(one, other.to(one.dtype)) for one, other in pairs)


def read_quant_state(tensors: dict[str, StoredTensor], name: str, device: torch.device) -> "QuantState":
    """Return the scales of the 4-bit weight `name`, as bitsandbytes' `QuantState`."""
    from bitsandbytes.functional import QuantState

    parts = {part: tensors[f"{name}.{part}"].read() for part in _QUANT_STATE_PARTS if f"{name}.{part}" in tensors}
    return QuantState.from_dict(parts, device)


def weight_files(pretrained: Pretrained) -> list[Path]:
    """Return the files that transformers would load, downloading them if need be. A single file wins over an index."""
    configured_name = getattr(pretrained.config, "transformers_weights", None)
    candidates = [configured_name] if configured_name else [SINGLE_FILE, INDEX_FILE]
    for name in candidates:
        path = pretrained.find_file(name)
        if path is None:
            continue
        if not name.endswith(".index.json"):
            return [path]
        weight_map = json.loads(path.read_bytes())["weight_map"]
        shard_names = sorted(set(weight_map.values()))
        return [Path(shard) for shard in cached_files(pretrained.name, shard_names, revision=pretrained.commit)]
    raise OSError(f"it has neither {SINGLE_FILE} nor {INDEX_FILE}")
