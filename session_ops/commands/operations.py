"""Declares the `session` operations, and the two `models` operations that register names for them."""

from typing import Any

from mlkit_core.operation import Operation, Request, Safety, Silence, always
from mlkit_core.page import PageRequest
from session_ops.commands import requests, results

_READS = Safety(read_only=True, destructive=False, idempotent=True, open_world=False)
_ADDS = Safety(read_only=False, destructive=False, idempotent=False, open_world=True)
_REMOVES = Safety(read_only=False, destructive=True, idempotent=True, open_world=False)
_EXAMPLE_ID = "8d1f0c2e"

OPERATIONS: tuple[Operation[Any, Any], ...] = (
    Operation(
        command="session chat",
        tool=None,
        description="Chat with a model and its adapter. Ctrl-C stops a reply, Ctrl-D leaves, and /help says more.",
        request=requests.ChatRequest,
        result=results.Generated,
        safety=_ADDS,
        handler="session_ops.commands.conversations:open_chat",
        needs_torch=lambda request: request.no_worker,
        positional=("session_id",),
        examples=("--adapter my-adapter", f"{_EXAMPLE_ID} --temperature 0.7"),
    ),
    Operation(
        command="session models",
        tool="list_session_models",
        description="List the models that you can chat with. "
        "Gives the default model, registered names and finished adapters.",
        guidance="List the models and finished adapters that {session create} accepts"
        "[; for ClearML's, use {models list}]. Returns a page of names.",
        request=PageRequest,
        result=results.UsableModelPage,
        safety=_READS,
        handler="session_ops.commands.catalog:list_usable",
        examples=("--all",),
    ),
    Operation(
        command="session create",
        tool="create_session",
        description="Start a conversation. It lives in the local store, so any later call can continue it.",
        guidance="Start a conversation with a model, or with a finished run's adapter. "
        "Returns the session_id[ for {session generate}], which expires after a week without a turn.",
        request=requests.CreateRequest,
        result=results.NewSession,
        safety=_ADDS,
        handler="session_ops.commands.conversations:create",
        examples=("--adapter my-adapter --tools tools.json", '--model my-endpoint --system "Answer briefly."'),
    ),
    Operation(
        command="session generate",
        tool="generate_response",
        description="Get the reply to a prompt. With - or no PROMPT, it is read from standard input.",
        guidance="Add a prompt or a tool_result to a conversation[ from {session create}]. Returns the reply and its "
        "tool_calls. Give a request_id, so that a retry adds no second turn.",
        request=requests.GenerateRequest,
        result=results.Generated,
        safety=_ADDS,
        handler="session_ops.commands.generate:generate",
        needs_torch=lambda request: request.no_worker,
        positional=("session_id", "prompt"),
        examples=(
            f'{_EXAMPLE_ID} "How do I reset my password?"',
            f"{_EXAMPLE_ID} --compare < question.txt",
            f'{_EXAMPLE_ID} --tool-result "21 degrees"',
        ),
    ),
    Operation(
        command="session list",
        tool="list_sessions",
        description="List the open conversations. The one used last comes first.",
        guidance="Find a conversation to continue, when you lack its session_id. "
        "Returns a page of the open ones, without their text[; {session show} has that].",
        request=PageRequest,
        result=results.SessionPage,
        safety=_READS,
        handler="session_ops.commands.conversations:list_open",
        examples=("--limit 5",),
    ),
    Operation(
        command="session show",
        tool="get_session",
        description="Show a conversation. With {--format jsonl} it is a row of training data.",
        guidance="Read a conversation[ from {session create} or {session list}], without adding to it. "
        "Returns its model, its system prompt and a page of its turns.",
        request=requests.ShowRequest,
        result=results.Transcript,
        safety=_READS,
        handler="session_ops.commands.conversations:show",
        positional=("session_id",),
        examples=(_EXAMPLE_ID, f"{_EXAMPLE_ID} --format jsonl >> chats.jsonl"),
    ),
    Operation(
        command="session close",
        tool="close_session",
        description="End a conversation, and delete its text. Closing twice is harmless.",
        guidance="End a conversation[ from {session create}] and delete its text[; {session show} reads it first]. "
        "Safe to repeat. Returns its id.",
        request=requests.SessionRequest,
        result=results.Closed,
        safety=_REMOVES,
        handler="session_ops.commands.conversations:close",
        positional=("session_id",),
        examples=(_EXAMPLE_ID,),
    ),
    Operation(
        command="session unload",
        tool=None,
        description="Free the memory of the worker's models. Conversations stay, and can go on.",
        request=Request,
        result=results.Unloaded,
        safety=_REMOVES,
        handler="session_ops.commands.conversations:unload",
        examples=("",),
    ),
    Operation(
        command="session serve",
        tool=None,
        description="Serve a model and its adapters through OpenAI's API. All requests share one batch.",
        request=requests.ServeModelsRequest,
        result=Silence,
        safety=Safety(read_only=True, destructive=False, idempotent=True, open_world=True),
        handler="session_ops.commands.serve:serve",
        needs_torch=always,
        examples=("--adapter support=my-adapter", "--adapter a=run-1 --adapter b=run-2 --port 8001"),
    ),
    Operation(
        command="models register",
        tool=None,
        description="Name an endpoint or a local model. The name then works as {--model}.",
        request=requests.RegisterRequest,
        result=results.UsableModel,
        safety=_REMOVES,
        handler="session_ops.commands.catalog:register",
        positional=("name",),
        examples=(
            "big --url http://localhost:8000/v1 --model Qwen/Qwen3-8B --api-key-env VLLM_KEY",
            "support --adapter my-adapter",
        ),
    ),
    Operation(
        command="models unregister",
        tool=None,
        description="Forget a registered name. No file is deleted.",
        request=requests.UnregisterRequest,
        result=results.UsableModel,
        safety=_REMOVES,
        handler="session_ops.commands.catalog:unregister",
        positional=("name",),
        examples=("big",),
    ),
)
