"""The `doctor` command, and its view."""

import shutil
import textwrap
from typing import Any, Literal

from mlkit_core.errors import Misconfigured
from mlkit_core.operation import Operation, Request, Result, Safety
from mlkit_core.text import printable

from ..views.tables import render


class Finding(Result):
    name: Literal["versions", "device", "backend", "clearml", "llama.cpp", "state"]
    """What was looked at."""
    status: Literal["ok", "warning", "problem"]
    """A warning limits mlkit, and a problem stops a part of it."""
    detail: str
    """What was found."""
    fix: str | None = None
    """What to do about it."""


class Diagnosis(Result):
    ok: bool
    """Whether there is no problem. The exit code is 4 if there is."""
    checks: list[Finding]
    """The device, the back end, the versions, the ClearML connection, llama.cpp's converters and the state folder."""
    versions: dict[str, str | None]
    """Of Python, mlkit and its main libraries; null for one that is missing."""

    def exit_code(self) -> int:
        return 0 if self.ok else Misconfigured.exit_code


@render.register
def _diagnosis(result: Diagnosis) -> str:
    lines, width = [], shutil.get_terminal_size().columns
    for each in result.checks:
        for start, text in ((f"{each.name:10}{each.status:9}", each.detail), (f"{'':10}{'fix':9}", each.fix)):
            lines += textwrap.wrap(printable(text or ""), width, initial_indent=start, subsequent_indent=" " * 19)
    return "\n".join(lines)


OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command="doctor",
        tool=None,
        description="Check this installation. Reports the device, the back end, the versions, the ClearML connection, "
        "llama.cpp's converters and the state folder, with the fix for each problem.",
        request=Request,
        result=Diagnosis,
        safety=Safety(read_only=True, destructive=False, idempotent=True, open_world=True),
        handler="mlkit_cli.doctor.checks:diagnose",
        examples=("", "--json"),
    ),
)
