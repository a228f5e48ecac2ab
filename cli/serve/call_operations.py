"""Declares the tools that follow a call which was started in the background. They have no commands."""

from typing import Annotated, Any, Literal

from pydantic import Field

from mlkit_core.operation import Operation, Request, Result, Safety

CALL_ID = r"^call-[0-9a-f]{32}$"


class CallRequest(Request):
    call_id: Annotated[str, Field(pattern=CALL_ID)]
    """The id that a call with background returned."""


class WaitForCallRequest(CallRequest):
    timeout: Annotated[float, Field(gt=0, le=1e9)] = 50
    """Give up after this many seconds, with a retryable error."""


class CallState(Result):
    call_id: str
    """The call's id."""
    tool: str
    """The tool that was called."""
    status: Literal["completed", "failed", "stopped"]
    """How it ended."""


class FinishedCall(CallState):
    result: dict[str, Any]
    """What that tool returns."""


OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command=None,
        tool="wait_for_call",
        description="Wait for a call that runs in the background.",
        guidance="Block until a call with background ends[; cancel_call stops it]. Returns its result, or fails with "
        "its error, for 30 days. After a timeout error, call it again.",
        request=WaitForCallRequest,
        result=FinishedCall,
        safety=Safety(read_only=True, destructive=False, idempotent=True, open_world=False),
        toolset="optimize",
        handler="mlkit_cli.serve.background:wait_for_call",
    ),
    Operation(
        command=None,
        tool="cancel_call",
        description="Stop a call that runs in the background.",
        guidance="Stop a call with background, in place of wait_for_call. One that has ended is left alone. "
        "Returns its status.",
        request=CallRequest,
        result=CallState,
        safety=Safety(read_only=False, destructive=False, idempotent=True, open_world=False),
        toolset="optimize",
        handler="mlkit_cli.serve.background:cancel_call",
    ),
)
