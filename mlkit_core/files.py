"""Writing files so that a crash or a full disk never leaves half of one."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import Timeout

from mlkit_core.errors import BadInput
from mlkit_core.locks import named_lock

STAGING = ".mlkit-staging"


@contextmanager
def staged(folder: Path, superseded: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` once all of them are safely on disk.

    Old files that match a glob in `superseded` are then removed. The caller must be `folder`'s only writer.
    """
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        files = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
        for name in files:
            with (staging / name).open("rb+") as file:
                os.fsync(file.fileno())
            # safetensors leaves its files readable by their owner alone; the new folder's mode follows the umask.
            (staging / name).chmod(staging.stat().st_mode & 0o666)
        for name in files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        for pattern in superseded:
            for old in folder.glob(pattern):
                if old.relative_to(folder) not in files:
                    old.unlink()
    except Exception as error:
        # Libraries written in Rust, such as safetensors, give the system's error only as text.
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from error
        raise
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    try:
        held = named_lock(f"output {folder}").acquire(timeout=0)
    except Timeout:
        hint = "Wait for it or cancel it, or choose another --output."
        raise BadInput("output_in_use", f"Another mlkit process is writing to {folder}.", hint) from None
    with held:
        yield
