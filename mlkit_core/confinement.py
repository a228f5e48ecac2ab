"""Keeping tools to one folder. It is set in the environment, so that the processes they start keep to it too."""

import os
from collections.abc import Iterator
from pathlib import Path

from mlkit_core.errors import BadInput
from mlkit_core.home import home_folder
from mlkit_core.store.registry import all_registered

_VARIABLE = "MLKIT_CONFINED_TO"
_STATE_FOLDERS = ("fetched", "jobs", "kernel-checks", "locks", "logs", "scratch", "worker")


def confine_to(root: Path) -> None:
    os.environ[_VARIABLE] = str(root.resolve())


def lift_confinement() -> None:
    os.environ.pop(_VARIABLE, None)


def is_confined() -> bool:
    return _VARIABLE in os.environ


def permitted(path: str | Path, writing: bool = False) -> Path:
    """The path with ~ expanded. Under confinement it must lead to where tools may go, as must a folder's files."""
    try:
        given = Path(path).expanduser()
        if not is_confined():
            return given
        real, allowed = given.resolve(), list(_allowed(writing))
    except (RuntimeError, ValueError) as error:  # an unknown user, a loop of links, a NUL
        raise BadInput("bad_path", f"{str(path)!r} is not a usable path.", "Choose another.") from error

    def is_inside(place: Path) -> bool:
        return any(place.is_relative_to(folder) for folder in allowed)

    reads_folder = not writing and is_inside(real) and real.is_dir() and real not in allowed[2:]
    links = [each for each in real.iterdir() if each.is_symlink()] if reads_folder else []
    if outside := [each for each in (given, *links) if not is_inside(Path(os.path.realpath(each)))]:
        message = f"{outside[0]} leads outside {allowed[0]}, the folder that this server is confined to."
        raise BadInput("outside_root", message, "Give a path inside it.")
    home = home_folder().resolve()
    if writing and (real == home or any(real.is_relative_to(home / name) for name in _STATE_FOLDERS)):
        raise BadInput("bad_path", f"{given} holds mlkit's own state.", "Choose another folder.")
    return given


def _allowed(writing: bool) -> Iterator[Path]:
    yield Path(os.environ[_VARIABLE])
    yield home_folder().resolve()
    # The operator has chosen these.
    for entry in () if writing else all_registered():
        yield from (
            Path(each) for each in (entry.model, entry.adapter) if each and not entry.url and Path(each).is_absolute()
        )
