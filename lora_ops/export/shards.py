"""Merges an adapter into a model that need not fit in memory.

Each of the base model's files gives one merged file, whose tensors have the names that the base model gives them. A
matrix is read, merged by PEFT's own code, written and dropped before the next is read. Tensors that the model does not
use, such as those for multi-token prediction, are carried over.
"""

from collections import defaultdict
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from torch import Tensor
from transformers import PreTrainedModel

from lora_ops.architectures.spec import ModelSpec
from lora_ops.engine.weights.files import StoredTensor, TensorFile
from lora_ops.engine.weights.streamed import holding
from lora_ops.export.tensor_writer import TensorLayout, TensorWriter, shard_paths, write_index
from lora_ops.export.tying import untie_if_adapted
from lora_ops.export.unused_tensors import keys_to_carry_over
from lora_ops.kernels.nf4 import dequantize, quantize
from lora_ops.loading.acceptance import SINGLE_FILE
from lora_ops.loading.adapter_files import PEFT_PREFIX, Adapter, renamed
from lora_ops.loading.adapters import load_adapter, vocabulary_modules
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.model_files import UnreadableInParts, WeightFiles
from lora_ops.loading.placeholders import build_with_placeholders
from lora_ops.loading.pretrained import Pretrained
from lora_ops.loading.quantization import quantizable_names, require_bitsandbytes
from lora_ops.loading.weights import build_skeleton, is_language_model
from lora_ops.overrides import overriding
from mlkit_core.errors import BadInput
from mlkit_core.progress import Progress


class _Destination(NamedTuple):
    """Says where a parameter, or one expert's part of it, is written: in the merged file that replaces `file`."""

    file: TensorFile
    key: str
    layout: TensorLayout


class ShardwiseMerge:
    """Merges an adapter into its base model while the weights are written.

    The constructor builds the model with placeholders for its matrices, and lets PEFT merge everything else.
    `write_weights` then reads, merges and writes the matrices one by one.
    """

    def __init__(self, pretrained: Pretrained, hardware: Hardware) -> None:
        """Prepare the merge. Raise `UnreadableInParts`, with nothing written, if the model must be loaded whole."""
        require_bitsandbytes(hardware)
        if pretrained.adapter:
            _require_mergeable(pretrained.adapter, pretrained.spec)
        skeleton = build_skeleton(pretrained)
        _require_mergeable_in_parts(pretrained, hardware, skeleton)
        self._dtype = hardware.weight_dtype
        self._files = WeightFiles(pretrained, skeleton)
        self._files.require_all_readable()
        base, placeholders = build_with_placeholders(pretrained, skeleton, self._files, self._dtype)
        to_nf4 = quantizable_names(base, hardware, pretrained.spec)
        self._rounded_to_nf4 = {name for name in to_nf4 if is_language_model(name, pretrained.spec)}
        self._unread_names: dict[Tensor, str] = {}
        """This maps each matrix that is still a placeholder to its name in the files."""
        self._pending_layers: dict[Tensor, list[LoraLayer]] = defaultdict(list)
        """This maps each unread matrix to the LoRA layers that will be merged into it when it is written."""

        needed_now = _needed_by_adapter(pretrained, base, placeholders)
        for name, tensor in placeholders.items():
            if tensor.ndim > 1 and tensor not in needed_now:
                self._unread_names[tensor] = name
            else:
                tensor.data = self._base_values(name, tensor.dtype)

        self.model = base
        self.untied_embeddings = False
        if pretrained.adapter:
            adapted = load_adapter(base, pretrained.spec, pretrained.adapter, trainable=False)
            self.untied_embeddings = untie_if_adapted(base)
            self.model = self._merge_all_but_unread(adapted)

    def write_weights(self, folder: Path, progress: Progress) -> None:
        """Write the merged safetensors files into `folder`, with an index if there are several."""
        parameters = self.model.state_dict(keep_vars=True)
        destinations = self._find_destinations(parameters)
        unused = self._unused_tensors(destinations)
        all_destinations = [*chain.from_iterable(destinations.values()), *unused]
        writers = _open_files(folder, self._files.files, all_destinations)

        # Merging a matrix may change its bias too, so the matrices go first.
        matrices = [name for name in destinations if parameters[name] in self._unread_names]
        others = [name for name in destinations if parameters[name] not in self._unread_names]
        for done, name in enumerate(matrices, start=1):
            progress.check_stop()
            self._write_parameter(parameters[name], destinations[name], writers)
            progress.advance(done, len(matrices), unit="weight")
        for name in others:
            progress.check_stop()
            self._write_parameter(parameters[name], destinations[name], writers)
        for destination, stored in unused.items():
            writers[destination.file].write(destination.key, stored.pieces())
        if len(writers) > 1:
            write_index(folder, [writer.path for writer in writers.values()])

    def _merge_all_but_unread(self, adapted: PeftModel) -> PreTrainedModel:
        """Let PEFT merge and remove the whole adapter, except that it merges nothing into a placeholder yet."""
        with ExitStack() as stack:
            for module in adapted.modules():
                if not isinstance(module, LoraLayer):
                    continue
                parameter_name = getattr(module, "parameter_name", "weight")  # A layer on experts names its parameter.
                matrix = getattr(module.get_base_layer(), parameter_name, None)
                if matrix in self._unread_names:
                    self._pending_layers[matrix].append(module)
                    stack.enter_context(overriding(module, merge=lambda *_, **__: None))
            return adapted.merge_and_unload(safe_merge=True)

    def _write_parameter(
        self, tensor: Tensor, destinations: list[_Destination], writers: dict[TensorFile, TensorWriter]
    ) -> None:
        """Write one parameter. If it is a placeholder, it holds its values only for the length of this call."""
        name = self._unread_names.get(tensor)
        if name and len(destinations) == 1 and self._is_unchanged(name, tensor):
            destination = destinations[0]
            writers[destination.file].write(destination.key, self._files.stored(name).pieces())
            return
        with holding({tensor: self._base_values(name, tensor.dtype)} if name else {}):
            for lora_layer in self._pending_layers.pop(tensor, []):
                lora_layer.merge(safe_merge=True)
            sizes = [torch.Size(destination.layout.shape).numel() for destination in destinations]
            parts = tensor.detach().flatten().split(sizes)
            for destination, part in zip(destinations, parts, strict=True):
                writers[destination.file].write(destination.key, [part])

    def _is_unchanged(self, name: str, tensor: Tensor) -> bool:
        """Return whether a matrix can be copied from its file, with nothing to dequantize or merge."""
        is_quantized = name in self._rounded_to_nf4 or self._files.is_4bit(name) or self._files.is_mxfp4(name)
        return not is_quantized and tensor not in self._pending_layers

    def _base_values(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return the values that the adapter was trained on, which under NF4 are those that the 4 bits stand for."""
        values = self._files.dense(name, dtype)
        if name in self._rounded_to_nf4:
            for matrix in values.view(-1, *values.shape[-2:]):
                matrix.copy_(dequantize(*quantize(matrix)))
        return values

    def _find_destinations(self, parameters: dict[str, Tensor]) -> dict[str, list[_Destination]]:
        """Return where each parameter is written. Of parameters that are tied, only those in the files are listed."""
        destinations = {}
        for name, tensor in parameters.items():
            if self._files.has(name):
                destinations[name] = self._destinations_like_base(name, tensor)

        # A head that the adapter has untied from the embeddings is in none of the base model's files.
        placed = {parameters[name] for name in destinations}
        for name, tensor in parameters.items():
            if tensor in placed:
                continue
            if not any(tensor is module.weight for module in vocabulary_modules(self.model).values()):
                raise _unmergeable(f"it adds {name} to the model")
            layout = TensorLayout(tuple(tensor.shape), tensor.dtype)
            destinations[name] = [_Destination(self._files.files[-1], name, layout)]
        return destinations

    def _destinations_like_base(self, name: str, tensor: Tensor) -> list[_Destination]:
        """Return the files and keys that the base model has for a parameter. A MoE's may have one for each expert."""
        # The first part holds the weights themselves. Any others are scales, which dense weights do not have.
        extents = self._files.parts_of(name)[0].extents
        destinations = []
        for extent in extents:
            shape = extent.shape if len(extents) > 1 else tuple(tensor.shape)
            key = extent.name.removesuffix("_blocks")  # An MXFP4 weight is written dense, under its plain name.
            destinations.append(_Destination(extent.file, key, TensorLayout(shape, tensor.dtype)))
        return destinations

    def _unused_tensors(self, destinations: dict[str, list[_Destination]]) -> dict[_Destination, StoredTensor]:
        """Return the tensors of the base model's files that belong to no parameter, and that are carried over."""
        unused_keys = {key for file in self._files.files for key in file.tensors}
        for name in destinations:
            for part in self._files.parts_of(name):
                unused_keys.difference_update(extent.name for extent in part.extents)
        carried_keys = keys_to_carry_over(unused_keys)

        unused = {}
        for file in self._files.files:
            for key, stored in file.tensors.items():
                if key in carried_keys:
                    layout = TensorLayout.of_unused(stored, self._dtype)
                    unused[_Destination(file, key, layout)] = stored
        return unused


def _require_mergeable(adapter: Adapter, spec: ModelSpec) -> None:
    """Raise for an adapter that no model of the base model's own shape is equal to."""
    if adapter.config.get("layer_replication"):
        raise _unmergeable("its layer_replication adds layers to the model")
    if adapter.config.get("alora_invocation_tokens"):
        raise _unmergeable("it is an activated LoRA (aLoRA), which acts on only some of the tokens")
    if not spec.exact:
        return
    keys = _adapter_keys(adapter, spec)
    for name, linear in spec.named_linears(vocabulary=True):
        if f"{name}.lora_B.bias" in keys and not linear.bias:
            raise _unmergeable(f"it has a lora_bias, and {name} has no bias to add that to")


def _unmergeable(reason: str) -> BadInput:
    hint = "Load it with PEFT beside its base model, as mlkit's eval, predict and sessions do."
    return BadInput("bad_adapter", f"The adapter cannot be merged, because {reason}.", hint)


def _require_mergeable_in_parts(pretrained: Pretrained, hardware: Hardware, skeleton: PreTrainedModel) -> None:
    """Raise `UnreadableInParts` for a model or an adapter that only a merge in memory gets right."""
    if pretrained.adapter and pretrained.adapter.initializes_from_base_weights:
        raise UnreadableInParts("the adapter's initialization changes the base weights as it loads")
    if not type(skeleton).__module__.startswith("transformers."):
        raise UnreadableInParts("the model has its own Python code")
    if hardware.quantize == "nf4" and pretrained.spec.not_fused_because:
        raise UnreadableInParts("only transformers knows how it quantizes this architecture")


def _needed_by_adapter(pretrained: Pretrained, base: PreTrainedModel, placeholders: dict[str, Tensor]) -> set[Tensor]:
    """Return the matrices that PEFT copies, resizes or overwrites as it loads the adapter."""
    if not pretrained.adapter:
        return set()
    keys = _adapter_keys(pretrained.adapter, pretrained.spec)
    saved_whole = {key.replace(".base_layer", "") for key in keys}
    needed = {tensor for name, tensor in placeholders.items() if name in saved_whole}
    vocabulary = vocabulary_modules(base)
    changes_vocabulary = any(key.startswith(f"{name}.") for name in vocabulary for key in keys)
    if changes_vocabulary:
        needed |= {cast(Tensor, module.weight) for module in vocabulary.values()}
    return needed


def _adapter_keys(adapter: Adapter, spec: ModelSpec) -> set[str]:
    """Return the names of the adapter's tensors, as the base model's modules would have them."""
    return {renamed(key, spec).removeprefix(PEFT_PREFIX) for key in adapter.shapes}


def _open_files(
    folder: Path, sources: list[TensorFile], destinations: list[_Destination]
) -> dict[TensorFile, TensorWriter]:
    """Start a merged file for each of the base model's files that has any tensor left."""
    layouts: dict[TensorFile, dict[str, TensorLayout]] = defaultdict(dict)
    for destination in destinations:
        layouts[destination.file][destination.key] = destination.layout
    used_sources = [source for source in sources if source in layouts]
    paths = [folder / SINGLE_FILE] if len(used_sources) == 1 else shard_paths(folder, len(used_sources))
    return {source: TensorWriter(path, layouts[source]) for source, path in zip(used_sources, paths, strict=True)}
