"""Finds and runs llama.cpp's own converters. No torch."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from mlkit_core.errors import Failed, Misconfigured, MlkitError
from mlkit_core.process import Channel, Child
from mlkit_core.progress import Progress
from mlkit_core.text import shortened

VARIABLE = "LLAMA_CPP_DIR"
MODEL_CONVERTER, ADAPTER_CONVERTER = "convert_hf_to_gguf.py", "convert_lora_to_gguf.py"
SETUP_HINT = f"Clone https://github.com/ggml-org/llama.cpp, set {VARIABLE} to it, and pip install sentencepiece."


def find_converter(name: str) -> Path:
    if not (folder := os.environ.get(VARIABLE)):
        raise Misconfigured(
            "llama_cpp_missing", f"Export runs llama.cpp's converters, and {VARIABLE} is not set.", SETUP_HINT
        )
    if not (script := Path(folder).expanduser().absolute() / name).is_file():
        raise Misconfigured("llama_cpp_missing", f"{VARIABLE} names {folder}, which has no {name}.", SETUP_HINT)
    return script


def find_quantizer() -> str:
    folder = find_converter(MODEL_CONVERTER).parent
    places = os.pathsep.join([str(folder / "build" / "bin"), str(folder), os.environ.get("PATH", "")])
    if not (program := shutil.which("llama-quantize", path=places)):
        message = f"That --gguf-type needs llama-quantize, which is neither in {folder}/build/bin nor on PATH."
        raise Misconfigured("llama_cpp_missing", message, "Build or install llama.cpp, or use --gguf-type q8_0.")
    return program


def run(program: Path | str, arguments: list[str | Path], log: Path, progress: Progress) -> None:
    with Child(__name__, list(map(str, [program, *arguments])), log=log) as child:
        try:
            child.result(progress)
        except MlkitError as error:
            progress.check_stop()
            said = (
                error.message if error.code != "exited" else log.read_text(errors="replace").strip().rpartition("\n")[2]
            )
            message = f"llama.cpp's {Path(program).name} failed: {shortened(said, 400).rstrip('.')}."
            if "No module named" in said:
                raise Misconfigured("missing_extra", message, "Install that package beside mlkit, with pip.") from error
            raise Failed(
                "conversion_failed", message, "Update llama.cpp, and check that it supports the model."
            ) from error


def main(command: list[str], channel: Channel) -> None:
    if not command[0].endswith(".py"):
        code: object = subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode
    else:
        sys.argv, code = command, 0
        sys.path.insert(0, str(Path(command[0]).parent))
        try:
            runpy.run_path(command[0], run_name="__main__")
        except SystemExit as ended:
            code = ended.code
    if code:
        sys.stderr.write(f"{code}\n" if isinstance(code, str) else "")
        raise Failed("exited", "It failed.", "See its log.")
