"""Handles `optimize export`, which writes a GGUF file and a companion file beside it.

The companion of a merged model is Ollama's Modelfile. That of an adapter is its chat template, if it has one.
"""

import os
import shlex
import tempfile
from pathlib import Path

from lora_ops.choices import CONVERTER_TYPES, GgufType
from lora_ops.commands.requests import ExportRequest
from lora_ops.commands.results import ExportResult
from lora_ops.export import llama_cpp
from lora_ops.launch.output import Inputs, require_writable
from lora_ops.launch.recorded import quantization_for
from lora_ops.loading.pretrained import Pretrained, find_pretrained
from mlkit_core.confinement import permitted
from mlkit_core.errors import BadInput
from mlkit_core.files import STAGING, sole_writer, staged
from mlkit_core.idempotency import idempotent
from mlkit_core.outputs.publishing import other_names
from mlkit_core.outputs.records import remember, remembered
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag


@idempotent(ExportResult)
def export(request: ExportRequest, progress: Progress) -> ExportResult:
    """Convert the merged model or the adapter to GGUF. Nothing reaches the output folder unless that succeeds."""
    pretrained = find_pretrained(request.model, request.adapter, request.trust_remote_code, request.revision)
    is_merged = request.format == "gguf"
    gguf, companion = _output_paths(request.output, is_merged)
    if not is_merged and not pretrained.adapter:
        message = f"{flag('--format', 'gguf-adapter')} needs {flag('--adapter')}."
        raise BadInput("missing_argument", message, "Give the adapter to export.")
    _require_llama_cpp(request.gguf_type, is_merged)
    inputs = Inputs.of(pretrained)
    inputs.require_outside(gguf)
    inputs.require_kept([gguf])
    folder = gguf.parent
    require_writable(folder, overwrite=True)

    files = [gguf]
    with sole_writer(folder), progress.collecting_warnings() as warnings:
        _require_replaceable(gguf, companion, request.overwrite)
        projector = _projector_of(gguf)
        if is_merged and os.path.lexists(projector):
            _require_replaceable(projector, companion, request.overwrite)
        # The scratch folder is on the output's disk, because the merged weights may be more than /tmp holds.
        with staged(folder) as staging, tempfile.TemporaryDirectory(dir=folder / STAGING) as scratch:
            companion_text = _convert(request, pretrained, staging / gguf.name, Path(scratch), progress)
            if companion_text:
                companion = _free_companion_path(companion, gguf, companion_text, progress)
                (staging / companion.name).write_text(companion_text, encoding="utf-8")
            has_projector = (staging / projector.name).exists()
        if companion_text:
            files.append(companion)
            remember(folder, [companion.name])
        if has_projector:
            files.append(projector)
        elif is_merged and os.path.lexists(projector):
            progress.warn(f"{projector} is from an earlier export, and may not belong to this model.")
        if companion_text and not is_merged:
            server_option = f"--chat-template-file {shlex.quote(str(companion))}"
            progress.note(f"A GGUF adapter has no chat template: pass llama-server {server_option}")
    return ExportResult(
        files=[str(path) for path in files],
        format=request.format,
        gguf_type=request.gguf_type,
        size_bytes=gguf.stat().st_size,
        model=pretrained.name,
        warnings=warnings,
    )


def _output_paths(output: str, is_merged: bool) -> tuple[Path, Path]:
    """Return the paths of the GGUF and of its companion. `output` is either the GGUF itself or a folder for it."""
    gguf = permitted(output, writing=True).resolve()
    if gguf.suffix.lower() != ".gguf":
        gguf /= "model.gguf" if is_merged else "adapter.gguf"
    companion = gguf.with_name("Modelfile") if is_merged else gguf.with_suffix(".jinja")
    return gguf, companion


def _projector_of(gguf: Path) -> Path:
    """Return the file for a model's vision tower, under the name by which llama.cpp's users know it."""
    return gguf.with_name(f"mmproj-{gguf.name}")


def _require_llama_cpp(gguf_type: GgufType, is_merged: bool) -> None:
    """Raise now, and not after a long merge, if one of the programs that this export runs is missing."""
    llama_cpp.find_converter(llama_cpp.MODEL_CONVERTER if is_merged else llama_cpp.ADAPTER_CONVERTER)
    if gguf_type not in CONVERTER_TYPES:
        llama_cpp.find_quantizer()


def _require_replaceable(gguf: Path, companion: Path, overwrite: bool) -> None:
    for path in (gguf, companion):
        if os.path.lexists(path) and not overwrite:
            hint = f"Choose another {flag('--output')}, or pass {flag('--overwrite')}."
            raise BadInput("output_exists", f"{path} exists.", hint)
    if gguf.is_dir():
        raise BadInput("bad_path", f"{gguf} is a folder.", f"Choose another {flag('--output')}.")


def _free_companion_path(companion: Path, gguf: Path, text: str, progress: Progress) -> Path:
    """Return where the companion goes. It takes another name if the user has a file with its usual one."""

    def is_free(path: Path) -> bool:
        if not os.path.lexists(path) or remembered(path.parent, [path.name]):
            return True
        return not path.is_symlink() and path.is_file() and path.read_bytes() == text.encode()

    if is_free(companion):
        return companion
    candidates = (companion.with_name(name) for name in other_names(companion.name))
    other = next(path for path in candidates if is_free(path))
    progress.warn(
        f"mlkit has no record of writing {companion} as it is now, so it stays. Use {other.name} with {gguf.name}."
    )
    return other


def _convert(request: ExportRequest, pretrained: Pretrained, target: Path, scratch: Path, progress: Progress) -> str:
    """Write the GGUF, and return the text of its companion, which is empty if it has none."""
    from lora_ops.export import gguf
    from lora_ops.export.chat_formats import ChatFormat
    from lora_ops.export.modelfile import modelfile

    tokenizer = pretrained.tokenizer
    recorded = pretrained.recorded
    chat = ChatFormat(tokenizer, recorded.get("system"), progress) if tokenizer.chat_template else None
    if request.format == "gguf-adapter":
        if recorded.get("quantize") == "nf4":
            progress.warn("The adapter was trained on NF4 weights, so on a GGUF base model its results will differ.")
        gguf.convert_adapter(pretrained, target, request.gguf_type, scratch, progress)
        return chat.jinja if chat else ""
    quantize = quantization_for(request, pretrained.adapter, progress)
    decoding = gguf.convert_model(pretrained, target, request.gguf_type, quantize, chat, scratch, progress)
    projector = _projector_of(target)
    if pretrained.spec.multimodal and gguf.convert_projector(target, projector, scratch, progress):
        progress.note(f"For images, pass llama-server --mmproj {projector.name}. The Modelfile is for text only.")
    return chat.modelfile(target.name, decoding) if chat else modelfile(target.name, decoding)
