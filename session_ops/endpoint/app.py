"""Routes the server's HTTP requests, and sends each answer either whole or as server-sent events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass

from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mlkit_core.errors import MlkitError, NotFound, explain
from mlkit_core.text import shortened
from session_ops.endpoint.batch import Batch, Inbox
from session_ops.endpoint.chat import chat_choices
from session_ops.endpoint.choice import Document, GrowingChoice
from session_ops.endpoint.completions import completion_choices, given_prompts
from session_ops.endpoint.errors import describe_error, status_of
from session_ops.endpoint.parameters import ChatParameters, CompletionParameters, Parameters
from session_ops.endpoint.served_model import ServedModel


def build_app(models: Mapping[str, ServedModel], batch: Batch) -> Starlette:
    """Return the application that serves these models, whose replies `batch` generates."""
    started = int(time.time())

    def find(name: str) -> ServedModel:
        if name not in models:
            message = f"The model {shortened(name, 100)} is not served here."
            raise NotFound("model_not_found", message, f"Choose from {', '.join(models)}.")
        return models[name]

    def describe(model: ServedModel) -> Document:
        identity = {"id": model.name, "object": "model", "created": started, "owned_by": "mlkit"}
        return identity | {"max_model_len": model.max_positions}

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe, models.values()))})

    async def show_model(request: Request) -> Response:
        return JSONResponse(describe(find(request.path_params["name"])))

    async def complete_chat(request: Request) -> _Answer:
        parameters = ChatParameters.parse(await request.body())
        choices = chat_choices(parameters, find(parameters.model))
        kind = "chat.completion.chunk" if parameters.stream else "chat.completion"
        return _Answer(batch, parameters, choices, _header("chatcmpl", kind, parameters))

    async def complete_text(request: Request) -> _Answer:
        parameters = CompletionParameters.parse(await request.body())
        batch.require_within_limit(len(given_prompts(parameters)) * parameters.n)
        choices = completion_choices(parameters, find(parameters.model))
        return _Answer(batch, parameters, choices, _header("cmpl", "text_completion", parameters))

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/chat/completions", complete_chat, methods=["POST"]),
        Route("/v1/completions", complete_text, methods=["POST"]),
    ]
    handlers = {
        ClientDisconnect: _error_response,
        MlkitError: _error_response,
        HTTPException: _unknown_route,
        Exception: _error_response,
    }
    return Starlette(routes=routes, exception_handlers=handlers)


def _header(id_prefix: str, kind: str, parameters: Parameters) -> Document:
    """Return the keys that a response, or each event of a stream, has beside its choices."""
    response_id = f"{id_prefix}-{secrets.token_hex(12)}"
    return {"id": response_id, "object": kind, "created": int(time.time()), "model": parameters.model}


@dataclass
class _Answer:
    """Generates a request's choices and sends them. A client that disconnects meanwhile frees their places."""

    batch: Batch
    parameters: Parameters
    choices: list[GrowingChoice]
    header: Document

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self.batch.generating([choice.job for choice in self.choices]) as inbox:
            if self.parameters.stream:
                response = StreamingResponse(self._events(inbox), media_type="text/event-stream")
                await _unless_disconnected(response.stream_response(send), receive)
            else:
                await _unless_disconnected(self._send_whole(inbox, scope, receive, send), receive)

    async def _send_whole(self, inbox: Inbox, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self._pieces(inbox):
            pass
        document = self.header | {"choices": [choice.whole() for choice in self.choices], "usage": self._usage()}
        await Response(to_json(document), media_type="application/json")(scope, receive, send)

    async def _events(self, inbox: Inbox) -> AsyncIterator[bytes]:
        for choice in self.choices:
            if opening := choice.opening():
                yield _event(self.header | {"choices": [opening]})
        try:
            async for piece in self._pieces(inbox):
                yield _event(self.header | {"choices": [piece]})
        except MlkitError as error:
            yield _event({"error": describe_error(error)})
        else:
            if self.parameters.stream_options.include_usage:
                yield _event(self.header | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    async def _pieces(self, inbox: Inbox) -> AsyncIterator[Document]:
        """Give each token to its choice, and yield what a stream sends for it, until all the choices are finished."""
        unfinished = {choice.job: choice for choice in self.choices}
        while unfinished:
            job, token = await inbox.get()
            choice = unfinished.get(job)
            if choice is None:  # The generator has gone past a stop string, before it was told of that.
                continue
            piece = choice.add(token)
            if choice.finish_reason:
                del unfinished[job]
                self.batch.cancel([job])
            if piece:
                yield piece

    def _usage(self) -> Document:
        first_of_each_prompt = self.choices[:: self.parameters.n]
        prompt_tokens = sum(len(choice.job.prompt) for choice in first_of_each_prompt)
        completion_tokens = sum(len(choice.token_ids) for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in first_of_each_prompt)},
        }


async def _unless_disconnected(sending: Awaitable[None], receive: Receive) -> None:
    """Wait until a response has been sent, or cancel it if the client leaves first."""
    response = asyncio.ensure_future(sending)
    # The body has been read, so the only message that can still come says that the connection has ended.
    disconnect = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if response.done():
            response.result()
    finally:
        response.cancel()
        disconnect.cancel()


def _event(document: Document) -> bytes:
    return b"data: " + to_json(document, ensure_ascii=True) + b"\n\n"


async def _error_response(request: Request, raised: Exception) -> Response:
    error = explain(raised)
    status = status_of(error)
    headers = {"Retry-After": "1"} if status == 429 else None
    return JSONResponse({"error": describe_error(error)}, status, headers)


async def _unknown_route(request: Request, raised: Exception) -> Response:
    assert isinstance(raised, HTTPException)
    message = f"This server has no {request.method} {shortened(request.url.path, 100)}."
    error = NotFound("unknown_url", message, "Use GET /v1/models, POST /v1/chat/completions or POST /v1/completions.")
    return JSONResponse({"error": describe_error(error)}, raised.status_code, raised.headers)
