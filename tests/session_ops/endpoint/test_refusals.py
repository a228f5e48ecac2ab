"""The server refuses by name what it cannot do, limits its load, and outlives its clients' failures."""

import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest
import requests
from peft import LoraConfig, get_peft_model

from lora_ops.inference import generator
from lora_ops.loading.adapter_files import SETTINGS_FILE
from tests.session_ops.endpoint.conftest import interrupt, reference_model, save_adapter
from tests.session_ops.endpoint.test_replies import HELLO, ask, text_of
from tests.workspace import save_model, spawn, wait_until

TOOL = {"type": "function", "function": {"name": "f"}}


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": content}}


@pytest.mark.parametrize(
    ("given", "parameter"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"5": 100}}, "logit_bias"),
        ({"min_p": 0.1}, "min_p"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 17}, "n"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}]}, "messages"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "A", "prefix": True}]}, "messages.prefix"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": [{"function": {"name": "f", "strict": True}}]}, "tools.0.function.strict"),
        ({"tools": [TOOL], "response_format": {"type": "json_object"}}, "response_format"),
        ({"response_format": schema({"type": "array", "uniqueItems": True})}, "response_format"),
        ({"response_format": schema({"n": "integer"})}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs.enable_thinking"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"prompt": [[5, 261]]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_parameter_is_named(server, given, parameter):
    path, usual = ("completions", {}) if "prompt" in given else ("chat/completions", {"messages": HELLO})
    response = requests.post(f"{server.url}/{path}", json={"model": "a"} | usual | given)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == parameter


@pytest.mark.parametrize("body", [b"", b"[]", b'{"model": "\\ud800"}', b"[" * 10_000, b"\xff"])
def test_a_body_that_is_no_json_object(server, body):
    assert requests.post(f"{server.url}/completions", data=body).json()["error"]["code"] == "invalid_json"


def test_only_what_is_served_can_be_named(server, folders):
    with pytest.raises(openai.NotFoundError, match="Choose from base, a, b"):
        ask(server, str(folders["a"]))
    with pytest.raises(openai.NotFoundError, match="no POST /v1/embeddings"):
        server.client.embeddings.create(model="a", input="x")


def test_the_guards_answer_in_openais_form(serve, model, monkeypatch):
    monkeypatch.setenv("MLKIT_SERVE_TOKEN", "t" * 16)
    server = serve(model=str(model), rate_limit=4)
    with pytest.raises(openai.AuthenticationError):
        server.client.models.list()

    def error_code(data=b"", **headers):
        headers["Authorization"] = f"Bearer {'t' * 16}"
        response = requests.post(f"{server.url}/completions", data=data, headers=headers)
        return response.status_code, response.json()["error"]["code"]

    assert error_code(Host="other.example") == (421, "unknown_host")
    assert error_code(Origin="https://other.example") == (403, "unknown_host")
    assert error_code(data=b" " * (2**20 + 1)) == (413, "body_too_large")
    assert error_code() == (400, "invalid_json")
    assert error_code() == (429, "rate_limited")


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_places(server, monkeypatch, stream):
    choose_tokens = generator.choose_tokens

    def never_stop(*arguments):
        time.sleep(0.1)
        return [choice._replace(token_id=50) for choice in choose_tokens(*arguments)]

    monkeypatch.setattr(generator, "choose_tokens", never_stop)
    body = json.dumps({"model": "a", "messages": HELLO, "n": 16, "stream": stream})
    address = urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_until(lambda: len(server.batch._running) == 16)
        with pytest.raises(openai.RateLimitError, match="busy"):
            ask(server)
    wait_until(lambda: not server.generator.has_work, seconds=30)
    assert ask(server, n=16, max_tokens=1).usage.completion_tokens == 16


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_outlives_a_failed_step(server, monkeypatch, stream):
    expected = text_of(ask(server))
    with monkeypatch.context() as patch:
        patch.setattr(generator, "choose_tokens", lambda *_: 1 / 0)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            list(ask(server, stream=stream))
    assert "A step failed" in server.log[-1]
    assert text_of(ask(server)) == expected


def test_a_request_that_waits_is_told_that_the_server_has_stopped(serve, model):
    server = serve(model=str(model))
    is_released = threading.Event()
    server.batch._commands.put(lambda: is_released.wait() and interrupt())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(ask, server, str(model))
        wait_until(lambda: server.batch._inboxes)
        is_released.set()
        with pytest.raises(openai.InternalServerError, match="was stopped"):
            waiting.result()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_with_more_tokens_cannot_share_a_batch(serve, mlkit, folders, tmp_path):
    resized = reference_model(folders["base"])
    resized.resize_token_embeddings(270, mean_resizing=False)
    get_peft_model(resized, LoraConfig(target_modules=["q_proj"])).save_pretrained("more", save_embedding_layers=True)
    assert (
        "cannot share a batch"
        in mlkit("session serve", "--adapter=more", adapter=folders["a"], port=0).error(2)["message"]
    )
    server = serve(adapter="more")
    assert [model.id for model in server.client.models.list()] == ["more"]
    assert any("base model itself is not served" in line for line in server.log)


def test_models_that_cannot_be_served_together(mlkit, folders, model, tmp_path):
    def message(*adapters, exit_code=2, **options):
        arguments = [f"--adapter={adapter}" for adapter in adapters]
        return mlkit("session serve", *arguments, **options).error(exit_code)["message"]

    assert "Two models would be served as x" in message(f"x={folders['a']}", f"x={folders['b']}")
    assert "lacks its name" in message(f"={folders['a']}")
    assert "was trained on" in message(folders["a"], save_adapter(tmp_path / "other", model, 0))
    assert "needs a bearer token" in message(folders["a"], host="0.0.0.0", exit_code=4)
    in_4_bits = save_adapter(tmp_path / "small", folders["base"], 0)
    (in_4_bits / SETTINGS_FILE).write_text("quantize: nf4")
    assert "small was trained with --quantize nf4" in message(folders["a"], in_4_bits)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_command_serves_until_it_is_terminated(tmp_path):
    model = save_model(tmp_path / "model")
    with spawn("session", "serve", "--model", model, "--port", 0) as process:
        try:
            url = next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            response = requests.post(f"{url}/completions", json={"model": str(model), "prompt": "Hi", "temperature": 0})
        finally:
            process.send_signal(signal.SIGTERM)
        assert process.communicate() == ("", "")
    assert process.returncode == 0
    assert response.json()["usage"]["prompt_tokens"] == 3
