"""Writes files so that a crash or a full disk leaves all of the old ones or all of the new.

No system call replaces several files at once. So each name briefly becomes a link through one link, `current`, which a
single rename turns from the old files to the new. Any reader, at any moment, finds one whole set.
"""

import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mlkit_core.errors import BadInput
from mlkit_core.links import link_in_the_way, open_unlinked, require_no_link, require_no_link_below
from mlkit_core.spelling import flag

STAGING = ".mlkit-staging"
"""During a write, this subfolder holds `old/`, `new/` and the link `current`."""
LOCK = ".mlkit-lock"


def is_empty(folder: Path) -> bool:
    """Return whether a folder is missing, or holds nothing but mlkit's lock and staging folder."""
    return not folder.exists() or all(path.name in (STAGING, LOCK) for path in folder.iterdir())


@contextmanager
def staged(folder: Path, superseded: Sequence[str] = (), at_once: bool = True) -> Iterator[Path]:
    """Yield an empty folder whose files move into `folder` once all of them are safely on disk.

    The files named in `superseded` are removed at the same moment. That list is read after the block, which may add to
    it. Without `at_once`, the files are replaced one at a time. The caller must be `folder`'s only writer.
    """
    _clear_staging(folder)
    new_folder = folder / STAGING / "new"
    new_folder.mkdir(parents=True)
    try:
        yield new_folder
        written = files_in(new_folder)
        existing = {Path(name) for name in superseded if os.path.lexists(folder / name)}
        removed = sorted(existing - set(written))
        _move_into_place(folder, written, removed, at_once)
    except Exception as error:
        # Libraries written in Rust, such as safetensors, give the system's error only as text.
        if os_error := re.search(r"\(os error (\d+)\)", str(error)):
            number = int(os_error[1])
            raise OSError(number, os.strerror(number), str(folder)) from error
        raise
    finally:
        _clear_staging(folder)
    for name in removed:
        _remove_if_empty([folder / parent for parent in name.parents[:-1]])


def _move_into_place(folder: Path, written: list[Path], removed: list[Path], at_once: bool) -> None:
    """Flush the staged files to disk and make them the folder's own. All names are relative to `folder`."""
    new_folder = folder / STAGING / "new"
    changed = [*written, *removed]
    for name in changed:
        require_no_link_below(folder, name)
    for name in written:
        with (new_folder / name).open("rb+") as file:
            os.fsync(file.fileno())
        # safetensors leaves its files readable by their owner alone; the new folder's mode follows the umask.
        (new_folder / name).chmod(new_folder.stat().st_mode & 0o666)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)

    if at_once and len(changed) > 1 and _switch_at_once(folder, changed):
        return
    for name in written:
        (new_folder / name).replace(folder / name)
    for name in removed:
        (folder / name).unlink(missing_ok=True)


def _switch_at_once(folder: Path, names: list[Path]) -> bool:
    """Turn each name into a link through `current`, then turn `current` from the old files to the new.

    Return False, with nothing changed, on a file system without links.
    """
    staging = folder / STAGING
    existing = [name for name in names if (folder / name).exists() and not (folder / name).is_symlink()]
    try:
        (staging / "current").symlink_to("old")
        for name in existing:
            (staging / "old" / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / "old" / name).hardlink_to(folder / name)
    except OSError:
        if existing:
            warnings.warn(f"{folder} cannot hold links, so its files are replaced one at a time.", stacklevel=2)
        return False
    for name in names:
        target = os.path.relpath(staging / "current" / name, (folder / name).parent)
        _replace_with_link(folder / name, target, staging)
    _replace_with_link(staging / "current", "new", staging)
    return True


def _replace_with_link(link: Path, target: str, staging: Path) -> None:
    """Make `link` a symbolic link to `target` in one rename, whatever was there before."""
    (staging / "link").symlink_to(target)
    (staging / "link").replace(link)


def _clear_staging(folder: Path) -> None:
    """Replace each link into the staging folder by the file that it leads to, and delete that folder.

    This finishes a write that got as far as the switch and undoes any other, even if its process has died.
    """
    staging = folder / STAGING
    for place in (staging, staging / "old", staging / "new"):
        require_no_link(place)
    for name in {*files_in(staging / "old"), *files_in(staging / "new")}:
        link = folder / name
        if link.is_symlink() and STAGING in link.readlink().parts:
            require_no_link_below(folder, name)
            if not link.resolve().is_relative_to(staging.resolve()):
                raise link_in_the_way(link)
            if link.exists():
                link.resolve().replace(link)
            else:
                link.unlink()
    shutil.rmtree(staging, ignore_errors=True)


def files_in(folder: Path) -> list[Path]:
    """Return the files in and below a folder, relative to it."""
    return sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())


@contextmanager
def sole_writer(folder: Path, file: str = "") -> Iterator[None]:
    """Reserve a folder, or one file in it. The lock lies in the folder, where every user and machine finds it."""
    missing_folders = [each for each in (folder, *folder.parents) if not each.exists()]
    lock_path = folder / (f".{file}{LOCK}" if file else LOCK)
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, missing_folders)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            open_unlinked(lock_path).close()  # Locking empties the file, so it must not be a link to another.
            stack.enter_context(FileLock(lock_path).acquire(timeout=0))
        except Timeout:
            hint = f"Wait for it or cancel it, or choose another {flag('--output')}."
            raise BadInput("output_in_use", f"Another mlkit process is writing to {folder / file}.", hint) from None
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            message = f"{folder} is not a folder that can be written."
            raise BadInput("bad_path", message, f"Choose another {flag('--output')}.") from error
        stack.callback(_unlink_quietly, lock_path)
        if not file:
            _clear_staging(folder)
        yield


def _unlink_quietly(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_if_empty(folders: list[Path]) -> None:
    """Remove the folders in order, and stop at the first that is not empty."""
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
