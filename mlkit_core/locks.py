"""Named locks between mlkit's processes. The system frees a lock when its holder dies, however it dies."""

import hashlib

from filelock import BaseFileLock, FileLock, Timeout

from mlkit_core.home import home_folder


def named_lock(name: str) -> BaseFileLock:
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:32]
    return FileLock(home_folder("locks") / f"{digest}.lock")


def is_held(name: str) -> bool:
    try:
        with named_lock(name).acquire(timeout=0):
            return False
    except Timeout:
        return True
