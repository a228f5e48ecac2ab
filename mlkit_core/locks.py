"""Named locks between mlkit's processes. The system frees a lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import BaseFileLock, FileLock, Timeout

from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.text import digest_of


def named_lock(name: str) -> BaseFileLock:
    return FileLock(home_folder("locks") / f"{digest_of(name)}.lock")


def is_held(name: str) -> bool:
    try:
        with named_lock(name).acquire(timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def waiting_for(name: str, progress: Progress) -> Iterator[None]:
    """Hold a lock, after waiting for it for as long as the caller does."""
    lock = named_lock(name)
    with ExitStack() as stack:
        while not lock.is_locked:
            progress.check_stop()
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=0.2, poll_interval=0.01))
        yield
