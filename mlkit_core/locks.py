"""Provides named locks between mlkit's processes. The system frees a lock when its holder dies, however it dies."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import BaseFileLock, FileLock, Timeout

from mlkit_core.home import home_folder
from mlkit_core.progress import Progress
from mlkit_core.text import digest_of


def named_lock(name: str) -> BaseFileLock:
    """Return the lock with this name, not yet acquired. Any text can be a name."""
    return FileLock(home_folder("locks") / f"{digest_of(name)}.lock")


def is_held(name: str) -> bool:
    """Return whether anyone holds the lock now."""
    try:
        with named_lock(name).acquire(timeout=0):
            return False
    except Timeout:
        return True


def lock_free_slot(name: str, slots: int, held: ExitStack) -> bool:
    """Take one of the `slots` locks with this name until `held` closes, and return whether one was free."""
    for slot in range(slots):
        with suppress(Timeout):
            held.enter_context(named_lock(f"{name} {slot}").acquire(timeout=0))
            return True
    return False


@contextmanager
def waiting_for(name: str, progress: Progress) -> Iterator[None]:
    """Hold a lock within the block. Wait for it until it is free, or until the caller cancels."""
    lock = named_lock(name)
    with ExitStack() as stack:
        while not lock.is_locked:
            progress.check_stop()
            with suppress(Timeout):
                stack.enter_context(lock.acquire(timeout=0.2, poll_interval=0.01))
        yield
