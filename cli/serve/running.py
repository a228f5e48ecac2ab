"""Running an operation so that it holds up no other call, reports its progress, and stops when it is cancelled."""

import json
import threading
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from mlkit_core.operation import Operation, Request
from mlkit_core.process import Child
from mlkit_core.progress import Level, Progress, format_figures

REPORT_SECONDS = 0.2
MAX_THREADS, MAX_PROCESSES = 256, 2

Report = Callable[[float, float | None, str | None], Awaitable[None]]


class LatestProgress(Progress):
    """Keeps only the latest report. MCP's progress must grow with each, whatever is being counted."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: tuple[float, float | None, str | None] = (0, None, None)
        self.on_emit = lambda part: self._set(int(self.latest[0]) + 1, None, "Generating")

    def show(self, message: str, level: Level) -> None:
        self._set(0, self.latest[1], message)

    def advance(self, done: int, total: int, unit: str = "step", **figures: float) -> None:
        self.check_stop()
        if (message := f"{unit} {done}/{total} {format_figures(figures)}".strip()) != self.latest[2]:
            self._set(done, total, message)

    def _set(self, done: float, total: float | None, message: str) -> None:
        done = max(done, self.latest[0] + 0.001)
        self.latest = (done, total if total and done <= total else None, message)


class Runner:
    def __init__(self) -> None:
        self._threads = anyio.CapacityLimiter(MAX_THREADS)
        self._process_calls = anyio.CapacityLimiter(MAX_PROCESSES)
        self._live_processes = threading.Semaphore(MAX_PROCESSES)  # a cancelled call's may still be ending

    async def run(self, operation: Operation[Any, Any], request: Request, report: Report) -> dict[str, Any]:
        progress = LatestProgress()
        apart = operation.needs_torch(request) or operation.is_heavy(request)
        async with anyio.create_task_group() as group:
            group.start_soon(_keep_reporting, progress, report)
            try:
                return await (self._in_process if apart else self._in_thread)(operation, request, progress)
            except Exception as raised:  # noqa: BLE001 - raised below, where the group cannot wrap it
                error = raised
            finally:
                progress.stop_requested = True
                group.cancel_scope.cancel()
        raise error

    async def _in_thread(self, operation: Operation[Any, Any], request: Request, progress: Progress) -> dict[str, Any]:
        def work() -> dict[str, Any]:
            return dict(json.loads(operation.run(request, progress).model_dump_json(ensure_ascii=True)))

        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    async def _in_process(self, operation: Operation[Any, Any], request: Request, progress: Progress) -> dict[str, Any]:
        """A process can be stopped in the middle of a matmul, and gives all of its memory back."""
        call = {"tool": operation.tool, "request": request.model_dump_json(exclude_unset=True)}

        def work() -> dict[str, Any]:
            with self._live_processes:
                progress.check_stop()
                with Child(f"{__package__}.child", call) as child:
                    return dict(child.result(progress))

        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._process_calls)


async def _keep_reporting(progress: LatestProgress, report: Report) -> None:
    reported = (0, None, None)
    while True:
        await anyio.sleep(REPORT_SECONDS)
        if (latest := progress.latest) != reported:
            await report(*latest)
            reported = latest  # type: ignore[assignment]
