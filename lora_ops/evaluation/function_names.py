"""Reads the name of a score, which is one of mlkit's metrics or a user's function, written as FILE.py:FUNCTION."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from lora_ops.choices import MetricName
from mlkit_core.confinement import permitted_code
from mlkit_core.errors import NotFound
from mlkit_core.spelling import by_front_end


class FunctionName(NamedTuple):
    """Names a function in a user's Python file."""

    file: str
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"

    @property
    def without_folder(self) -> str:
        """Return the name as messages show it, such as rewards.py:is_polite."""
        return f"{Path(self.file).name}:{self.name}"


def checked_score(score: str) -> str:
    """Return the score's name, or raise `ValueError` if it is neither a metric nor written as a function."""
    file, _, name = score.rpartition(":")
    is_function = file.endswith(".py") and name.isidentifier()
    if not is_function and score not in get_args(MetricName):
        function = by_front_end(command_line="FILE.py:FUNCTION", tool="a function that the server was started with")
        raise ValueError(f"Give {function}, or one of {', '.join(get_args(MetricName))}")
    return score


def rejoined_at_commas(parts: Any) -> Any:
    """Undo the splitting of a list of scores where a comma was part of a file's path."""
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        return parts
    scores: list[str] = []
    for part in reversed(parts):
        is_start_of_path = "/" in part and not function_of(part)
        if is_start_of_path and scores:
            scores[0] = f"{part},{scores[0]}"
        else:
            scores.insert(0, part)
    return scores


def with_distinct_names(scores: list[str]) -> list[str]:
    """Return the scores without repetitions, or raise `ValueError` if two would be reported under one name."""
    scores = list(dict.fromkeys(scores))
    names = list(map(short_name, scores))
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"Two of them are called {name}. Rename one")
    return scores


def function_of(score: str) -> FunctionName | None:
    """Return the function that a score names, or None if it names a metric."""
    file, _, name = score.rpartition(":")
    return FunctionName(file, name) if file else None


def functions_in(scores: Iterable[str]) -> list[FunctionName]:
    return [function for function in map(function_of, scores) if function]


def metrics_in(scores: Iterable[str]) -> list[MetricName]:
    return [cast(MetricName, score) for score in scores if not function_of(score)]


def short_name(score: str) -> str:
    """Return the name under which a score is reported, which is the metric's or the function's own."""
    return score.rpartition(":")[2]


def without_folder(score: str) -> str:
    """Return a score's name without the folder of its file, which means nothing on another machine."""
    function = function_of(score)
    return function.without_folder if function else score


def locate_score(score: str) -> str:
    """Return a score's name with its file's absolute path, after checking that the file is there."""
    function = function_of(score)
    if function is None:
        return score
    path = permitted_code(function.file)
    if not path.is_file():
        raise NotFound("function_not_found", f"There is no file {function.file}.", f"Check the path in {score}.")
    return str(function._replace(file=str(path.absolute())))
