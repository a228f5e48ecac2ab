"""Runs an operation so that it holds up no other call, reports its progress, and stops when it is cancelled."""

import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import anyio

from mlkit_core.operation import Operation, Request
from mlkit_core.process import Child
from mlkit_core.progress import Level, Progress, format_metrics

from .child import call_for

REPORT_SECONDS = 0.2
MAX_THREADS = 256
MAX_PROCESSES = 2

Report = Callable[[float, float | None, str | None], Awaitable[None]]


class ProgressReport(NamedTuple):
    """The content of one MCP progress notification."""

    done: float = 0
    total: float | None = None
    message: str | None = None


class LatestProgress(Progress):
    """Keeps only the latest report, for the event loop to send."""

    def __init__(self) -> None:
        super().__init__()
        self.latest = ProgressReport()
        self.on_emit = self._count_fragment

    def show(self, message: str, level: Level) -> None:
        if message != self.latest.message:
            self._replace_latest(0, self.latest.total, message)

    def advance(self, done: int, total: int, unit: str = "step", **metrics: float) -> None:
        self.check_stop()
        message = f"{unit} {done}/{total} {format_metrics(metrics)}".strip()
        if message != self.latest.message:
            self._replace_latest(done, total, message)

    def _count_fragment(self, fragment: object) -> None:
        self._replace_latest(int(self.latest.done) + 1, None, "Generating")

    def _replace_latest(self, done: float, total: float | None, message: str) -> None:
        # MCP requires the count to grow with each report, even when the handler starts counting something else.
        done = max(done, self.latest.done + 0.001)
        if not total or done > total:
            total = None
        self.latest = ProgressReport(done, total, message)


class ToolRunner:
    """Runs each tool call in a thread or in a child process, and limits how many there are of each."""

    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(MAX_THREADS)
        self._process_calls = anyio.CapacityLimiter(MAX_PROCESSES)
        # A cancelled call gives its place back at once, while its process may still be ending.
        self._live_processes = threading.Semaphore(MAX_PROCESSES)

    async def run(self, operation: Operation[Any, Any], request: Request, report: Report) -> dict[str, Any]:
        """Run an operation, send its progress to `report`, and return its result's JSON document.

        anyio copies the caller's context into the thread, so the handler's messages keep the caller's spelling.
        """
        progress = LatestProgress()
        needs_process = operation.needs_torch(request) or operation.is_heavy(request)
        run_operation = self._in_process if needs_process else self._in_thread
        async with anyio.create_task_group() as group:
            group.start_soon(_keep_reporting, progress, report)
            try:
                return await run_operation(operation, request, progress)
            except Exception as raised:  # noqa: BLE001 - It is raised below, where the group cannot wrap it.
                error = raised
            finally:
                progress.stop_requested = True
                group.cancel_scope.cancel()
        raise error

    async def _in_thread(self, operation: Operation[Any, Any], request: Request, progress: Progress) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            result = operation.run(request, progress)
            return dict(json.loads(result.model_dump_json(ensure_ascii=True)))

        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    async def _in_process(self, operation: Operation[Any, Any], request: Request, progress: Progress) -> dict[str, Any]:
        """Run the operation in a child, which can be stopped during a matmul and gives all its memory back."""
        call = call_for(operation, request)

        def work() -> dict[str, Any]:
            with self._live_processes:
                progress.check_stop()
                with Child(f"{__package__}.child", call) as child:
                    return dict(child.result(progress))

        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._process_calls)


async def _keep_reporting(progress: LatestProgress, report: Report) -> None:
    """Send the latest report whenever it has changed, at most once in REPORT_SECONDS, until cancelled."""
    reported = ProgressReport()
    while True:
        await anyio.sleep(REPORT_SECONDS)
        latest = progress.latest
        if latest != reported:
            await report(latest.done, latest.total, latest.message)
            reported = latest
