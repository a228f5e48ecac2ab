"""Lists the data files near a path that does not exist, for the hint of its error."""

import difflib
import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

MAX_LISTED = 8
MAX_FOLDERS = 200
"""The search ends after this many folders, so that it is quick even in a home folder."""
_MODEL_MARKS = {"config.json", "adapter_config.json", "pyvenv.cfg"}
"""A folder with one of these files holds a model or an environment, whose JSON files are not data."""


def data_files_near(missing: Path, suffix: re.Pattern[str]) -> list[str]:
    """Return a few data files in and below the nearest folder that exists, those with the most similar name first."""
    folder = next((parent for parent in missing.parents if parent.is_dir()), Path())
    files = [path for names in islice(_files_by_folder(folder), MAX_FOLDERS) for path in names]
    data = [path for path in files if suffix.search(path.name) and not path.name.lower().endswith(".md")]

    def difference(path: Path) -> tuple[float, int, Path]:
        similarity = difflib.SequenceMatcher(None, missing.name.lower(), path.name.lower()).quick_ratio()
        return -similarity, len(path.parts), path

    return [str(path) for path in sorted(data, key=difference)[:MAX_LISTED]]


def _files_by_folder(top: Path) -> Iterator[list[Path]]:
    """Yield the visible files of `top`, and of the folders up to two levels below it. Links are not followed."""
    for parent, subfolders, names in os.walk(top):
        depth = len(Path(parent).relative_to(top).parts)
        is_model = depth > 0 and not _MODEL_MARKS.isdisjoint(names)
        subfolders[:] = [] if is_model or depth == 2 else sorted(each for each in subfolders if each[0] != ".")
        if not is_model:
            yield [Path(parent, name) for name in names if name[0] != "."]
