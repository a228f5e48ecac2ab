"""The errors mlkit reports. Each class fixes a category and an exit code."""

import errno
from typing import ClassVar, Literal

Category = Literal["retryable", "user_fixable", "fatal"]

EXIT_CODES = {
    0: "done",
    1: "failed",
    2: "bad arguments or input",
    3: "not found",
    4: "credentials or configuration",
    5: "temporary failure; try again",
    6: "a check did not hold",
    130: "interrupted",
}


class MlkitError(Exception):
    """A failure with a stable `code`, a `message` naming the cause and a `hint` naming the next step."""

    category: ClassVar[Category] = "fatal"
    exit_code: ClassVar[int] = 1

    def __init__(self, code: str, message: str, hint: str) -> None:
        super().__init__(code, message, hint)
        self.code = code
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message} {self.hint}"

    def document(self) -> dict[str, str]:
        return {"code": self.code, "category": self.category, "message": self.message, "hint": self.hint}

    def pack(self) -> list[str]:
        """The error as JSON can carry it to another process."""
        return [type(self).__name__, self.code, self.message, self.hint]

    @staticmethod
    def unpack(packed: list[str]) -> "MlkitError":
        kinds = {kind.__name__: kind for kind in MlkitError.__subclasses__()}
        return kinds.get(packed[0], MlkitError)(*packed[1:])


class Failed(MlkitError):
    """The work itself failed, and other settings or more resources would help."""

    category = "user_fixable"


class BadInput(MlkitError):
    category = "user_fixable"
    exit_code = 2


class NotFound(MlkitError):
    category = "user_fixable"
    exit_code = 3


class Misconfigured(MlkitError):
    category = "user_fixable"
    exit_code = 4


class Unavailable(MlkitError):
    category = "retryable"
    exit_code = 5


class Interrupted(MlkitError):
    category = "retryable"
    exit_code = 130


def explain(error: BaseException) -> MlkitError:
    """Give any exception the form that users see."""
    match error:
        case MlkitError():
            return error
        case KeyboardInterrupt():
            return Interrupted("interrupted", "Interrupted.", "Run the command again.")
        case MemoryError():
            return Failed("out_of_memory", "The machine ran out of memory.", "Free some memory and try again.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EFBIG):
            return Failed("disk_full", f"The disk is full: {error}.", "Free some space and try again.")
        case OSError(errno=errno.EACCES | errno.EPERM | errno.EROFS):
            return BadInput("permission_denied", f"{error}.", "Check the permissions, or choose another path.")
        case OSError(errno=errno.ENOTDIR | errno.EISDIR | errno.EEXIST | errno.ENAMETOOLONG):
            return BadInput("bad_path", f"{error}.", "Choose another path.")
    return MlkitError("internal_error", f"{type(error).__name__}: {error}", "Run again with --debug for a traceback.")


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
