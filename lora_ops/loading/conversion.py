"""Converts, once, the weights that cannot be streamed in the form in which their files hold them.

Weights are quantized to NF4, or dequantized from MXFP4, one at a time and each into a file of its own in the weight
cache. So the model is never in memory, and a conversion that is interrupted continues where it stopped.
"""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from filelock import Timeout
from safetensors.torch import save_file
from torch import Tensor

from lora_ops.engine.weights.files import FileStamp, StoredTensor, TensorFile
from lora_ops.kernels.nf4 import quantize
from lora_ops.loading.hardware import Hardware
from lora_ops.loading.model_files import WeightFiles, read_quant_state
from lora_ops.loading.quantization import NF4_BYTES_PER_VALUE
from lora_ops.loading.weight_cache import Description, claim_folder
from mlkit_core.errors import Failed
from mlkit_core.files import staged
from mlkit_core.locks import named_lock
from mlkit_core.progress import Progress
from mlkit_core.spelling import command, flag
from mlkit_core.units import format_bytes

if TYPE_CHECKING:
    from bitsandbytes.functional import QuantState

WEIGHT = "weight"
"""A file holds its weight under this name, and the scales of matrix N under WEIGHT.N. Each expert is one matrix."""
WAITING_SECONDS = 1
_CONVERT_AGAIN = "Resume the run, or repeat the command. mlkit then converts that weight again."


class Converted(NamedTuple):
    """A weight that is ready to be streamed: where its bytes are, and how to dequantize them."""

    stored: StoredTensor
    quant_states: list["QuantState"]
    """These are the scales of each matrix, on the device. The list is empty unless the weight is quantized."""


class ConvertedWeights:
    """Reads and writes one model's weights in the cache. They cannot be cleared while this object lives."""

    def __init__(self, model_name: str, files: WeightFiles, hardware: Hardware) -> None:
        self._files = files
        self._hardware = hardware
        weight_dtype = hardware.execution.precision.weight_dtype
        form = "nf4" if hardware.quantize == "nf4" else weight_dtype
        description = Description(model=model_name, form=form, weight_dtype=weight_dtype, device=hardware.device.type)
        source_stamps = repr([(file.path.name, file.stamp) for file in files.files])
        self._claim = claim_folder(description, source_stamps)

    def convert(self, weights: Mapping[str, Tensor], to_nf4: set[str], progress: Progress) -> dict[str, Converted]:
        """Return these weights from the cache, after converting those that it lacks. `weights` gives their shapes."""
        paths = {name: self._path(name, name in to_nf4) for name in weights}
        with self._as_only_writer(list(paths.values()), progress):
            missing = [name for name, path in paths.items() if not _is_as_written(path)]
            if missing:
                self._announce({name: weights[name] for name in missing}, to_nf4, progress)
            else:
                progress.note(f"Using the converted weights in {self._claim.folder}")
            for done, name in enumerate(missing, start=1):
                progress.check_stop()
                if name in to_nf4:
                    self._write(paths[name], self._quantize(name, weights[name]))
                else:
                    self._write(paths[name], self._dequantize_mxfp4(name))
                progress.advance(done, len(missing), unit="weight")
            self._claim.mark_complete()
        return {name: self._read(path) for name, path in paths.items()}

    @contextmanager
    def _as_only_writer(self, paths: list[Path], progress: Progress) -> Iterator[None]:
        """Wait for any other run or rank that is converting the same model, and show how far it has got."""
        lock = named_lock(f"converting {self._claim.folder}")
        shown = None
        with ExitStack() as stack:
            while not lock.is_locked:
                try:
                    stack.enter_context(lock.acquire(timeout=WAITING_SECONDS))
                except Timeout:
                    progress.check_stop()
                    if shown is None:
                        progress.note("Waiting for another process, which is converting the same weights")
                    done = sum(path.exists() for path in paths)
                    if done != shown:
                        progress.advance(done, len(paths), unit="weight")
                    shown = done
            yield

    def _path(self, name: str, in_nf4: bool) -> Path:
        form = "nf4" if in_nf4 else "dense"
        return self._claim.folder / f"{name}.{form}.safetensors"

    def _announce(self, weights: Mapping[str, Tensor], to_nf4: set[str], progress: Progress) -> None:
        """Say what is about to be written, or raise if the disk has no room for it."""
        folder = self._claim.folder
        needed = 0.0
        for name, weight in weights.items():
            bytes_per_value = NF4_BYTES_PER_VALUE if name in to_nf4 else self._hardware.weight_dtype.itemsize
            needed += weight.numel() * bytes_per_value
        free = shutil.disk_usage(folder).free
        if needed > free:
            message = f"The converted weights take {format_bytes(needed)}, and {folder} has {format_bytes(free)} free."
            hint = (
                "Free some space, or set MLKIT_HOME to a larger disk. "
                f"{command('optimize cache')} {flag('--clear')} removes the weights that were converted earlier."
            )
            raise Failed("disk_full", message, hint)
        work = "Quantizing the weights to NF4" if to_nf4 else "Dequantizing the MXFP4 weights"
        progress.note(f"{work}, once: {format_bytes(needed)} go to {folder}, which {command('optimize cache')} lists")

    def _quantize(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Return the tensors of one weight's NF4 file. `weight` only gives the shape."""
        tensors = {}
        packed_matrices = []
        for number, matrix in enumerate(self._files.matrices(name, self._hardware.weight_dtype)):
            packed, state = quantize(matrix.to(self._hardware.device))
            packed_matrices.append(packed.cpu())
            for part, values in state.as_dict(packed=True).items():
                tensors[f"{WEIGHT}.{number}.{part}"] = values.to("cpu", copy=True)
        # A linear module holds its bytes as a column, and a MoE holds a row of them for each expert.
        tensors[WEIGHT] = packed_matrices[0] if weight.ndim == 2 else torch.stack(packed_matrices).squeeze(2)
        return tensors

    def _dequantize_mxfp4(self, name: str) -> dict[str, Tensor]:
        return {WEIGHT: self._files.dense(name, self._hardware.weight_dtype)}

    def _write(self, path: Path, tensors: dict[str, Tensor]) -> None:
        """Write a weight's file, and then the stamp that marks it as finished and untouched."""
        with staged(path.parent) as staging:
            save_file(tensors, staging / path.name)
        _stamp_file(path).write_text(_stamp(path), encoding="utf-8")

    def _read(self, path: Path) -> Converted:
        tensors = TensorFile(path, hint_if_changed=_CONVERT_AGAIN).tensors
        matrix_count = sum(name.endswith(".absmax") for name in tensors)
        device = self._hardware.device
        states = [read_quant_state(tensors, f"{WEIGHT}.{number}", device) for number in range(matrix_count)]
        return Converted(tensors[WEIGHT], states)


def _is_as_written(path: Path) -> bool:
    """Return whether the file exists, and nothing has touched it since it was converted."""
    try:
        return _stamp_file(path).read_text(encoding="utf-8") == _stamp(path)
    except (FileNotFoundError, UnicodeError):
        return False


def _stamp(path: Path) -> str:
    """Return a text that changes whenever the file does."""
    return repr(FileStamp.of(path.stat()))


def _stamp_file(path: Path) -> Path:
    return path.with_suffix(".stamp")
