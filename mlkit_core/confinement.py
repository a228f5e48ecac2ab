"""Decides where a path that a caller names may lead: never into mlkit's state, and for tools only into one folder."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlkit_core.errors import BadInput
from mlkit_core.files import LOCK, STAGING
from mlkit_core.home import home_folder
from mlkit_core.links import CONFINEMENT_VARIABLE
from mlkit_core.store.registry import all_registered

_STATE_FOLDERS = (
    "answers",
    "calls",
    "fetched",
    "jobs",
    "kernel-checks",
    "locks",
    "logs",
    "records",
    "scratch",
    "weights",
    "worker",
)
_CODE_VARIABLE = "MLKIT_SERVED_CODE"
_CODE_SUFFIXES = (".py", ".pyc", ".pyd", ".so", ".pth")
_DATABASE_FILES = ("mlkit.db", "mlkit.db-wal", "mlkit.db-shm", "mlkit.db-journal")


def confine_to(root: Path, code_files: Sequence[Path] = ()) -> None:
    """Keep the paths that callers name inside `root`, in this process and in those that it starts.

    `code_files` are the operator's Python files, which may be run wherever they are. If there are any, no file that
    Python could import may be written, since a tool could otherwise change what they run.
    """
    os.environ[_CODE_VARIABLE] = json.dumps([str(path.resolve()) for path in code_files])
    os.environ[CONFINEMENT_VARIABLE] = str(root.resolve())


def lift_confinement() -> None:
    """Let this process use any path again."""
    os.environ.pop(CONFINEMENT_VARIABLE, None)


def is_confined() -> bool:
    """Return whether paths must stay inside a server's root folder."""
    return CONFINEMENT_VARIABLE in os.environ


def permitted(path: str | Path, writing: bool = False) -> Path:
    """Return the path with ~ expanded, or refuse it.

    A path that is written may not be part of mlkit's state. Under confinement a path must lead to where tools may go,
    and so must every link in a folder that is read.
    """
    try:
        given = Path(path).expanduser()
        if is_confined():
            _require_inside(given, writing)
        if writing:
            _require_apart_from_state(given)
    except (RuntimeError, ValueError) as error:  # The path has an unknown user, a loop of links or a NUL.
        raise BadInput("bad_path", f"{str(path)!r} is not a usable path.", "Choose another.") from error
    return given


def permitted_code(path: str) -> Path:
    """Return the path of a Python file to run, or refuse it. The operator's own files may lie outside the root."""
    if is_confined() and os.path.realpath(path) in _code_files():
        return Path(path)
    return permitted(path)


def _code_files() -> list[str]:
    return list(json.loads(os.environ.get(_CODE_VARIABLE, "[]")))


def is_same_file(first: Path, second: Path) -> bool:
    """Return whether both paths exist and are one file or folder, through whatever kind of link."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def _require_inside(given: Path, writing: bool) -> None:
    """Refuse a path outside the root and MLKIT_HOME. The folders of registered models may also be read."""
    root = Path(os.environ[CONFINEMENT_VARIABLE])
    if writing and _code_files() and given.resolve().suffix.lower() in _CODE_SUFFIXES:
        message = f"{given} could be run as code, so a server that has functions does not write it."
        raise BadInput("bad_path", message, "Choose another name.")
    chosen_by_operator = [] if writing else list(_registered_folders())
    allowed = [root, home_folder().resolve(), *chosen_by_operator]

    def require_allowed(path: Path) -> None:
        real = Path(os.path.realpath(path))
        if not any(real.is_relative_to(folder) for folder in allowed):
            message = f"{path} leads outside {root}, the folder that this server is confined to."
            raise BadInput("outside_root", message, "Give a path inside it.")

    real = given.resolve()
    require_allowed(given)
    if not writing and real not in chosen_by_operator:
        for link in _links_in(real):
            require_allowed(link)


def _links_in(folder: Path) -> Iterator[Path]:
    """Yield the links in and below a folder, each before it is followed. Hidden folders are not read, nor searched."""
    visited = set()
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            subfolders.clear()
            continue
        visited.add(real)
        for name in [*subfolders, *files]:
            path = Path(parent, name)
            if path.is_symlink():
                yield path
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]


def _registered_folders() -> Iterator[Path]:
    """Yield the local folders of the models and adapters that the operator has registered."""
    for entry in all_registered():
        if entry.url:
            continue
        for location in (entry.model, entry.adapter):
            if location and Path(location).is_absolute():
                yield Path(location)


def _require_apart_from_state(given: Path) -> None:
    """Refuse a path that would overwrite mlkit's database, state folders, locks or staged files."""
    real = given.resolve()
    home = home_folder().resolve()
    state = [(home / name).resolve() for name in (*_STATE_FOLDERS, *_DATABASE_FILES)]
    is_in_home_state = real == home or any(real.is_relative_to(each) or is_same_file(real, each) for each in state)
    is_working_file = STAGING in real.parts or real.name.endswith(LOCK)
    if is_in_home_state or is_working_file:
        raise BadInput("bad_path", f"{given} is part of mlkit's own state.", "Choose another path.")
