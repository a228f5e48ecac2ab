"""Runs the generator in one thread, for requests that come from an event loop in another."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from lora_ops.engine.images import ImageFeatures
from lora_ops.failures import translating_oom_errors
from lora_ops.inference.generator import Failure, Generator, RequestId, Token
from lora_ops.inference.sampling import Sampling
from mlkit_core.errors import MlkitError, Unavailable, explain
from mlkit_core.progress import Progress
from mlkit_core.spelling import flag
from session_ops.endpoint.errors import BadParameter


@dataclass(eq=False)
class Job:
    """Asks for one reply."""

    model: str
    prompt: list[int]
    sampling: Sampling
    compute_features: Callable[[], Sequence[ImageFeatures]] = tuple
    """The generator's thread calls this before the job starts, to run the prompt's images through the vision tower."""
    features: Sequence[ImageFeatures] = ()
    """The generator finds those features for as long as the job holds them."""


class Inbox:
    """Receives the tokens of one HTTP request's jobs."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[tuple[Job, Token] | MlkitError] = asyncio.Queue()

    def put(self, item: tuple[Job, Token] | MlkitError) -> None:
        """Hand an item over from the generator's thread."""
        with suppress(RuntimeError):  # The loop has ended, so nobody is waiting.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def get(self) -> tuple[Job, Token]:
        """Wait for the next token of any of the jobs, or raise the error that has ended one of them."""
        item = await self._queue.get()
        if isinstance(item, MlkitError):
            raise item
        return item


class Batch:
    """Owns the generator. `run` and `stop` are for its thread, and the other public methods for the loop's."""

    def __init__(self, generator: Generator, max_pending: int, progress: Progress) -> None:
        self._generator = generator
        self._max_pending = max_pending
        self._progress = progress
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        """The generator's thread calls these between its steps, and ends at None."""
        self._pending_count = 0
        """The event loop counts here the jobs of all the requests that it has not finished answering."""
        self._inboxes: set[Inbox] = set()
        self._stop_error: MlkitError | None = None
        self._running: dict[RequestId, tuple[Job, Inbox]] = {}

    @contextmanager
    def generating(self, jobs: Sequence[Job]) -> Iterator[Inbox]:
        """Start the jobs, or refuse them all. Those that are unfinished when the block ends are cancelled."""
        self.require_within_limit(len(jobs))
        if self._pending_count + len(jobs) > self._max_pending:
            message = f"The server is busy, and takes at most {self._max_pending:,} replies at a time."
            raise Unavailable("too_many_requests", message, "Wait, and try again.")
        inbox = Inbox()
        self._pending_count += len(jobs)
        self._inboxes.add(inbox)
        self._commands.put(partial(self._start, jobs, inbox))
        try:
            if self._stop_error:
                raise self._stop_error
            yield inbox
        finally:
            self._inboxes.remove(inbox)
            self._pending_count -= len(jobs)
            self.cancel(jobs)

    def require_within_limit(self, job_count: int) -> None:
        """Refuse a request that even an idle server could not take."""
        if job_count > self._max_pending:
            message = f"The request asks for {job_count:,} replies, and the server takes at most {self._max_pending:,}."
            hint = f"Ask for fewer, or start the server with a higher {flag('--max-pending')}."
            raise BadParameter("n", message, hint)

    def cancel(self, jobs: Sequence[Job]) -> None:
        """End these jobs, if they have not ended by themselves."""
        self._commands.put(partial(self._cancel, set(jobs)))

    def close(self) -> None:
        """Make `run` return."""
        self._commands.put(None)

    def run(self) -> None:
        """Step the generator whenever it has work, until `close` is called."""
        while True:
            if self._generator.has_work and self._commands.empty():
                self._step()
            elif command := self._commands.get():
                command()
            else:
                return

    def stop(self, error: MlkitError) -> None:
        """End every request with this error, also those that have not started or that are still to come."""
        self._stop_error = error
        for inbox in list(self._inboxes):
            inbox.put(error)

    def _start(self, jobs: Sequence[Job], inbox: Inbox) -> None:
        try:
            if not self._generator.has_work:
                self._generator.renew_budget()  # Other programs may have taken or freed memory meanwhile.
            for job in jobs:
                job.features = job.compute_features()
                request = self._generator.add(job.prompt, job.sampling, job.model)
                self._running[request] = (job, inbox)
        except Exception as error:  # noqa: BLE001 - One request must not end the server.
            inbox.put(explain(error))

    def _cancel(self, jobs: set[Job]) -> None:
        for request, (job, _) in list(self._running.items()):
            if job in jobs:
                self._generator.cancel(request)
                del self._running[request]

    def _step(self) -> None:
        try:
            with translating_oom_errors():
                results = self._generator.step()
        except Exception as error:  # noqa: BLE001 - The server outlives the requests of a failed step.
            self._progress.warn(f"A step failed, and with it the requests that were under way. {explain(error)}")
            for request, (_, inbox) in self._running.items():
                self._generator.cancel(request)
                inbox.put(explain(error))
            self._running.clear()
            return
        for result in results:
            job, inbox = self._running[result.request]
            if isinstance(result, Failure) or result.finish_reason:
                del self._running[result.request]
            inbox.put(result.error if isinstance(result, Failure) else (job, result))
